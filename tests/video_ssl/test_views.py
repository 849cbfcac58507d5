"""Frame differences as the second view, a view of one's own, and the authors' settings."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

from common.config import config_from_checkpoint, config_from_recipe, load_config
from common.errors import UserError
from common.formats.videos import Video
from common.weights import settle
from tests.copies import copy_of, readme_edits
from tests.processes import checkpoint, history, run
from video_ssl import finetune
from video_ssl.dataset import clip_shape
from video_ssl.formats import published
from video_ssl.formats.clips import Clip, ClipShape, Recording
from video_ssl.options import Config, FinetuneConfig
from video_ssl.train import build_criterion
from video_ssl.weights import build_backbone, choose_open_options

from .conftest import SMALL, evaluate_here, predict_here, train_here, write_pan


@pytest.fixture(scope="module")
def raw(videos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw") / "clips"
    return shutil.copytree(videos / "videos", folder, ignore=shutil.ignore_patterns("*.json"))


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("backwards", [False, True])
def test_differences_are_those_of_the_altered_clip(flipped, backwards, tmp_path, monkeypatch):
    recording = Recording(write_pan(tmp_path / "a.mp4"), ClipShape(2, 24, (26, 32)), None)
    clip = Clip(np.array([6, 8, 10, 0, 2]), 28, (0.2, 0.7), flipped, backwards)
    (rgb,) = recording.cut("rgb", [clip])
    monkeypatch.setattr(Video, "read", None)  # the frames are decoded once for both
    (changes,) = recording.cut("difference", [clip])
    expected = np.diff(rgb.astype(int), axis=0).clip(-128, 127)
    expected[1 if backwards else 2] = 0  # where the video starts again
    assert np.array_equal(changes.astype(int) - 128, expected[[0, 1, 2, 3, 3]]) and expected.any()


@pytest.mark.parametrize(
    "mode",
    [
        "flow",
        "guided",
        *(pytest.param(m, marks=pytest.mark.guard) for m in ("average", "mixed", "independent")),
    ],
)
def test_every_mode_trains_on_raw_videos(mode, raw, tmp_path):
    flags = ["--data", raw, "--val-data", raw, "--mode", mode, "--steps", 1, "--out", tmp_path]
    with pytest.raises(UserError, match="--second-view difference"):
        train_here(*flags)
    train_here(*flags, "--second-view", "difference")
    last, has_both = tmp_path / "checkpoints/last.pt", mode != "flow"
    assert ("difference_recall_at_1" in history(tmp_path, "val")[-1]) == has_both
    assert ("both_recall_at_5" in evaluate_here(last, tmp_path, "--data", raw)) == has_both
    assert len(predict_here(last, tmp_path, "--modality", "difference", raw / "test")) == 6


def test_a_wrong_view_or_metric_is_named(raw, tmp_path):
    for flags, message in [
        (["--second-view", "diference"], "Did you mean difference"),
        (["--second-view", "rgb"], "--mode rgb"),
        (["--second-view", "difference", "--best-metric", "flow_recall_at_1"], "this run lacks"),
    ]:
        with pytest.raises(UserError, match=message):
            train_here("--data", raw, "--out", tmp_path, *flags)


@pytest.mark.guard
def test_the_readmes_own_view_trains_and_is_scored(raw, tmp_path):
    mine = copy_of("video_ssl", tmp_path, *readme_edits("video_ssl")[1])
    flags = ["--data", raw, "--val-data", raw, "--steps", 2, "--second-view", "edges"]
    run(mine / "train.py", *SMALL, *flags, "--out", tmp_path / "run")
    assert checkpoint(tmp_path / "run")["model"]["backbones.edges.body.0.weight"].shape[1] == 1
    assert "edges_recall_at_1" in history(tmp_path / "run", "val")[-1]


def test_the_papers_recipes_halve_the_loss_and_evaluate_at_the_crops_side():
    scores = torch.rand(2, 6, 4, 5)
    for recipe, side in (("ucf101", 112), ("kinetics400", 112), ("ucf101_s3d", 128)):
        cfg = config_from_recipe(Config, recipe)
        assert build_criterion(cfg, 0)(scores) == build_criterion(Config(), 0)(scores) / 2
        assert clip_shape(cfg).evenly_spaced(2, 8, 50)[0].short_side == side


def test_a_new_s3d_is_the_authors_and_a_stored_one_stays(tmp_path):
    def epsilons(cfg):
        layers = build_backbone(cfg, "rgb").modules()
        return {layer.eps for layer in layers if isinstance(layer, nn.BatchNorm3d)}

    new = settle(config_from_recipe(Config, "ucf101_s3d"), choose_open_options)
    old = config_from_checkpoint(Config, {"config": {"backbone": "s3d"}}, tmp_path)
    with torch.device("meta"):
        found = [epsilons(cfg) for cfg in (new, old, published._DESCRIPTIONS["s3d"])]
    assert found == [{1e-5}, {1e-3}, {1e-3}]
    kernels = build_backbone(new, "rgb").body[0][1][0].weight
    assert kernels.std().item() == pytest.approx((2 / kernels[:, 0].numel()) ** 0.5, rel=0.02)

    from torchvision.models.video import s3d

    torch.save(s3d().state_dict(), tmp_path / "s3d.pth")
    started = settle(Config(backbone="s3d", init=tmp_path / "s3d.pth"), choose_open_options)
    assert started.s3d_form == "torchvision"


def test_the_probe_only_adds_figures(trained, videos, tmp_path):
    flags = [
        "--init",
        trained,
        "--data",
        videos,
        "--steps",
        1,
        "--batch-size",
        6,
        "--out",
        tmp_path,
    ]
    finetune.finetune(load_config(FinetuneConfig, args=[*map(str, flags), "--device", "cpu"]))
    for model, crops in ((trained, 1), (tmp_path / "checkpoints/last.pt", 3)):
        plain, probed = (
            evaluate_here(model, tmp_path, "--data", videos, *more) for more in ([], ["--probe"])
        )
        assert {k: v for k, v in probed.items() if not k.startswith("probe_")} == plain
        assert (plain["crops"], probed["probe_crops"]) == (crops, 3)
