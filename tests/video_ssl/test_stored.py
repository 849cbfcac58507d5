"""What earlier releases stored: runs, a classifier and a gallery. Never write them again."""

import numpy as np
import pytest
import torch

from common.errors import UserError
from common.formats.cached import load_arrays
from tests.processes import assert_same_bits, checkpoint, history, run
from tests.test_formats import STORED, train_as_stored
from tests.test_releases import every_release, unpack
from video_ssl.demo import MOTIONS

from .conftest import SMALL, predict_here
from .test_train import finetune_here

LAST, GALLERY = STORED / "video_ssl/last.pt", STORED / "video_ssl/gallery.npz"


def test_a_stored_run_continues_with_its_weight_decay_and_momentum(tmp_path):
    """Its group says 0, since that optimizer kept the weight decay to itself."""
    stored = torch.load(LAST)
    assert [group["weight_decay"] for group in stored["optimizer"]["param_groups"]] == [0]
    train_as_stored("video_ssl", tmp_path, "--resume", LAST, "--max-steps", 31)
    optimizer = checkpoint(tmp_path)["optimizer"]
    (group,) = optimizer["param_groups"]
    assert (group["weight_decay"], group["momentum"], group["trust_coeff"]) == (1e-4, 0.9, 0.002)
    name = "backbones.rgb.body.0.weight"  # the first after the prototypes
    before, after = (one["state"][1]["momentum_buffer"] for one in (stored["optimizer"], optimizer))
    added = float((after - 0.9 * before).norm() / stored["model"][name].norm())
    assert added == pytest.approx(0.002, rel=0.01)


@pytest.mark.guard
@every_release
@pytest.mark.parametrize("decays_all", [True, False])
def test_a_released_run_takes_the_steps_that_its_own_optimizer_would(
    release, decays_all, videos, tmp_path
):
    unpack(release, old := tmp_path / "release", "video_ssl", "common")
    if not decays_all and "decay_norm_bias" not in (old / "common/options.py").read_text():
        pytest.skip("this release has no --no-decay-norm-bias")
    flags = ["video_ssl/train.py", *SMALL, "--data", videos, "--steps", 4, "--weight-decay", 0.1]
    flags += ["--mode", "flow", *([] if decays_all else ["--no-decay-norm-bias"])]
    run(*flags, "--out", tmp_path / "then", cwd=old)
    run(*flags, "--out", tmp_path / "now", "--max-steps", 2, cwd=old)
    run(*flags, "--out", tmp_path / "now")
    now = checkpoint(tmp_path / "now")
    decays = [group["weight_decay"] for group in now["optimizer"]["param_groups"]]
    assert decays == ([0.1] if decays_all else [0.1, 0])
    assert_same_bits(now, checkpoint(tmp_path / "then"), "model")


def test_a_stored_fine_tuning_continues_and_names_classes(tmp_path):
    data = STORED / "video_ssl/data"
    flags = ["--scratch", "demo", "--data", data, "--steps", 3, "--momentum", 0, "--log-every", 1]
    finetune_here(*flags, "--resume", STORED / "video_ssl/finetuned.pt", "--out", tmp_path)
    (row,) = history(tmp_path, "train")
    assert (row["step"], row["loss"]) == (3, pytest.approx(1.49962, rel=1e-3))
    rows = predict_here(STORED / "video_ssl/finetuned.pt", tmp_path, data)
    assert len(rows) == 6 and {row["class"] for row in rows} <= set(MOTIONS)


def test_a_stored_gallery_finds_its_moments(tmp_path):
    query = STORED / "video_ssl/data/videos/train/rising/rising_00.mp4"
    windows = ["--window", 0.7, "--window-step", 0.7, "--top", 99]
    (row,) = predict_here(LAST, tmp_path, query, "--gallery", GALLERY, *windows)
    own = [hit for hit in row["neighbours"] if hit["file"] == "rising/rising_00.mp4"]
    expected = {w["start"]: np.dot(w["features"], row["features"]) for w in row["windows"]}
    assert len(own) == 2 and len(row["neighbours"]) == 12
    assert {hit["start"]: hit["cosine"] for hit in own} == pytest.approx(expected, abs=1e-4)

    np.savez(tmp_path / "newer.npz", **load_arrays(GALLERY) | {"format_version": 2})
    with pytest.raises(UserError, match=r"version 2.*Update vision-recipes"):
        predict_here(LAST, tmp_path, query, "--gallery", tmp_path / "newer.npz")
