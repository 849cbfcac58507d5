"""Edits of the head take effect, however it is sharded and sampled."""

import pytest

from tests.copies import copy_of
from tests.processes import ROOT, checkpoint, history, run

every_way = pytest.mark.parametrize(
    ("ranks", "rate"),
    [
        (3, 0.5),
        *(pytest.param(*way, marks=pytest.mark.guard) for way in [(1, 1), (1, 0.5), (3, 1)]),
    ],
)


def losses(folder, out, ranks, rate, *flags):
    flags += ("--steps", 5, "--batch-size", 6, "--workers", 0, "--log-every", 1, "--val-data")
    output = run(folder / "train.py", "--sample-rate", rate, *flags, "--out", out, ranks=ranks)
    used, classes = output.partition("A step uses ")[2].split()[:3:2]
    assert (used == classes) == (rate == 1)
    return [row["loss"] for row in history(out, "train")]


@every_way
def test_a_curriculum_can_switch_off_after_step_3(ranks, rate, tmp_path):
    buffer = '        self.register_buffer("t", torch.zeros(1))\n'
    update = "        if self.fixed_t is None:"
    hard = "        return self.scale * torch.where(hard, cosines * "
    mine = copy_of(
        "face",
        tmp_path,
        ("heads.py", buffer, buffer + buffer.replace('"t"', '"steps"')),
        ("heads.py", update, "        self.steps += 1\n" + update),
        ("heads.py", hard, "        if self.steps > 3:\n            return 64 * cosines\n" + hard),
    )
    stock = losses(ROOT / "face", tmp_path / "stock", ranks, rate)
    edited = losses(mine, tmp_path / "edited", ranks, rate)
    assert edited[:3] == stock[:3]
    assert abs(edited[3] - stock[3]) > 1


@pytest.mark.guard
@pytest.mark.parametrize(("ranks", "rate"), [(1, 1), (3, 1), (3, 0.5)])
def test_all_sub_centres_train(ranks, rate, tmp_path):
    mine = ROOT / "face"
    stock = losses(mine, tmp_path / "stock", ranks, rate, "--head", "arcface")
    flags = ["--head", "arcface", "--sub-centres", 3, "--weight-decay", 0]
    losses(mine, tmp_path / "three", ranks, rate, *flags, "--max-steps", 0)
    before = checkpoint(tmp_path / "three")["head"]["centres"]
    three = losses(mine, tmp_path / "three", ranks, rate, *flags)
    moved = (checkpoint(tmp_path / "three")["head"]["centres"] != before).any(2)
    assert three[0] != pytest.approx(stock[0], rel=1e-3)
    assert moved.shape[1] == 3 and moved.any(0).all()


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.guard)])
def test_an_edit_of_any_line_takes_effect(ranks):
    assert run("-m", "tests.face.edited_lines", ranks=ranks).count("every line counts") == ranks
