import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.data import Draw
from common.errors import UserError
from deepfake.augmentation import Augmentation
from deepfake.dataset import EvaluationFrames, EvenMix, TrainingFrames, refuse_shared_videos
from deepfake.formats import labels
from deepfake.formats.selection import Selection
from tests.mutations import capped
from tests.saved_as import every_way

FLIP = Augmentation("flip", shift=0)


def folders(root, *names, frames=1):
    """Folders of crops that are listed, and never decoded."""
    for name in names:
        (root / name).mkdir(parents=True)
        for number in range(frames):
            (root / name / f"{number}.png").write_text(f"{root} {name} {number}")
    return root


def methods_of(path, real_label=0, **selection):
    found = Selection(real_label=real_label, **selection).open_crops(path)
    return {entry.name: entry.method for entry in found.entries}


def test_folders_name_the_class_and_the_method(tmp_path):
    expected = {"Real/a b": "real", "FAKE/c": "fake", "FAKE/swap/d": "swap", "lips/e": "lips"}
    folders(tmp_path, *expected, "Real/.ipynb_checkpoints", "masks/c")
    (tmp_path / "Real/alone.JPG").touch()
    assert methods_of(tmp_path) == expected | {"Real/alone.JPG": "real"}
    assert set(methods_of(tmp_path, methods=("LIPS",)).values()) == {"real", "lips"}
    with pytest.raises(UserError, match=r"no lisp fakes\. Did you mean lips"):
        methods_of(tmp_path, methods=("lisp",))


def test_folders_of_splits_are_not_taken_for_methods(tmp_path):
    folders(tmp_path, "train/real/a", "train/fake/b", "test/real/c", "test/fake/d")
    assert methods_of(tmp_path, usual_split="test") == {
        "test/real/c": "real",
        "test/fake/d": "fake",
    }
    with pytest.raises(UserError, match=r"no val split\. Pass --split train or test or all"):
        methods_of(tmp_path, usual_split="val")


def test_deepfakebenchs_crops_are_read_as_they_are(tmp_path):
    for level in ("c23", "c40"):
        folders(tmp_path / f"original_sequences/youtube/{level}/frames", "001", "002", "003")
        folders(tmp_path / f"manipulated_sequences/FaceSwap/{level}/frames", "002_001", "003_004")
        folders(tmp_path / f"manipulated_sequences/FaceSwap/{level}/masks", "002_001")
    with pytest.raises(UserError, match="--split-files"):
        methods_of(tmp_path, split="test")
    (tmp_path / "test.json").write_bytes(b'\xef\xbb\xbf[["001", 2]]\r\n')
    expected = {"real/001": "real", "real/002": "real", "FaceSwap/002_001": "FaceSwap"}
    assert methods_of(tmp_path, split="test") == expected
    c23, c40 = (Selection(compression=level).open_crops(tmp_path) for level in (None, "c40"))
    assert (c23.entries[0].path.parts[-3], c40.entries[0].path.parts[-3]) == ("c23", "c40")
    with pytest.raises(UserError, match=r"real/001, .* both training"):
        refuse_shared_videos(c23, c40)
    with pytest.raises(UserError, match="Pass --compression c23 or c40"):
        methods_of(tmp_path, compression="raw")
    (tmp_path / "train.json").write_text('[["002", "003"]]')
    with pytest.raises(UserError, match=r"002 is in train\.json too"):
        methods_of(tmp_path)


def test_the_official_split_files_part_a_thousand_videos(real_data):
    splits = labels.read_ffpp_splits(real_data / "deepfake/ffpp_splits")
    assert Counter(splits.values()) == {"train": 2 * 720, "val": 2 * 140, "test": 2 * 140}


