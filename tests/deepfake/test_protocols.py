"""What makes a figure comparable with a paper's: recipes, data sets, frames and faces."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch

from common.config import config_from_recipe, load_config
from common.errors import UserError
from common.formats.images import read_image, write_image
from common.formats.videos import Frame, Video, write_video
from deepfake import agda
from deepfake.dataset import EvaluationFrames, frame_files
from deepfake.formats.selection import Selection
from deepfake.inference.tracking import Tracker, face_finder
from deepfake.model import Seen
from deepfake.options import Config
from deepfake.predict import load_predictor
from deepfake.weights import build_network
from tests.processes import checkpoint, store_run

from .conftest import GREEN, RED, evaluate_here, train_here, write_squares
from .test_prepare import prepare_here


def put_crop(folder, number=0):
    write_image(folder / f"{number:03d}.png", np.full((8, 8, 3), number, np.uint8))


def test_the_recipes_follow_the_authors():
    names = ("ffpp_efficientnet_b4", "ffpp_efficientnet_b4_backbone", "ffpp_efficientnet_b4_trunk")
    full, plain, trunk = (config_from_recipe(Config, name) for name in names)
    assert (full.epochs, full.dropout, plain.epochs, plain.dropout) == (30, 0.5, 20, 0)
    assert (trunk.batch_size, trunk.trunk_dropout, trunk.augmentation) == (40, 0.25, "colour")
    assert config_from_recipe(Config, "dfdc_efficientnet_b4").frames_per_video == 30
    assert config_from_recipe(Config, "ffpp_xception").backbone_bn_momentum is None
    model = build_network(Config(backbone="tiny", backbone_bn_momentum=0.01, hidden_size=24))
    momenta = {
        (n.startswith("backbone"), getattr(m, "momentum", 0)) for n, m in model.named_modules()
    }
    assert {pair for pair in momenta if pair[1]} == {(True, 0.01), (False, 0.1)}
    assert model.classifier[0].weight.shape == (24, 48)


def test_a_run_from_before_the_correction_keeps_its_options(tmp_path):
    store_run(tmp_path, "deepfake", epochs=50)
    flags = ["--cfg", "ffpp_efficientnet_b4", "--data", "x", "--out", str(tmp_path)]
    cfg = load_config(Config, args=flags)
    assert (cfg.epochs, cfg.backbone_bn_momentum) == (50, None)


@pytest.mark.parametrize(
    ("mode", "option"),
    [
        ("soft", {"agda_threshold": (0.9, 0.9)}),
        ("soft", {"agda_steepness": (9, 9)}),
        ("soft", {"agda_taps": 3}),
        ("soft", {"agda_resize": 0.25}),
        ("soft", {"agda_sigma": 1}),
        ("soft", {"agda_noise": 0}),
        ("pointwise", {"agda_dilation": 1}),
    ],
)
def test_each_of_agdas_options_takes_effect(mode, option, monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: (low + high) / 2)
    images, attention = torch.randn(2, 3, 32, 32), torch.rand(2, 1, 4, 4)

    def degraded(settings):
        torch.manual_seed(0)
        return agda.augment(images, attention, mode, settings)[0]

    assert torch.equal(degraded(None), degraded(agda.Settings.of(Config())))
    assert not torch.allclose(degraded(None), degraded(agda.Settings.of(Config(**option))))


def test_dfdc_preview_is_labelled_and_split_by_its_file(tmp_path):
    rows = {}
    for (m, folder), n in itertools.product(
        enumerate(["original_videos", "method_A", "method_B"]), range(4)
    ):
        put_crop(tmp_path / f"{folder}/frames/v{m}{n}")
        write_squares(tmp_path / f"{folder}/1/v{m}{n}.mp4", frames=1)
        facts = {"label": "fake" if m else "real", "set": "test" if n < 2 else "train"}
        rows[f"{folder}/1/v{m}{n}.mp4"] = facts
    (tmp_path / "dataset.json").write_text(json.dumps(rows))
    selection = Selection(usual_split="test")
    for found in (
        selection.open_crops(tmp_path),
        selection.choose(selection.scan_videos(tmp_path)),
    ):
        assert [entry.is_fake for entry in found.entries] == [False] * 2 + [True] * 4


def test_dfdc_in_deepfakebenchs_layout_never_trains_on_its_test_set(tmp_path):
    for part in range(2):
        rows = {f"v{part}{n}.mp4": {"label": ["REAL", "FAKE"][n % 2]} for n in range(6)}
        for name in rows:
            put_crop(tmp_path / f"train/dfdc_train_part_{part}/frames/{name[:-4]}")
        (tmp_path / f"train/dfdc_train_part_{part}/metadata.json").write_text(json.dumps(rows))
    for n in range(4):
        put_crop(tmp_path / f"test/frames/t{n}")
    labels = "".join(f"t{n}.mp4,{n % 2}\n" for n in range(4))
    (tmp_path / "test/labels.csv").write_text(f"filename,label\n{labels}")
    assert "(6 real, 6 fake)" in Selection(usual_split="train").open_crops(tmp_path).describe()
    assert "(2 real, 2 fake)" in Selection(usual_split="test").open_crops(tmp_path).describe()


def test_deepfake_detection_is_a_test_set_of_its_own(tmp_path):
    put_crop(tmp_path / "original_sequences/actors/c23/frames/01__talking")
    fakes = tmp_path / "manipulated_sequences/DeepFakeDetection"
    put_crop(fakes / "c23/frames/01_02__talking__KEY")
    selection = Selection(usual_split="test", methods=("Deepfakes",))
    alone = selection.open_crops(tmp_path)
    put_crop(tmp_path / "original_sequences/youtube/c23/frames/000")
    for found in (alone, selection.open_crops(fakes)):
        facts = [(entry.is_fake, entry.source, entry.split) for entry in found.entries]
        assert facts == [(False, "01__talking", "test"), (True, "01__talking", "test")]


def test_each_set_has_its_own_split(tmp_path):
    for name, kind in itertools.product(("a/val", "a/test", "b/train", "b/test"), ("real", "fake")):
        put_crop(tmp_path / name / kind / "v")
    sets = [tmp_path / "a", tmp_path / "b"]
    with pytest.raises(UserError, match="a part for each set"):
        Selection(usual_split="val").open_sets(sets)
    with pytest.raises(UserError, match="3 parts for 2"):
        Selection(split="val,test,test").open_sets(sets)
    assert [one.split for one in Selection(split="val,test").open_sets(sets).values()] == [
        "val",
        "test",
    ]


def test_the_authors_frames_and_centre_crop(tmp_path):
    for kind, number in itertools.product(("real", "fake"), range(120)):
        put_crop(tmp_path / kind / "v", number)
    write_image(
        tmp_path / "real/v/000.png", pixels := np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
    )
    videos = Selection().open_crops(tmp_path)
    frames = EvaluationFrames(videos, 4, 20, stride=5, centre_crop=True)
    assert [frames[n][0, 0, 0] for n in range(20)] == list(range(0, 100, 5))
    assert np.array_equal(frames[20], pixels[2:6, 2:6])
    with pytest.raises(UserError, match="larger --size"):
        EvaluationFrames(videos, 9, 20, stride=None, centre_crop=True)[0]


@pytest.mark.usefixtures("square_detector")
def test_a_video_can_score_by_its_most_suspicious_face(trained, tmp_path, monkeypatch):
    write_squares(tmp_path / "in/real/a.mp4", (4, 30, GREEN), (70, 20, GREEN))
    write_squares(tmp_path / "in/fake/b.mp4", (4, 30, GREEN), (70, 20, RED))
    prepare_here(tmp_path / "in", tmp_path / "all", "--all-faces", "--frames", 3)
    prepare_here(tmp_path / "in", tmp_path / "main")
    assert len(frame_files(tmp_path / "all/fake/b")) == 3

    def red_is_fake(self, images, details):
        return Seen(images[:, [1, 0]].mean((2, 3)) * 10, images.mean((2, 3)))

    monkeypatch.setattr("deepfake.model.MultiAttentionNetwork.forward", red_is_fake)
    for flags, accuracy in (([], 0.5), (["--most-suspicious-face"], 1.0)):
        metrics, _ = evaluate_here(
            trained, tmp_path, "--data", tmp_path / "all", *flags, "--anyway"
        )
        assert (metrics["video_accuracy"], metrics["count"]) == (accuracy, 6)
    with pytest.raises(UserError, match="--all-faces"):
        evaluate_here(
            trained, tmp_path, "--data", tmp_path / "main", "--most-suspicious-face", "--anyway"
        )


def test_a_checkpoint_names_its_methods(crops, tmp_path):
    train_here("--data", crops, "--methods", "swap", "--steps", 1, "--out", tmp_path)
    assert checkpoint(tmp_path)["methods"] == ["swap"]
    metrics, _ = evaluate_here(tmp_path / "checkpoints/last.pt", tmp_path, "--data", crops)
    assert (metrics["swap_seen"], metrics["lips_seen"]) == (1, 0)


def test_some_frames_crops_match_those_of_a_full_run(real_data, yunet, tmp_path):
    (tmp_path / "in/real").mkdir(parents=True)
    shutil.copy(real_data / "video/carphone_pristine.mp4", tmp_path / "in/real/a.mp4")
    for out, flags in (("full", []), ("some", ["--frames", 8])):
        prepare_here(tmp_path / "in", tmp_path / out, "--detector", yunet, *flags)
    some = sorted((tmp_path / "some/real/a").glob("*.jpg"))
    assert [int(file.stem) for file in some] == list(range(0, 120, 17))
    assert len(frame_files(tmp_path / "full/real/a")) == 120
    for file in some:
        assert np.array_equal(read_image(file), read_image(tmp_path / "full/real/a" / file.name))


@pytest.mark.parametrize("every", [3, 10])
def test_a_cut_starts_a_new_face(real_data, yunet, every):
    clips = [list(Video(file).frames(every))[:4] for file in real_data.glob("video/grid_faces/*")]
    finder = face_finder(yunet, 0.7)

    def faces_in(frames):
        tracker = Tracker(finder)
        for n, frame in enumerate(frames):
            tracker.look(Frame(n, n * every / 25, frame.pixels))
        return [len(track.boxes) for track in tracker.tracks]

    assert [faces_in(clip) for clip in clips] == [[4]] * 4
    assert [faces_in(a + b) for a, b in itertools.combinations(clips, 2)] == [[4, 4]] * 6


def test_predict_gives_two_joined_videos_two_faces(real_data, yunet, trained, tmp_path):
    first, second = (real_data / f"video/grid_faces/{name}.mpg" for name in ("bbaf2n", "sbia1a"))
    frames = (frame.pixels for file in (first, second) for frame in Video(file).frames())
    write_video(tmp_path / "both.mp4", frames, options={"preset": "ultrafast"})
    rows = load_predictor(trained, detector=yunet, every=5)([first, tmp_path / "both.mp4"])
    assert [len(row["faces"]) for row in rows] == [1, 2]


@pytest.mark.parametrize("started", [64, 160])
def test_a_trunk_run_keeps_the_batch_that_its_release_gave_it(tmp_path, started):
    store_run(tmp_path, "deepfake", batch_size=started)
    flags = ["--cfg", "ffpp_efficientnet_b4_trunk", "--data", tmp_path, "--out", tmp_path]
    assert load_config(Config, args=list(map(str, flags))).batch_size == started
