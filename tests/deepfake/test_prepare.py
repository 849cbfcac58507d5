import json
import shutil

import numpy as np
import pytest

from common.config import parse_flags
from common.errors import UserError
from common.formats.images import read_image
from common.formats.videos import Frame, Video, write_video
from deepfake.formats.selection import Selection
from deepfake.inference.tracking import Tracker, crop_face, face_finder
from deepfake.prepare import Options, prepare
from tests.common.test_videos import remux
from tests.processes import checkpoint, run

from .conftest import GREEN, RED, WHITE, evaluate_here, find_squares, train_here, write_squares

pytestmark = pytest.mark.usefixtures("square_detector")


def prepare_here(data, out, *flags):
    arguments = ["--data", data, "--out", out, "--size", 64, *flags]
    prepare(parse_flags(Options, list(map(str, arguments))))


def tree(root, real=(), fake=()):
    """Real videos show a green square, and fakes a red one."""
    for names, colour in ((real, GREEN), (fake, RED)):
        for name in names:
            write_squares(root / f"{name}.mp4", (20, 24, colour))
    return root


def shows_red(folder):
    red, green, _ = read_image(min(folder.glob("*.jpg")))[32, 32]
    return red > green


def labels_after_scoring(trained, out, *flags):
    """Each scored video's label, which must be that of the colour in its crops."""
    metrics, rows = evaluate_here(trained, out.parent, "--data", out, *flags)
    assert all(shows_red(out / row["video"]) == (row["label"] == "1") for row in rows)
    assert (metrics["crop_scale"], metrics["crop_size"], metrics["count"]) == (
        1.3,
        64,
        4 * len(rows),
    )
    return {row["video"]: int(row["label"]) for row in rows}, metrics


def test_face_forensics_goes_from_videos_to_metrics(real_data, tmp_path, caplog):
    splits, out = real_data / "deepfake/ffpp_splits", tmp_path / "crops"
    pairs = {path.stem: json.loads(path.read_text())[0] for path in splits.iterdir()}
    methods = ["Deepfakes", "Face2Face", "FaceSwap", "NeuralTextures"]
    fakes = [name for a, b in pairs.values() for name in (f"{a}_{b}", f"{b}_{a}")]
    root = tree(
        tmp_path / "ffpp",
        [f"original_sequences/youtube/c40/videos/{name[:3]}" for name in fakes],
        [f"manipulated_sequences/{m}/c40/videos/{name}" for m in methods for name in fakes],
    )
    # Beside the altered face stands a larger, real one.
    crowded = "manipulated_sequences/Deepfakes/{}/videos/{}_{}.mp4"
    write_squares(root / crowded.format("c40", *pairs["test"]), (10, 16, RED), (60, 40, GREEN))
    write_squares(root / crowded.format("masks", *pairs["test"]), (12, 12, WHITE))
    prepare_here(root, out, "--split-files", splits)
    assert "under the mask" in (out / "several_faces.txt").read_text()

    data = ["--data", out, "--val-data", out]
    train_here(*data, "--classes", 5, "--steps", 1, "--out", tmp_path / "run")
    assert f"train split of {out} (2 real, 2 Deepfakes" in caplog.text
    assert f"val split of {out} (2 real" in caplog.text
    assert checkpoint(tmp_path / "run")["classes"] == ["real", *methods]
    last = tmp_path / "run/checkpoints/last.pt"
    labels, metrics = labels_after_scoring(last, out, "--methods", "Deepfakes")
    a, b = pairs["test"]
    assert labels == {
        f"real/{a}": 0,
        f"real/{b}": 0,
        f"Deepfakes/{a}_{b}": 1,
        f"Deepfakes/{b}_{a}": 1,
    }
    assert metrics["compression"] == 40
    assert {"Deepfakes_video_auc", "video_method_accuracy"} < set(metrics)
    assert "Another cropping" not in caplog.text
    with pytest.raises(UserError, match="prepared from c40 videos, not c23"):
        labels_after_scoring(last, out, "--compression", "c23")


def test_deeper_forensics_is_split_by_face_forensics_ids(real_data, trained, tmp_path):
    splits = real_data / "deepfake/ffpp_splits"
    test, train = (json.loads((splits / f"{s}.json").read_text())[0][0] for s in ("test", "train"))
    root = tree(
        tmp_path / "deeper",
        [f"original_sequences/youtube/c23/videos/{name}" for name in (test, train)],
        [f"manipulated_videos/end_to_end/{name}_M101" for name in (test, train)],
    )
    prepare_here(root, tmp_path / "crops")
    labels, _ = labels_after_scoring(trained, tmp_path / "crops", "--split-files", splits)
    assert labels == {f"real/{test}": 0, f"end_to_end/{test}_M101": 1}


