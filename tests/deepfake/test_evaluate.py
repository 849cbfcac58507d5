import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn import metrics as oracle

from common.errors import UserError
from common.formats.images import read_image
from deepfake.metrics import binary_metrics, intervals
from deepfake.weights import load_model
from tests.processes import run

from .conftest import evaluate_here

tied_scores = st.lists(st.integers(0, 6).map(lambda n: n / 6), min_size=1, max_size=12)


@given(tied_scores, tied_scores)
def test_the_metrics_agree_with_scikit_learn_ties_included(real, fake):
    scores, truth = np.array(real + fake), np.arange(len(real + fake)) >= len(real)
    false_rate, true_rate, _ = oracle.roc_curve(truth, scores)
    upright = false_rate + 1e-12 * np.arange(len(false_rate))  # so that the curve is a function
    assert binary_metrics(scores, truth) == pytest.approx(
        {
            "auc": oracle.roc_auc_score(truth, scores),
            "ap": oracle.average_precision_score(truth, scores),
            "accuracy": oracle.accuracy_score(truth, scores > 0.5),
            "eer": optimize.brentq(lambda x: 1 - x - np.interp(x, upright, true_rate), -0.1, 1.1),
            "log_loss": oracle.log_loss(truth, scores),
        },
        abs=1e-8,
    )


def test_the_intervals_agree_with_scipys_bootstrap():
    rng = np.random.default_rng(0)
    real, fake = rng.beta(2, 3, 150), rng.beta(3, 2, 100)
    ours = intervals(np.append(real, fake), np.arange(250) >= 150)

    def auc(real, fake):
        return (fake[:, None] > real).mean()

    theirs = stats.bootstrap((real, fake), auc, method="percentile", random_state=rng)
    bounds = tuple(theirs.confidence_interval)
    assert (ours["auc_low"], ours["auc_high"]) == pytest.approx(bounds, abs=0.015)


def test_a_video_scores_the_mean_of_its_frames_and_each_method_faces_the_real(
    trained, crops, tmp_path
):
    metrics, rows = evaluate_here(trained, tmp_path, "--data", crops, "--plots", tmp_path / "plots")
    files = sorted(crops.glob("*/*/*.jpg"))
    images = torch.tensor(np.array([read_image(file) for file in files])).movedim(3, 1) / 127.5 - 1
    frames = load_model(trained)(images).detach().double().softmax(1)[:, 1].numpy()
    methods = np.array([file.parts[-3] for file in files])
    videos = frames.reshape(-1, 3).mean(1)
    assert [float(row["score"]) for row in rows] == pytest.approx(videos, abs=1e-5)
    assert (metrics["count"], metrics["videos"], metrics["frames_per_video"]) == (63, 21, 20)
    for prefix, left_out in [("", None), ("swap_", "lips"), ("lips_", "swap")]:
        for level, scores, of in [("frame", frames, methods), ("video", videos, methods[::3])]:
            expected = binary_metrics(scores[of != left_out], of[of != left_out] != "real")
            actual = {name: metrics[f"{prefix}{level}_{name}"] for name in expected}
            assert actual == pytest.approx(expected, abs=1e-4)
        assert metrics[f"{prefix}video_auc_low"] < metrics[f"{prefix}video_auc_high"]
    pictures = {picture.name for picture in (tmp_path / "plots").glob("*.png")}
    assert pictures == {"roc.png", "frame_roc.png", "crops_methods.png"}


def test_several_sets_make_one_table_and_names_stay_text(trained, crops, tmp_path, capsys):
    names = {"007": 0, "=1+1": 1, "1e5": 1, "José; a,b": 0}
    for name in names:
        shutil.copytree(crops / "real/p00", tmp_path / name)
    listed = tmp_path / "mine.txt"
    listed.write_text("".join(f"{name} {n}\n" for name, n in names.items()), encoding="utf-8")
    metrics, rows = evaluate_here(trained, tmp_path, "--data", crops, listed, "--real-label", 0)
    assert (metrics["crops/count"], metrics["mine/count"]) == (63, 12)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[1:5]] == ["crops", "lips", "swap", "mine"]
    assert [row["video"] for row in rows[21:]] == ["./007", "./=1+1", "./1e5", "José; a,b"]


def test_an_unreadable_frame_is_an_error_or_is_counted_and_never_scored(trained, crops, tmp_path):
    data = shutil.copytree(crops, tmp_path / "data")
    for file in [*(data / "swap/p00_p01").iterdir(), data / "real/p01/000.jpg"]:
        file.write_text("broken")
    with pytest.raises(UserError, match=r"p01/000\.jpg.*--skip-unreadable"):
        evaluate_here(trained, tmp_path, "--data", data)
    metrics, rows = evaluate_here(trained, tmp_path, "--data", data, "--skip-unreadable")
    assert [metrics[key] for key in ("count", "skipped", "videos", "skipped_videos")] == [
        59,
        4,
        20,
        1,
    ]
    frames = {row["video"]: row["frames"] for row in rows}
    assert ("swap/p00_p01" in frames, frames["real/p01"]) == (False, "2")

    shutil.rmtree(data / "real")
    with pytest.raises(UserError, match=r"no real video in .*data"):
        evaluate_here(trained, tmp_path, "--data", data)


@pytest.mark.slow
def test_three_ranks_count_every_frame_once(trained, crops, tmp_path):
    flags = ["--data", crops, "--batch-size", 8]
    alone, _ = evaluate_here(trained, tmp_path, *flags)
    run(
        "deepfake/evaluate.py",
        "--checkpoint",
        trained,
        *flags,
        "--json",
        tmp_path / "3.json",
        ranks=3,
    )
    shared = json.loads((tmp_path / "3.json").read_text())
    for key in ("count", "frame_auc", "video_log_loss"):
        assert shared[key] == pytest.approx(alone[key], abs=1e-6)
