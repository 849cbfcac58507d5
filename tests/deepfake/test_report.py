"""The threshold, the rates, the counts and the perturbations."""

import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given
from sklearn import metrics as oracle

from common.config import parse_flags
from common.scripts.options import ExportOptions
from deepfake.export import export
from deepfake.inference.perturbations import KINDS, SWEEP, Perturbation
from deepfake.metrics import best_threshold
from deepfake.weights import fitted_threshold

from .conftest import evaluate_here, train_here
from .test_evaluate import tied_scores
from .test_predict import predict_here


@pytest.fixture(scope="module")
def validated(crops, tmp_path_factory):
    """A run that validated after step 12, and stopped after 13."""
    out = tmp_path_factory.mktemp("validated")
    steps = ["--steps", 20, "--validate-every", 12, "--max-steps", 13]
    train_here("--data", crops, "--val-fraction", 0.4, "--out", out, *steps)
    return out / "checkpoints"


@given(tied_scores, tied_scores)
def test_no_threshold_between_the_scores_has_a_better_balanced_accuracy(real, fake):
    scores, truth = np.array(real + fake), np.arange(len(real + fake)) >= len(real)
    ours = oracle.balanced_accuracy_score(truth, scores > best_threshold(scores, truth))
    for other in np.unique(scores)[:-1]:
        assert ours >= oracle.balanced_accuracy_score(truth, scores > other) - 1e-9


def test_the_threshold_lies_midway_between_separate_classes():
    assert best_threshold(np.array([0.1, 0.6, 0.9, 1.0]), np.arange(4) > 1) == 0.75


def test_validations_threshold_reaches_every_script(validated, crops, tmp_path, caplog):
    best, exported = validated / "best.pt", tmp_path / "net.safetensors"
    threshold = fitted_threshold(best)
    assert threshold not in (None, 0.5)
    export(parse_flags(ExportOptions, ["--checkpoint", str(best), "--out", str(exported)]))
    rows = predict_here(exported, tmp_path, crops)
    assert f"above {threshold:.4g}, the threshold that validation fitted" in caplog.text
    assert {row["threshold"] for row in rows} == {threshold}
    assert all(row["fake"] == (row["probability"] > threshold) for row in rows)
    assert {row["faces"][0]["fake"] for row in rows} == {True, False}

    metrics, rows = evaluate_here(best, tmp_path, "--data", crops, "--fpr", 0.3)
    scores, truth = (np.array([float(row[key]) for row in rows]) for key in ("score", "label"))
    false_rate, true_rate, _ = oracle.roc_curve(truth, scores)
    assert metrics["video_tpr_at_fpr"] == true_rate[false_rate <= 0.3].max()
    rates = oracle.confusion_matrix(truth, scores > threshold, normalize="true")[:, 1]
    assert [metrics[f"video_{rate}_at_threshold"] for rate in ("fpr", "tpr")] == rates.tolist()


def test_other_weights_get_no_stale_threshold_and_a_flag_wins(validated, crops, tmp_path, caplog):
    video = crops / "real/p00"
    assert predict_here(validated / "last.pt", tmp_path, video)[0]["threshold"] == 0.5
    assert "no validation has fitted a threshold" in caplog.text
    assert predict_here(validated / "best.pt", tmp_path, "--threshold", 0, video)[0]["fake"]


def test_a_handful_of_videos_gets_its_counts_and_no_interval(trained, crops, tmp_path, capsys):
    shutil.copytree(crops / "real", tmp_path / "few/real")
    shutil.copytree(crops / "swap/p00_p01", tmp_path / "few/novel/p00_p01")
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