def test_celeb_dfs_labels_are_inverted(trained, tmp_path, caplog):
    real = ["Celeb-real/id0_0000", "Celeb-real/id1_0000", "YouTube-real/00170"]
    root = tree(
        tmp_path / "celeb", real, ["Celeb-synthesis/id0_id1_0000", "Celeb-synthesis/id1_id0_0000"]
    )
    rows = "1 YouTube-real/00170.mp4\n{} Celeb-synthesis/id1_id0_0000.mp4\n1 Celeb-real/gone.mp4\n"
    (root / "List_of_testing_videos.txt").write_text(rows.format(1))
    with pytest.raises(UserError, match=r"id1_id0_0000 the other class's label.*1 means real"):
        prepare_here(root, tmp_path / "crops")
    (root / "List_of_testing_videos.txt").write_text(rows.format(0))
    with pytest.raises(UserError, match=r"missing: celeb-real/gone.* --anyway"):
        prepare_here(root, tmp_path / "crops", "--split", "test")
    prepare_here(root, tmp_path / "crops", "--split", "test", "--anyway")
    prepare_here(root, tmp_path / "crops", "--split", "train", "--anyway")
    labels, _ = labels_after_scoring(trained, tmp_path / "crops")
    assert labels == {"real/00170": 0, "fake/id1_id0_0000": 1}
    assert "missing: celeb-real/gone" in caplog.text
    assert "Another cropping changes the figures" in caplog.text
    training = Selection(split="train").open_crops(tmp_path / "crops")
    assert [entry.source for entry in training.entries] == ["id0_0000", "id1_0000", "id0_0000"]


def test_dfdcs_parts_and_test_set_get_their_labels(trained, tmp_path):
    root = tree(tmp_path / "dfdc", ["part_0/a", "test/d"], ["part_0/b", "part_1/c", "test/e"])
    fake = {"label": "FAKE", "original": "a.mp4"}
    (root / "part_0/metadata.json").write_text(
        json.dumps({"a.mp4": {"label": "REAL"}, "b.mp4": fake})
    )
    (root / "part_1/metadata.json").write_text(json.dumps({"c.mp4": fake}))
    (root / "test/labels.csv").write_text("filename,label\nd.mp4,0\ne.mp4,1\n")
    prepare_here(root, tmp_path / "crops")
    assert labels_after_scoring(trained, tmp_path / "crops")[0] == {"real/d": 0, "fake/e": 1}
    labels, _ = labels_after_scoring(trained, tmp_path / "crops", "--split", "train")
    assert labels == {"real/a": 0, "fake/b": 1, "fake/c": 1}


def test_videos_without_crops_are_named_counted_and_tried_again(trained, tmp_path, caplog):
    root, out = tree(tmp_path / "mine", ["real/a b.v2"], ["fake/b", "fake/off"]), tmp_path / "crops"
    write_squares(root / "real/two.MP4", (10, 16, RED), (60, 40, GREEN))
    write_squares(root / "real/nobody.mp4")
    write_squares(root / "masks/off.mp4", (90, 12, WHITE))
    (root / "fake/broken.mp4").write_text("not a video")
    prepare_here(root, out)
    skipped = dict(line.split("\t") for line in (out / "skipped.txt").read_text().splitlines())
    assert list(skipped) == ["fake/broken", "fake/off", "real/nobody"]
    assert "nobody.mp4 shows no face" in skipped["real/nobody"]
    assert "broken.mp4 is damaged" in skipped["fake/broken"]
    labels, metrics = labels_after_scoring(trained, out)
    assert (labels, metrics["skipped_videos"]) == (
        {"fake/b": 1, "real/a b.v2": 0, "real/two": 0},
        3,
    )
    assert "left out: fake/broken, fake/off, real/nobody" in caplog.text

    written = (out / "fake/b/000000.jpg").stat().st_mtime_ns
    tree(root, fake=["fake/broken"])
    (draft := out / ".preparing/draft0/fake/broken").mkdir(parents=True)  # as a kill leaves it
    (draft / "000009.jpg").touch()
    prepare_here(root, out)
    assert (out / "fake/b/000000.jpg").stat().st_mtime_ns == written
    assert len(list((out / "fake/broken").iterdir())) == 4
    assert "broken" not in (out / "skipped.txt").read_text()
    assert "two.MP4 shows 2 faces" in (out / "several_faces.txt").read_text()


