"""A file that cannot be read just now is neither damaged nor gone."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from common.checkpoint import read_torch_file
from common.errors import OutOfReach, UserError
from common.formats.cached import cached_arrays
from common.script import describe_error
from tests.faults import Faults
from tests.processes import assert_same_bits, checkpoint, history

from .test_run import files_of, train

OPTIONS = {"val_fraction": 0.1, "scores": (1.0, 2.0, 0.0), "best_metric": "score", "workers": 0}


def is_checkpoint(path):
    return "/checkpoints" in path


def test_after_any_one_failure_the_same_command_ends_with_the_same_bits(tmp_path):
    straight = train(tmp_path / "straight", **OPTIONS)
    train(tmp_path / "begun", **OPTIONS, max_steps=5)

    def continued(at):
        out = shutil.copytree(tmp_path / "begun", tmp_path / str(at))
        with Faults(is_checkpoint, at).injected() as faults:
            try:
                train(out, **OPTIONS, max_steps=8)
            except (UserError, OSError) as error:
                assert "damaged" not in str(error), faults.calls[at]
        return out, faults.calls

    calls = continued(None)[1]
    kinds = {call.split()[0] for call in calls}
    assert {"open", "read", "load", "write", "replace", "link", "stat"} <= kinds
    for at in range(len(calls)):
        out, _ = continued(at)
        assert checkpoint(out)["step"] >= 5 and not list(out.rglob("*.damaged")), calls[at]
        train(out, **OPTIONS)
        for name in ("last.pt", "best.pt"):
            both = checkpoint(out, name), checkpoint(straight, name)
            assert_same_bits(*both, "model", "optimizer")
        assert history(out) == history(straight), calls[at]


def test_no_failed_read_lets_one_run_take_anothers_place(tmp_path):
    mine = train(tmp_path / "mine", max_steps=5) / "checkpoints/last.pt"
    before = files_of(train(tmp_path / "other", seed=1) / "checkpoints")
    for at in range(200):
        with Faults(is_checkpoint, at).injected() as faults, pytest.raises((UserError, OSError)):
            train(tmp_path / "other", resume=str(mine))
        assert files_of(tmp_path / "other/checkpoints") == before
        if at >= len(faults.calls):
            break
    assert 10 < at < 199


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (MemoryError(), "too little memory"),
        (RuntimeError("unable to mmap 9 bytes: Cannot allocate memory (12)"), "Cannot allocate"),
        (OSError(5, "Input/output error"), "Input/output error"),
    ],
)
def test_the_true_cause_is_named(error, cause, tmp_path):
    torch.save({}, tmp_path / "a.pt")
    with mock.patch("torch.load", side_effect=error), pytest.raises(OutOfReach, match=cause):
        read_torch_file(tmp_path / "a.pt")


def test_a_tensor_too_large_for_the_host_is_no_bug():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**58)
    assert describe_error(caught.value).startswith("There is too little memory.")


def test_a_damaged_checkpoint_is_kept_under_another_name(tmp_path):
    last = train(tmp_path, max_steps=6) / "checkpoints/last.pt"
    for name in ("last.pt.damaged", "last.pt.damaged1"):
        last.write_bytes(cut := last.read_bytes()[:-100])
        train(tmp_path, max_steps=7)
        assert last.with_name(name).read_bytes() == cut and checkpoint(tmp_path)["step"] == 7


def test_a_cache_that_is_out_of_reach_stays_and_a_damaged_one_is_kept(tmp_path):
    def cached(value):
        return cached_arrays([tmp_path / "a.index"], "key", 1, lambda: {"x": np.array(value)})["x"]

    cached(1)
    with Faults(lambda path: path.endswith("a.index"), 0).injected(), pytest.raises(OutOfReach):
        cached(2)
    assert cached(3) == 1
    (tmp_path / "a.index").write_text("cut")
    assert cached(4) == 4 and (tmp_path / "a.index.damaged").read_text() == "cut"


def test_what_is_left_of_another_run_is_not_overwritten(tmp_path):
    mine = train(tmp_path / "mine", max_steps=5) / "checkpoints/last.pt"
    other = train(tmp_path / "other", seed=1, val_fraction=0.1)
    for name in ("last.pt", "previous.pt"):
        (other / "checkpoints" / name).unlink()
        with pytest.raises(UserError, match="pass --force"):
            train(other, resume=str(mine))


def test_a_whole_file_in_another_protocol_is_not_out_of_reach(tmp_path):
    torch.save({"a": torch.ones(1)}, tmp_path / "a.pt", pickle_protocol=4)
    with pytest.raises(UserError, match="default protocol"):
        read_torch_file(tmp_path / "a.pt")
