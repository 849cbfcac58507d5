"""Fake, real and unsure: what they rest on, and that it reaches every script."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn import metrics as oracle

from common.config import parse_flags
from common.errors import UserError
from common.formats.images import write_image
from common.scripts.options import ExportOptions
from deepfake.demo import write_videos
from deepfake.export import export
from deepfake.verdicts import VERDICTS, Grounds, KnownFaces, distances_from, rarely_passed
from deepfake.weights import fitted_grounds
from tests.processes import assert_same_bits, checkpoint

from .conftest import evaluate_here, train_here
from .test_predict import predict_here


@pytest.fixture(scope="module")
def strangers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drawn") / "strangers"
    write_videos(folder, 40, 1, np.random.default_rng(1))
    return folder


def train_validated(crops, strangers, out, stop):
    steps = ["--steps", 20, "--validate-every", 12, "--max-steps", stop]
    train_here("--data", crops, "--val-data", strangers, "--out", out, *steps)


@pytest.fixture(scope="module")
def validated(crops, strangers, tmp_path_factory):
    """A run that validated after step 12, and stopped after 13."""
    train_validated(crops, strangers, out := tmp_path_factory.mktemp("validated"), 13)
    return out / "checkpoints"


@given(st.lists(st.integers(0, 30), min_size=20, max_size=90))
def test_a_new_real_video_passes_with_a_chance_of_one_in_twenty_at_most(scores):
    scores = np.array(scores)
    passed = [score > rarely_passed(np.delete(scores, n)) for n, score in enumerate(scores)]
    assert np.mean(passed) <= 0.05
    assert (scores > rarely_passed(scores)).mean() <= 0.05


def test_the_threshold_is_no_higher_than_it_must_be():
    assert rarely_passed(np.arange(99.0)) == 94


def test_one_odd_video_does_not_make_every_face_familiar():
    usual = np.linspace(400, 800, 36)
    grounds = Grounds.fit(None, np.zeros(19), [np.append(usual, [2100, 2300])])
    assert [grounds.verdict(1, distance) for distance in (800, 1200)] == ["fake", "unsure"]


def test_the_distance_is_mahalanobiss_with_a_shrunk_correlation():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(220, 9)) @ rng.normal(size=(9, 9)) + 5
    known, new = rows[:200], rows[200:]
    covariance = np.cov(known.T, bias=True)
    inverse = np.linalg.inv(covariance + np.diag(covariance.diagonal()))
    expected = cdist(new, known.mean(0)[None], "mahalanobis", VI=inverse)[:, 0] ** 2
    ours = distances_from(KnownFaces.of(torch.from_numpy(known)), torch.from_numpy(new))
    np.testing.assert_allclose(ours, expected, rtol=0.005)  # its deviations have a floor


def test_features_of_an_edited_network_are_refused_with_a_fix():
    with pytest.raises(UserError, match=r"other features of a face.*--init"):
        distances_from(KnownFaces.of(torch.randn(20, 8)), torch.randn(2, 6))


def test_evaluating_and_an_export_give_the_same_verdicts(validated, strangers, tmp_path, capsys):
    best, exported = validated / "best.pt", tmp_path / "net.safetensors"
    threshold = fitted_grounds(best).threshold
    metrics, rows = evaluate_here(best, tmp_path, "--data", strangers, "--fpr", 0.3)
    assert "strangers, real" in capsys.readouterr().out
    scores, truth = (np.array([float(row[key]) for row in rows]) for key in ("score", "label"))
    false_rate, true_rate, _ = oracle.roc_curve(truth, scores)
    assert metrics["video_tpr_at_fpr"] == true_rate[false_rate <= 0.3].max()
    rates = oracle.confusion_matrix(truth, scores > threshold, normalize="true")[:, 1]
    assert [metrics[f"video_{rate}_at_threshold"] for rate in ("fpr", "tpr")] == rates.tolist()
    assert metrics["real_called_fake"] <= 0.05

    export(parse_flags(ExportOptions, ["--checkpoint", str(best), "--out", str(exported)]))
    videos = [strangers / row["video"] for row in rows]
    flags = ["--precision", "fp32", "--batch-size", 32, *videos]
    said = [row["verdict"] for row in predict_here(exported, tmp_path, *flags)]
    assert sum(a != row["verdict"] for a, row in zip(said, rows, strict=True)) <= 2  # on the limits
    called = np.array([row["verdict"] for row in rows])
    assert {"real", "unsure"} <= set(called)
    for label, kind in enumerate(("real", "fake")):
        shares = [(called[truth == label] == one).mean() for one in VERDICTS]
        assert [metrics[f"{kind}_called_{one}"] for one in VERDICTS] == shares


def test_a_face_of_another_kind_is_never_accused(validated, crops, tmp_path):
    stripes = np.indices((64, 64, 3))[1] // 8 % 2 * 255
    write_image(tmp_path / "stripes.png", stripes.astype(np.uint8))
    flags = ["--threshold", 0, crops / "real/p00/000.jpg", tmp_path / "stripes.png"]
    rows = predict_here(validated / "best.pt", tmp_path, *flags)
    assert [(row["verdict"], row["fake"]) for row in rows] == [("fake", True), ("unsure", None)]


def test_other_weights_and_a_small_validation_give_only_scores(validated, crops, tmp_path, caplog):
    train_here("--data", crops, "--val-fraction", 0.4, "--steps", 1, "--out", tmp_path / "few")
    assert "need 19 real videos to validate on, and there are 3" in caplog.text
    for weights in (validated / "last.pt", tmp_path / "few/checkpoints/best.pt"):
        row = predict_here(weights, tmp_path, crops / "real/p00")[0]
        assert (row["verdict"], row["fake"], row["threshold"]) == (None, None, None)
        assert 0 < row["probability"] < 1
        assert "real_called_fake" not in evaluate_here(weights, tmp_path, "--data", crops)[0]
    assert predict_here(weights, tmp_path, "--threshold", 0, crops / "real/p00")[0]["fake"]


def test_a_resumed_run_holds_the_same_grounds(validated, crops, strangers, tmp_path):
    for stop in (12, 13):
        train_validated(crops, strangers, tmp_path, stop)
    resumed, straight = checkpoint(tmp_path), checkpoint(validated.parent)
    assert_same_bits(resumed, straight, "model")
    assert resumed["grounds"] == straight["grounds"]


def test_each_training_set_is_held_out_and_known(crops, strangers, tmp_path):
    data = ["--data", crops, "--more-data", strangers, "--val-fraction", 0.5]
    train_here(*data, "--steps", 1, "--out", tmp_path)
    stored = checkpoint(tmp_path)
    assert {"crops/video_auc", "strangers/video_auc"} <= set(stored["validation"]["last"])
    assert stored["grounds"]["threshold"] == stored["validation"]["last"]["threshold"]
