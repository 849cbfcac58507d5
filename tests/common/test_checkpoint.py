import os
import resource
import signal

import pytest
import torch
from torch import nn

from common.checkpoint import load_checkpoint, read_torch_file, save_checkpoint
from common.errors import UserError
from common.weights import bare_state, load_exactly, load_matching

STATE = {"task": "toy", "config": {}, "step": 1, "model": {"weight": torch.ones(100_000)}}


def test_a_write_that_runs_out_of_space_keeps_the_last_checkpoint(tmp_path):
    path, limits = tmp_path / "last.pt", resource.getrlimit(resource.RLIMIT_FSIZE)
    save_checkpoint(path, STATE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*last\.pt"):
            save_checkpoint(path, STATE | {"step": 2}, tmp_path / "previous.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert load_checkpoint(path, "toy")["step"] == 1
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"task": "htr"}, "task htr, not of toy"), ({"format_version": 99}, "Update vision-recipes")],
)
def test_another_tasks_or_a_newer_checkpoint_is_named(tmp_path, change, message):
    save_checkpoint(tmp_path / "a.pt", STATE | change)
    with pytest.raises(UserError, match=message):
        load_checkpoint(tmp_path / "a.pt", "toy")


@pytest.mark.parametrize("archive", [True, False])
@pytest.mark.parametrize("length", [0, 1, 100, -1000])
def test_a_truncated_file_is_named(tmp_path, archive, length):
    path = tmp_path / "a.pt"
    torch.save(STATE, path, _use_new_zipfile_serialization=archive)
    assert read_torch_file(path)["step"] == 1
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=r"a\.pt is truncated" if length else r"a\.pt is an empty"):
        read_torch_file(path)


def test_a_checkpoint_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": MakesFolder()}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="could run code"):
        read_torch_file(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_starting_weights_list_what_did_not_match(tmp_path, caplog):
    model, donor = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, size)) for size in (3, 4))
    stored = {"state_dict": {f"module.{key}": value for key, value in donor.state_dict().items()}}
    state = bare_state(stored, tmp_path, "state_dict")
    load_matching(model, state, tmp_path)
    assert torch.equal(model[0].weight, donor[0].weight)
    assert "Of another shape: 1.weight, 1.bias" in caplog.text
    with pytest.raises(UserError, match=r"1\.weight"):
        load_exactly(model, state, tmp_path)
    with pytest.raises(UserError, match="No weight"):
        load_matching(nn.Linear(2, 2), state, tmp_path)