def test_a_part_of_the_crops_keeps_their_settings(tmp_path):
    root = tree(tmp_path / "mine", ["train/real/a"], ["train/fake/b"])
    (root / "train/metadata.json").write_text("{}")  # which does not make it DFDC
    prepare_here(root, tmp_path / "crops", "--scale", 2)
    (tmp_path / "crops/list.txt").write_text("train/real/a real\ntrain/fake/b fake\n")
    for part in ("train", "list.txt"):
        assert Selection().open_crops(tmp_path / "crops" / part).crops["scale"] == 2


def test_other_settings_and_other_peoples_folders_are_refused(crops, tmp_path):
    root, out = tree(tmp_path / "mine", ["real/a"], ["fake/b"]), tmp_path / "crops"
    prepare_here(root, out, "--every", 2)
    assert sorted(file.name for file in (out / "real/a").iterdir()) == ["000000.jpg", "000002.jpg"]
    for data, target, message in [
        (root, out, "'every': 2.*Choose another --out"),
        (root, crops, "images that prepare.py did not make"),
        (root, root / "crops", "lies in --data"),
        (crops, tmp_path / "new", "holds no videos"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare_here(data, target)
    with pytest.raises(UserError, match=r"holds no face crops.*prepare\.py"):
        Selection().open_crops(root)
    (out / "prepared.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="format version 2"):
        Selection().open_crops(out)


def test_tracks_survive_a_miss_and_the_detectors_order_but_not_a_long_absence():
    def box(left):
        return np.array([left, 0, 20, 20.0])

    looks = [[0, 50], [52, 2], [54], [4, 56], [58], [58], [58], [58], [4, 58]]
    answers = iter(looks)
    tracker = Tracker(lambda _: [box(left) for left in next(answers)])
    for number in range(len(looks)):
        tracker.look(Frame(number, number / 2, np.zeros((99, 99, 3), np.uint8)))
    assert [list(track.boxes) for track in tracker.tracks] == [[0, 1, 3], list(range(9)), [8]]


def test_a_crop_is_centred_at_its_scale_and_black_beyond_the_picture():
    pixels = np.full((60, 60, 3), 100, np.uint8)
    pixels[:20, 25:35] = 255
    crop = crop_face(pixels, find_squares(pixels)[0], scale=2, size=40)
    assert find_squares(crop)[0].tolist() == [15, 10, 10, 20]
    assert (crop[:10].max(), crop[10:].min()) == (0, 100)


def test_a_rotated_phone_video_gives_the_upright_face(real_data, yunet, tmp_path, monkeypatch):
    monkeypatch.undo()  # the real detector
    frames = Video(real_data / "video/carphone_pristine.mp4").read([0, 1])
    write_video(tmp_path / "mine/real/upright.mp4", frames)
    write_video(tmp_path / "sideways.mp4", np.rot90(frames, 1, (1, 2)))
    remux(tmp_path / "sideways.mp4", tmp_path / "mine/real/phone.mp4", rotation=-90)
    prepare_here(tmp_path / "mine", tmp_path / "crops", "--detector", yunet)
    phone, upright = (read_image(path) for path in sorted(tmp_path.glob("crops/real/*/000000.jpg")))
    assert np.corrcoef(phone.ravel(), upright.ravel())[0, 1] > 0.9


@pytest.mark.slow
def test_two_ranks_share_the_videos(real_data, yunet, tmp_path):
    for name in ("real/a", "real/b", "fake/c"):
        (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(real_data / "video/carphone_pristine.mp4", tmp_path / f"mine/{name}.mp4")
    (tmp_path / "mine/fake/d.mp4").touch()
    flags = ["--data", tmp_path / "mine", "--out", tmp_path / "crops", "--every", 30]
    run("deepfake/prepare.py", *flags, "--detector", yunet, ranks=2)
    assert len(list(tmp_path.glob("crops/*/*/*.jpg"))) == 3 * 4
    assert (tmp_path / "crops/skipped.txt").read_text().startswith("fake/d\t")


def test_a_detector_and_videos_whose_names_are_not_utf8_work(
    real_data, yunet, odd_name, tmp_path, monkeypatch
):
    monkeypatch.setattr("deepfake.inference.tracking.face_finder", face_finder)  # the real detector
    (odd := tmp_path / odd_name).mkdir()
    write_video(
        odd / "in/real/\udce9.mp4", Video(real_data / "video/carphone_pristine.mp4").read([0])
    )
    prepare_here(odd / "in", odd / "out", "--detector", shutil.copy(yunet, odd))
    assert read_image(odd / "out/real/\udce9/000000.jpg").shape == (64, 64, 3)
