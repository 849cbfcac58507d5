import pytest
import torch

from common.distributed import pick_device
from common.errors import UserError
from tests.processes import run

from .on_ranks import CHECKS


def test_the_collectives_hold_on_three_ranks(tmp_path):
    output = run("-m", "tests.common.on_ranks", tmp_path, ranks=3)
    assert output.count(" holds on rank") == 3 * len(CHECKS)
    assert not any(tmp_path.iterdir())  # joining shards leaves no file behind


def test_more_processes_than_gpus_names_the_right_number(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(UserError, match="--nproc_per_node=2"):
        pick_device("auto")


def test_cuda_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="--device cpu"):
        pick_device("cuda")