@every_way
def test_label_files_read_the_same_however_they_were_saved(save, tmp_path):
    folders(tmp_path, "my clips/a 1", "007", "c")
    rows = [["my clips\\a 1", 0], ["007", "1.0"], ["c/", "Face2Face"]]
    listed = save(tmp_path / "list.txt", rows, ["folder", "label"])
    assert methods_of(listed) == {"my clips/a 1": "real", "007": "fake", "c": "Face2Face"}

    rows = [[1, "YouTube-real/00170.mp4"], [0, "Celeb-synthesis\\id1_id0_0007.MP4"]]
    assert labels.read_celeb_test_list(save(tmp_path / "celeb.txt", rows, ["label", "path"])) == {
        "youtube-real/00170": False,
        "celeb-synthesis/id1_id0_0007": True,
    }
    listed = save(tmp_path / "labels.csv", [["a.mp4", 1], ["b.mp4", 0]], ["filename", "label"])
    assert labels.read_dfdc_labels(listed, 0) == {"a": ("fake", "a"), "b": ("real", "b")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 0\nb true", "line 2: write a folder and then real"),
        ("a 0\nb", "line 2: write a folder"),
        ("gone 1\na 0", r"line 1: no folder .*gone.*--image-root"),
        ("a 0\na 1", "line 2: a is in line 1 too"),
        ("a 0\nb 0", r"no fake video in .*list\.txt"),
        ("", "is empty"),
    ],
)
def test_a_bad_list_is_named(text, message, tmp_path):
    (folders(tmp_path, "a", "b") / "list.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        methods_of(tmp_path / "list.txt")


SAMPLES = {
    "test.json": ('[["001", "002"]]', lambda path: labels.read_ffpp_splits(path.parent)),
    "metadata.json": (json.dumps({"a.mp4": {"label": "FAKE"}}), labels.read_dfdc_metadata),
    "labels.csv": ("filename,label\na.mp4,1\n", lambda path: labels.read_dfdc_labels(path, 0)),
    "celeb.txt": ("1 YouTube-real/00170.mp4\n", labels.read_celeb_test_list),
    "list.txt": (". 0\n", lambda path: list(labels.read_folder_list(path, path.parent, 0))),
}


@given(st.sampled_from(list(SAMPLES)), st.integers(0, 30), st.integers(0, 9), st.binary(max_size=4))
@capped
def test_any_damage_to_a_label_file_gives_labels_or_our_error(tmp_path, name, at, cut, junk):
    text, read = SAMPLES[name]
    (tmp_path / name).write_bytes(text[:at].encode() + junk + text[at + cut :].encode())
    try:
        assert isinstance(read(tmp_path / name), dict | list)
    except UserError as error:
        assert name in str(error)


def test_an_epoch_takes_spaced_frames_shifted_by_its_number(tmp_path):
    folders(tmp_path, "real/long", frames=120)
    folders(tmp_path, "fake/short", frames=20)
    videos = Selection().open_crops(tmp_path)
    frames = TrainingFrames(videos, ["real", "fake"], 64, 4, 10, FLIP, False)

    def numbers(epoch):
        return [int(frames.locate(sample, epoch)[0].stem) for sample in range(len(frames))]

    assert numbers(0) == [0, 10, 20, 30, 0, 5, 10, 15]
    assert numbers(3) == [3, 13, 23, 33, 3, 8, 13, 18]
    files = [
        file.rsplit("/", 2)[1:] for file in EvaluationFrames(videos, 64, 30, None, False).files
    ]
    assert files == [["short", f"{n}.png"] for n in range(20)] + [
        ["long", f"{n}.png"] for n in range(0, 120, 4)
    ]


def test_the_smaller_class_is_repeated_and_its_videos_take_turns(tmp_path):
    folders(tmp_path, "real/a", "real/b", "fake/x", "fake/y", "fake/z")
    frames = TrainingFrames(
        Selection().open_crops(tmp_path), ["real", "fake"], 64, 1, 10, FLIP, False
    )
    seen = [frames.locate(sample, epoch) for epoch in (0, 1) for sample in range(len(frames))]
    assert Counter((file.parent.name, label) for file, label in seen) == {
        **{("a", 0): 3, ("b", 0): 3},
        **{("x", 1): 2, ("y", 1): 2, ("z", 1): 2},
    }


def test_sets_of_any_size_weigh_the_same_and_show_all_their_videos(tmp_path):
    class Located(TrainingFrames):
        def load(self, draw):
            return self.locate(draw.sample, draw.epoch)

    few = folders(tmp_path / "few", "real/a", "real/b", "fake/c", frames=3)
    many = folders(tmp_path / "many", *(f"{k}/{n}" for k in ("real", "fake") for n in range(12)))
    opened = (Selection().open_crops(each) for each in (few, many))
    mix = EvenMix([Located(each, ["real", "fake"], 64, 1, 10, FLIP, False) for each in opened])
    seen = [mix.load(Draw(sample, 0, None)) for sample in range(len(mix))]
    counts = Counter((file.parents[2].name, label) for file, label in seen)
    assert counts == dict.fromkeys([("few", 0), ("few", 1), ("many", 0), ("many", 1)], 12)
    assert {file for file, _ in seen} == set(tmp_path.rglob("*.png"))


def test_a_renamed_copy_of_a_training_video_is_refused_but_a_namesake_is_not(tmp_path):
    first, second = (folders(tmp_path / name, "real/a", "fake/b") for name in ("one", "two"))
    refuse_shared_videos(Selection().open_crops(first), Selection().open_crops(second))
    shutil.copytree(first / "fake/b", second / "fake/renamed")
    with pytest.raises(UserError, match=r"^fake/renamed would be in both training"):
        refuse_shared_videos(Selection().open_crops(first), Selection().open_crops(second))


def test_augmentation_repeats_and_has_the_papers_odds(crops):
    def samples(augmentation):
        videos = Selection().open_crops(crops)
        frames = TrainingFrames(videos, ["real", "fake"], 64, 50, 10, augmentation, False)
        return [frames.load(Draw(0, 0, np.random.default_rng(seed)))[0] for seed in range(300)]

    plain = samples(lambda pixels, rng: pixels)[0]
    both = {plain.tobytes(), plain[:, ::-1].tobytes()}
    assert {pixels.tobytes() for pixels in samples(FLIP)} == both
    damaged = np.array(samples(Augmentation("dfdc", 0)))
    assert np.array_equal(damaged, samples(Augmentation("dfdc", 0)))
    untouched = np.mean([pixels.tobytes() in both for pixels in damaged])
    assert untouched == pytest.approx(0.5 * 0.5 * 0.7 * 0.7 * 0.9, abs=0.05)
    assert (np.ptp(damaged, axis=3) == 0).all((1, 2)).mean() == pytest.approx(0.1, abs=0.05)


@pytest.mark.parametrize("label", ["n/a", "unknown", "rael", "maybe", "", "-1"])
def test_an_unknown_label_is_refused_with_its_line(label, tmp_path):
    folders(tmp_path, "v0", "v1", "v2", "v3")
    (tmp_path / "list.csv").write_text(f"folder,label\nv0,0\nv1,{label}\nv2,1\nv3,0\n")
    with pytest.raises(UserError, match=r"list\.csv, line 3"):
        methods_of(tmp_path / "list.csv")


@every_way
def test_a_header_may_reorder_the_columns_of_every_list(save, tmp_path):
    folders(tmp_path, "a", "b")
    rows, header = [(0, "x", "a"), (1, "y", "b")], ["Label", "note", "Folder"]
    listed = save(tmp_path / "list.csv", [header, *rows], ["My", "title"])
    assert methods_of(listed) == {"a": "real", "b": "fake"}
    rows = [("path", "label"), ("Celeb-real/a.mp4", 1), ("Celeb-synthesis/b.mp4", 0)]
    celeb = labels.read_celeb_test_list(save(tmp_path / "celeb.txt", rows, ["My", "title"]))
    assert celeb == {"celeb-real/a": False, "celeb-synthesis/b": True}


def test_a_test_set_that_is_all_that_was_found_is_not_trained_on_unasked(tmp_path, caplog):
    folders(tmp_path, "test/frames/a", "test/frames/b", "train/elsewhere/frames/c")
    (tmp_path / "test/labels.csv").write_text("filename,label\na.mp4,0\nb.mp4,1\n")
    with pytest.raises(UserError, match=r"belong to its test split.* pass --split test"):
        methods_of(tmp_path, usual_split="train")
    assert "which ignores train/" in caplog.text
    with pytest.raises(UserError, match=r"belong to its test split.* --anyway"):
        methods_of(tmp_path / "test", usual_split="train")
    assert methods_of(tmp_path, split="test") == methods_of(tmp_path / "test")


def test_zoom_frames_a_face_both_ways_and_degrading_keeps_it_in_place():
    face = np.zeros((64, 64, 3), np.uint8)
    face[15:49, 15:49] = 255  # across a JPEG's blocks

    def sides(**strengths):
        augment = Augmentation("flip", 0, **strengths)
        drawn = [augment(face, np.random.default_rng(seed)) for seed in range(200)]
        return drawn, [(each[32, :, 0] > 127).sum() for each in drawn]

    _, zoomed = sides(zoom=0.25)
    assert (min(zoomed), max(zoomed)) == (28, 42)
    drawn, degraded = sides(degrade=0.5)
    assert set(degraded) == {34}
    assert np.mean([np.array_equal(each, face) for each in drawn]) == pytest.approx(0.25, abs=0.1)
