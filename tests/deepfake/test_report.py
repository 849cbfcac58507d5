"""The counts and the perturbations."""

import shutil

import cv2
import numpy as np
import pytest

from deepfake.inference.perturbations import KINDS, SWEEP, Perturbation

from .conftest import evaluate_here


def test_a_handful_of_videos_gets_its_counts_and_no_interval(trained, crops, tmp_path, capsys):
    shutil.copytree(crops / "real", tmp_path / "few/real")
    shutil.copytree(crops / "swap/p00_p01", tmp_path / "few/fake/novel/p00_p01")
    metrics, _ = evaluate_here(trained, tmp_path, "--data", tmp_path / "few")
    header, row = capsys.readouterr().out.splitlines()[:2]
    assert (header.split()[:2], row.split()[:4]) == (
        ["real", "fake"],
        ["few", "(unseen)", "7", "1"],
    )
    assert row.endswith("too few")
    assert (metrics["video_auc_low"], metrics["video_auc_high"]) == (0, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_each_strength_does_more_damage_and_repeats(kind):
    noise = np.random.default_rng(0).integers(256, size=(75, 61, 3), dtype=np.uint8)
    pixels = cv2.GaussianBlur(noise, (0, 0), 1.5)
    errors = []
    for strength in KINDS[kind].strengths:
        damaged, again = (Perturbation(kind, strength)(pixels, seed=3) for _ in range(2))
        assert (damaged.shape, damaged.dtype) == (pixels.shape, np.uint8)
        assert np.array_equal(damaged, again)
        errors.append(np.abs(damaged.astype(int) - pixels).mean())
    assert 0 < errors[0] < errors[1] < errors[2] < errors[3] < 25


def test_the_sweep_scores_what_damaged_files_would(trained, crops, tmp_path, capsys):
    flags = ["--frames-per-video", 1, "--workers", 0]
    swept, _ = evaluate_here(
        trained, tmp_path, "--data", crops, *flags, "--perturb", "--plots", tmp_path
    )
    assert (tmp_path / "robustness.png").exists()
    assert capsys.readouterr().out.count("\n  h264, quantiser ") == 4
    assert all(f"{each}_video_auc" in swept for each in SWEEP)

    for file in shutil.copytree(crops, tmp_path / "damaged").rglob("*.jpg"):
        cv2.imwrite(file, cv2.imread(file), [cv2.IMWRITE_JPEG_QUALITY, 10])
    damaged, _ = evaluate_here(trained, tmp_path, "--data", tmp_path / "damaged", *flags)
    assert swept["jpeg_10_video_log_loss"] == pytest.approx(damaged["video_log_loss"], abs=1e-6)
    assert swept["jpeg_10_video_log_loss"] != pytest.approx(swept["video_log_loss"], abs=1e-5)
