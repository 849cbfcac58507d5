"""Files of format version 1, kept as they were written. Never write them again."""

import importlib
import json
import shutil

import numpy as np
import pytest
import torch

from common.config import load_config
from common.errors import UserError
from common.formats.cached import load_arrays
from common.formats.videos import Video
from relabel.formats.label_maps import open_label_maps
from video_ssl.demo import MOTIONS
from video_ssl.predict import load_predictor as load_video_predictor

from .deepfake.conftest import evaluate_here as evaluate_crops
from .deepfake.conftest import find_squares
from .deepfake.test_prepare import prepare_here as prepare_crops
from .processes import ROOT, TASKS, assert_same_bits, checkpoint, history, run
from .relabel.test_prepare import make as make_maps
from .test_releases import every_release, unpack
from .video_ssl.conftest import SMALL
from .video_ssl.conftest import predict_here as predict_videos
from .video_ssl.test_train import finetune_here

STORED = ROOT / "tests/formats/v1"
VIDEOS, VIDEO_RUN = STORED / "video_ssl/data", STORED / "video_ssl/last.pt"
GALLERY = STORED / "video_ssl/gallery.npz"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def train_as_stored(task, out, *more):
    script, flags = importlib.import_module(f"{task}.train"), EXPECTED[task]["flags"]
    flags = [flag.replace("STORED", str(STORED)) for flag in flags]
    script.train(load_config(script.Config, args=[*flags, "--out", str(out), *map(str, more)]))


def resume(task, stored, out):
    train_as_stored(task, out, "--resume", stored, "--max-steps", 32)


def project_as_version_1(self, features):
    """Its shared head took RGB and flow as one batch, which was wrong and has been corrected."""
    rows = torch.nn.functional.normalize(self.heads[0](features.flatten(0, -2)))
    return rows.unflatten(0, features.shape[:-1])


def distance(one, other):
    """Between two checkpoints' kernels. It depends on the optimizer's stored state."""
    kernels = [name for name, value in one["model"].items() if value.ndim >= 4]
    return float(sum((one["model"][n] - other["model"][n]).square().sum() for n in kernels) ** 0.5)


