import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import normalized_mutual_info_score
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from common.errors import UserError
from common.formats.images import read_image
from tests.processes import run, summary
from video_ssl import metrics
from video_ssl.demo import MOTIONS
from video_ssl.inference.classifiers import probe_logits
from video_ssl.metrics import effective_rank, normalized_mutual_information, self_retrieval
from video_ssl.weights import load_model

from .conftest import evaluate_here, predict_here


def test_recalls_agree_with_scikit_learn_in_any_blocking(monkeypatch):
    monkeypatch.setattr("common.metrics._MOST_COSINES", 1000)
    gallery, queries = F.normalize(torch.randn(190, 8)).split(150)
    known, labels = np.split(np.random.default_rng(0).integers(20, size=190), [150])
    search = NearestNeighbors(n_neighbors=50, metric="cosine").fit(gallery)
    for asked, its_labels, rows, sources in (
        (queries, labels, search.kneighbors(queries)[1], None),
        (gallery, known, search.kneighbors()[1], [list(map(str, range(150)))] * 2),
    ):
        hits = known[rows] == its_labels[:, None]
        expected = {f"recall_at_{k}": hits[:, :k].any(1).mean() for k in (1, 5, 10, 20, 50)}
        assert metrics.recalls(asked, its_labels, gallery, known, sources) == expected


def test_a_video_never_finds_itself_even_in_a_tiny_gallery():
    labels, sources = np.arange(2), (["a", "b"], ["a", "b"])
    assert not any(metrics.recalls(torch.eye(2), labels, torch.eye(2), labels, sources).values())


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3)), min_size=1, max_size=30))
def test_nmi_agrees_with_scikit_learn(pairs):
    first, second = np.array(pairs).T
    expected = normalized_mutual_info_score(first, second)
    assert normalized_mutual_information(first, second) == pytest.approx(expected, abs=1e-9)


def test_the_label_free_metrics_see_a_collapse():
    assert effective_rank(torch.eye(9)[:5].repeat(3, 1)) == pytest.approx(5)
    assert effective_rank(torch.ones(15, 9)) == pytest.approx(1)
    assert self_retrieval(torch.eye(4), torch.eye(4)[[0, 1, 3, 2]]) == 0.5
    assert self_retrieval(torch.ones(4, 3), torch.ones(4, 3)) == 0.25


def test_the_probe_is_scikit_learns_logistic_regression():
    labels = torch.arange(120) % 4
    features = (torch.randn(120, 6) + torch.randn(4, 6)[labels]) * torch.arange(6)
    oracle = make_pipeline(StandardScaler(), LogisticRegression(C=0.5, tol=1e-8))
    expected = oracle.fit(features[:90].double(), labels[:90]).predict_proba(features[90:])
    logits = probe_logits(features[:90], labels[:90], 4, features[90:], penalty=2)
    np.testing.assert_allclose(logits.softmax(1), expected, atol=2e-3)


def test_evaluation_repeats_the_runs_validation_and_predicts_neighbours(trained, videos, tmp_path):
    metrics = evaluate_here(trained, tmp_path, "--data", videos, "--plots", tmp_path)
    validated = summary(trained.parents[1])["last"]
    for name in validated.keys() - {"step", "loss", "retrieval"}:
        assert metrics[name] == pytest.approx(validated[name], rel=1e-4)
    assert validated["retrieval"] == metrics["recall_at_1"]
    assert {"flow_recall_at_50", "both_recall_at_1", "nmi", "prototypes_used"} < set(metrics)
    assert metrics["count"] == len(MOTIONS)
    assert metrics["flow_recall_at_1"] > 0.5  # flow alone gives the motion away

    train, test = videos / "videos/train", videos / "videos/test"
    records = predict_here(trained, tmp_path, "--gallery", train, "--plots", tmp_path, test)
    classes = [[f["file"].split("/")[-2] for f in (r, *r["neighbours"])] for r in records]
    assert np.mean([own in found for own, *found in classes]) == metrics["recall_at_5"]
    for name in ("prepared_neighbours", "recall", "neighbours_1"):
        assert read_image(tmp_path / f"{name}.png").std() > 10


def test_each_modality_scores_alone_and_flow_need_not_be_stored(trained, videos, tmp_path):
    both = evaluate_here(trained, tmp_path, "--data", videos)
    shutil.copytree(videos / "videos", raw := tmp_path / "raw")
    rgb = evaluate_here(trained, tmp_path, "--data", raw)
    assert rgb == {
        name: value for name, value in both.items() if name[:5] not in ("flow_", "both_")
    }
    for data in (videos, raw):
        flow = evaluate_here(trained, tmp_path, "--data", data, "--modality", "flow", "--probe")
        assert flow["recall_at_1"] == pytest.approx(both["flow_recall_at_1"], abs=0.2)
        assert flow["probe_top1"] > 0.5


def test_the_loaded_backbone_maps_normalised_clips_to_features(trained):
    assert load_model(trained)(torch.randn(2, 3, 4, 24, 24)).shape == (2, 256)
    assert not load_model(str(trained), modality="flow").training


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "raw/test", "--probe"], "Pass --gallery"),
        (["--data", "raw", "--split", "train", "--probe"], "scored on what it learnt from"),
        (["--data", "raw/test/rising", "--gallery", "raw/train"], "has no labels"),
        (["--data", "other", "--gallery", "raw/train"], "classes that the gallery lacks: up"),
        (["--data", "raw/test/rising/rising_00.mp4"], "is one video"),
    ],
)
def test_bad_input_is_named(trained, videos, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(videos / "videos", "raw")
    shutil.copytree("raw/test/rising", "other/up")
    shutil.copytree("raw/test/falling", "other/Falling")
    with pytest.raises(UserError, match=message):
        evaluate_here(trained, tmp_path, *flags)


@pytest.mark.slow
def test_three_ranks_give_one_ranks_figures(trained, videos, tmp_path):
    flags = ["--checkpoint", trained, "--data", videos, "--clips", 2, "--json", tmp_path / "3.json"]
    run("video_ssl/evaluate.py", *flags, ranks=3)
    expected = evaluate_here(trained, tmp_path, "--data", videos)
    assert json.loads((tmp_path / "3.json").read_text()) == pytest.approx(expected)
