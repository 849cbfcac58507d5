import json
import shutil

import numpy as np
import pytest

from common.data import Draw
from common.errors import UserError
from common.formats.images import read_image
from deepfake.augmentation import Augmentation, self_blend
from deepfake.dataset import BlendedPairs, TrainingFrames
from deepfake.formats.selection import Selection
from tests.processes import assert_same_bits, checkpoint, history, run

from .conftest import evaluate_here, train_here


@pytest.fixture
def only_real(crops, tmp_path):
    return shutil.copytree(crops / "real", tmp_path / "only_real/real").parent


@pytest.mark.parametrize("scale", [1.3, 2.0])
def test_a_blend_differs_from_its_base_only_inside_the_face(crops, scale):
    pixels, peaks = read_image(crops / "real/p00/000.jpg"), set()
    for seed in range(40):
        base, blend, mask = self_blend(pixels, scale, np.random.default_rng(seed))
        differs = (base != blend).any(2)
        assert differs.any() and not differs[mask == 0].any()
        assert np.abs(np.argwhere(mask > 0.1) - 31.5).max() <= 32 / scale + 5
        peaks.add(round(4 * float(mask.max())) / 4)
    assert peaks == {0.25, 0.5, 0.75, 1.0}


def test_nothing_but_the_blend_tells_a_pair_apart(only_real, monkeypatch):
    videos = Selection().open_crops(only_real, needs_fakes=False)
    frames = TrainingFrames(videos, ["real", "fake"], 64, 3, 1, Augmentation("dfdc", 0.1), False)
    monkeypatch.setattr("deepfake.dataset.self_blend", lambda pixels, *_: (pixels, pixels, 0))
    pairs = BlendedPairs(frames, 1.3)
    assert len(pairs) == 7 * 3
    for sample in range(len(pairs)):
        (real, zero), (fake, one) = pairs.load(Draw(sample, 0, np.random.default_rng(sample)))
        assert (zero, one) == (0, 1) and np.array_equal(real, fake)


@pytest.mark.parametrize("network", ["full", "backbone"])
def test_real_videos_alone_are_enough(only_real, crops, tmp_path, network, capsys):
    flags = ["--data", only_real, "--network", network, "--steps", 2, "--out", tmp_path / "run"]
    with pytest.raises(UserError, match="no fake video"):
        train_here(*flags)
    with pytest.raises(UserError, match="no fakes to validate on"):
        train_here(*flags, "--self-blend", "--val-fraction", 0.3)
    with pytest.raises(UserError, match="a multiple of 2"):
        train_here(*flags, "--self-blend", "--batch-size", 5)
    train_here(*flags, "--self-blend")
    metrics, _ = evaluate_here(tmp_path / "run/checkpoints/last.pt", tmp_path, "--data", crops)
    printed = capsys.readouterr().out
    assert "Trained on: self-blended." in printed and "swap (unseen)" in printed
    assert metrics["swap_seen"] == 0 and len(printed.split("\n\n")[0].splitlines()) == 6
    assert metrics["trained_on"]  # the real videos are the same


@pytest.mark.parametrize(
    ("flags", "methods"),
    [([], ["lips", "swap", "self-blended"]), (["--real-only"], ["self-blended"])],
)
def test_the_datas_fakes_join_in_unless_asked_not_to(crops, tmp_path, flags, methods):
    data = ["--data", crops, "--val-fraction", 0.3, "--out", tmp_path]
    train_here(*data, "--self-blend", *flags, "--steps", 2)
    assert checkpoint(tmp_path)["methods"] == methods
    assert history(tmp_path, "val")[-1]["count"] == 2 * 3 * 3


@pytest.mark.slow
def test_three_ranks_resume_to_the_same_bits(crops, tmp_path):
    flags = ["deepfake/train.py", "--data", crops, "--self-blend", "--batch-size", 12, "--steps", 5]
    run(*flags, "--out", tmp_path / "straight", ranks=3)
    run(*flags, "--out", tmp_path / "resumed", "--max-steps", 3, ranks=3)
    run(*flags, "--out", tmp_path / "resumed", ranks=3)
    straight, resumed = (checkpoint(tmp_path / out) for out in ("straight", "resumed"))
    assert_same_bits(straight, resumed, "model", "optimizer")


@pytest.mark.slow
def test_the_small_recipe_finds_swaps_without_having_seen_one(real_data, tmp_path):
    swaps, scores = real_data / "deepfake/orl_swaps", tmp_path / "scores.json"
    data = shutil.copytree(swaps / "train/real", tmp_path / "data/real").parent
    flags = ["--cfg", "small", "--self-blend", "--data", data, "--out", tmp_path / "run"]
    run("deepfake/train.py", *flags, ranks=2, timeout=1800)
    last = tmp_path / "run/checkpoints/last.pt"
    run("deepfake/evaluate.py", "--checkpoint", last, "--data", swaps / "test", "--json", scores)
    assert json.loads(scores.read_text())["frame_auc"] >= 0.90
