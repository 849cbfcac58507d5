"""The training step as the authors take it, and what lets it learn from one camera's footage."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.config import config_from_recipe
from common.runtime.reporter import Scores
from tests.processes import assert_same_bits, checkpoint, run, summary
from video_ssl.augmentation import augmentation_of, draw_starts
from video_ssl.formats.clips import ClipShape
from video_ssl.options import Config
from video_ssl.weights import build_network

from .conftest import train_here


@pytest.fixture
def network():
    return build_network(config_from_recipe(Config, "demo"))


def test_in_training_other_flow_clips_leave_rgbs_embeddings_unchanged(network):
    def clips(channels):
        return [torch.randint(256, (3, 2, 4, 24, 24, channels), dtype=torch.uint8)]

    rgb = clips(3)
    first, second = (network({"rgb": rgb, "flow": clips(2)}) for _ in range(2))
    assert torch.equal(first[0], second[0]) and not torch.allclose(first[1], second[1])


def test_validation_projects_as_training_does_whatever_the_running_statistics(network):
    features = torch.randn(2, 9, network.feature_size) + torch.tensor([3.0, -3.0])[:, None, None]
    as_trained = network.project(features)
    torch.testing.assert_close(network.eval().project_set(features), as_trained)
    assert network.heads[0][1].running_mean.any()


@given(st.lists(st.integers(0, 200), min_size=1, max_size=6), st.integers(0, 99))
def test_starts_fit_and_lie_as_far_apart_as_there_is_room(latest, seed):
    starts = draw_starts(np.array(latest), 16, np.random.default_rng(seed))
    assert ((starts >= 0) & (starts <= latest)).all()
    assert (np.diff(np.sort(starts)) >= min(16, min(latest) // max(1, len(latest) - 1))).all()


def test_separate_crops_share_only_the_time():
    shape, rng = ClipShape(2, 24, (26, 64)), np.random.default_rng(0)
    apart = augmentation_of(Config(reverse=0.5, clip_gap=16, separate_crops=True))
    for clip in apart.draw_clips(shape, [8, 8, 4, 4], 100, rng):
        flow = apart.for_flow(clip, shape, rng)
        assert flow.numbers is clip.numbers and flow.backwards == clip.backwards
        assert flow.place != clip.place
        assert augmentation_of(Config()).for_flow(clip, shape, rng) is clip


def test_the_cache_changes_no_bit(videos, tmp_path):
    for size in (0, 1, 100):
        flags = ["--data", videos, "--steps", 4, "--cache-megabytes", size]
        train_here(*flags, "--out", tmp_path / str(size))
        assert_same_bits(checkpoint(tmp_path / "0"), checkpoint(tmp_path / str(size)), "model")


def test_prototypes_stay_frozen_for_as_many_epochs_as_asked(videos, tmp_path):
    flags = ["--data", videos, "--learn-prototypes", "--frozen-prototype-epochs", 2]
    seen = []
    for steps in (0, 6, 7):  # three steps an epoch
        train_here(*flags, "--out", tmp_path, "--max-steps", steps)
        seen.append(checkpoint(tmp_path)["model"]["prototypes"].clone())
    assert torch.equal(seen[0], seen[1]) and not torch.equal(seen[1], seen[2])


def test_a_run_is_validated_before_its_first_step_and_remembers_that(videos, tmp_path, caplog):
    flags = ["--data", videos, "--val-data", videos, "--steps", 2, "--out", tmp_path]
    train_here(*flags, "--max-steps", 1)
    before = summary(tmp_path)["untrained"]
    train_here(*flags)
    assert summary(tmp_path)["untrained"] == before and before["count"] == 6
    assert caplog.text.count("Before the first step") == 1


@pytest.mark.parametrize(("direction", "warns"), [("max", True), ("min", False)])
def test_a_run_that_ends_worse_than_it_began_says_so(direction, warns, caplog):
    scores = Scores("retrieval", direction)
    scores.untrained = {"retrieval": 0.43}
    scores.add(200, {"retrieval": 0.31})
    scores.warn_if_worse_than_untrained()
    assert ("did harm: retrieval was 0.4300" in caplog.text) == warns


@pytest.fixture(scope="module")
def digits(real_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("digits")
    source = real_data / "video/grid_digits"
    run("video_ssl/prepare.py", "--data", source, "--out", out, "--short-side", 64, ranks=2)
    return out


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "gain"), [("grid_digits", 0.10), ("small", 0.0)])
def test_pretraining_helps_on_real_video(digits, tmp_path, recipe, gain):
    recalls, scores = [], tmp_path / "scores.json"
    for stop in (["--max-steps", 0], []):
        flags = ["--cfg", recipe, "--data", digits, "--out", tmp_path, *stop]
        run("video_ssl/train.py", *flags, ranks=2, timeout=1800)
        last = ["--checkpoint", tmp_path / "checkpoints/last.pt", "--modality", "rgb"]
        run("video_ssl/evaluate.py", *last, "--data", digits, "--json", scores, ranks=2)
        recalls.append(json.loads(scores.read_text())["recall_at_1"])
    assert recalls[1] > recalls[0] + gain
    assert json.loads(scores.read_text())["prototypes_used"] >= 12