@pytest.mark.parametrize("task", TASKS)
def test_a_stored_network_gives_the_outputs_that_it_gave(task):
    model = importlib.import_module(f"{task}.weights").load_model(STORED / task / "last.pt")
    shape = EXPECTED[task]["input_shape"]
    outputs = model(torch.arange(np.prod(shape)).view(shape).sin().abs()).flatten()[:16]
    assert outputs.tolist() == pytest.approx(EXPECTED[task]["outputs"], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("task", TASKS)
def test_a_stored_run_continues_as_it_did(task, tmp_path, monkeypatch):
    monkeypatch.setattr("video_ssl.model.ClusterNetwork.project", project_as_version_1)
    resume(task, STORED / task / "last.pt", tmp_path)
    rows = history(tmp_path, "train")
    assert [row["step"] for row in rows] == [31, 32]
    losses = [row["loss"] for row in rows]
    assert losses == pytest.approx(EXPECTED[task]["losses"], rel=0.01, abs=1e-4)
    moved = distance(torch.load(STORED / task / "last.pt"), checkpoint(tmp_path))
    assert moved == pytest.approx(EXPECTED[task]["distance"], rel=0.01)


@pytest.mark.parametrize("task", TASKS)
def test_a_newer_checkpoint_asks_for_an_update(task, tmp_path):
    stored = torch.load(STORED / task / "last.pt", weights_only=True)
    torch.save(stored | {"format_version": 2}, newer := tmp_path / "newer.pt")
    message = r"newer\.pt has format version 2.*Update vision-recipes"
    with pytest.raises(UserError, match=message):
        importlib.import_module(f"{task}.weights").load_model(newer)
    with pytest.raises(UserError, match=message):
        resume(task, newer, tmp_path / "run")


def test_stored_maps_open_and_newer_ones_ask_for_an_update(tmp_path):
    maps = open_label_maps(STORED / "relabel/maps")
    assert maps.classes == ["cross", "disc"]
    expected = torch.arange(2 * 2 * 3).view(2, 2, 3) + 3.0
    assert torch.equal(maps.lookup("disc/1.png")[0], expected)

    manifest = shutil.copytree(STORED / "relabel/maps", tmp_path / "maps") / "label_maps.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match=r"version 2.*Update vision-recipes"):
        open_label_maps(manifest.parent)


def test_stored_relabel_keys_spare_the_images_that_have_a_map(tmp_path, caplog):
    data = shutil.copytree(STORED / "relabel/data", tmp_path / "data")
    out = shutil.copytree(STORED / "relabel/keyed_maps", tmp_path / "maps")
    before = open_label_maps(out).lookup("disc/1.png")
    (data / "disc/1.png").rename(data / "disc/renamed.png")
    make_maps(data, out, teacher=str(STORED / "relabel/last.pt"))
    assert "0 new or changed, 4 unchanged" in caplog.text
    assert torch.equal(open_label_maps(out).lookup("disc/renamed.png"), before)


def test_a_stored_deepfake_folder_is_scored_and_its_records_spare_the_work(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("deepfake.inference.tracking.face_finder", lambda *_: find_squares)
    monkeypatch.setattr("deepfake.metrics.RESAMPLES", 20)
    out = shutil.copytree(STORED / "deepfake/prepared", tmp_path / "crops")
    prepare_crops(STORED / "deepfake/videos", out, "--frames", 2)
    assert "Videos: 2 unchanged" in caplog.text
    metrics, rows = evaluate_crops(STORED / "deepfake/last.pt", tmp_path, "--data", out)
    assert [(row["video"], row["label"]) for row in rows] == [("fake/a_b", "1"), ("real/a", "0")]
    assert (metrics["crop_size"], metrics["crop_frames"], metrics["count"]) == (64, 2, 4)


def test_a_stored_video_ssl_run_continues_with_its_weight_decay_and_momentum(tmp_path):
    """Its group says 0, since that optimizer kept the weight decay to itself."""
    stored = torch.load(VIDEO_RUN)
    assert [group["weight_decay"] for group in stored["optimizer"]["param_groups"]] == [0]
    train_as_stored("video_ssl", tmp_path, "--resume", VIDEO_RUN, "--max-steps", 31)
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
def test_a_released_video_ssl_run_continues_as_with_the_larc_that_we_had(
    release, decays_all, tmp_path
):
    unpack(release, old := tmp_path / "release", "video_ssl", "common")
    if not decays_all and "decay_norm_bias" not in (old / "common/options.py").read_text():
        pytest.skip("this release has no --no-decay-norm-bias")
    flags = ["video_ssl/train.py", *SMALL, "--data", VIDEOS, "--steps", 4, "--weight-decay", 0.1]
    flags += [] if decays_all else ["--no-decay-norm-bias"]
    run(*flags, "--out", tmp_path / "now", "--max-steps", 2, cwd=old)
    shutil.copytree(tmp_path / "now", tmp_path / "then")
    unpack("383a8c7", own_larc := tmp_path / "own_larc", "video_ssl", "common")
    run(*flags, "--out", tmp_path / "then", cwd=own_larc)
    run(*flags, "--out", tmp_path / "now")
    now = checkpoint(tmp_path / "now")
    decays = [group["weight_decay"] for group in now["optimizer"]["param_groups"]]
    assert decays == ([0.1] if decays_all else [0.1, 0])
    assert_same_bits(now, checkpoint(tmp_path / "then"), "model")


def test_a_stored_video_ssl_classifier_continues_and_names_classes(tmp_path):
    flags = ["--scratch", "demo", "--data", VIDEOS, "--steps", 3, "--momentum", 0, "--log-every", 1]
    finetune_here(*flags, "--resume", STORED / "video_ssl/finetuned.pt", "--out", tmp_path)
    (row,) = history(tmp_path, "train")
    assert (row["step"], row["loss"]) == (3, pytest.approx(1.49962, rel=1e-3))
    rows = predict_videos(STORED / "video_ssl/finetuned.pt", tmp_path, VIDEOS)
    assert len(rows) == 6 and {row["class"] for row in rows} <= set(MOTIONS)


def test_a_stored_video_ssl_gallery_finds_its_moments(tmp_path):
    query = VIDEOS / "videos/train/rising/rising_00.mp4"
    windows = ["--window", 0.7, "--window-step", 0.7, "--top", 99]
    (row,) = predict_videos(VIDEO_RUN, tmp_path, query, "--gallery", GALLERY, *windows)
    own = [hit for hit in row["neighbours"] if hit["file"] == "rising/rising_00.mp4"]
    embed = load_video_predictor(VIDEO_RUN, "cpu", clips=2)
    halves = embed(np.split(Video(query).read(range(16)), 2))
    cosines = [np.dot(half["features"], row["features"]) for half in halves]
    expected = dict(zip((0.0, 0.667), cosines, strict=True))
    assert len(own) == 2 and len(row["neighbours"]) == 12
    assert {hit["start"]: hit["cosine"] for hit in own} == pytest.approx(expected, abs=1e-4)

    np.savez(tmp_path / "newer.npz", **load_arrays(GALLERY) | {"format_version": 2})
    with pytest.raises(UserError, match=r"version 2.*Update vision-recipes"):
        predict_videos(VIDEO_RUN, tmp_path, query, "--gallery", tmp_path / "newer.npz")
