"""Labels and splits never change in silence, and a refusal's advice works."""

import io
import json
import shutil
import struct
import tarfile
import unicodedata
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.doubts import going_on
from common.errors import UserError
from common.formats.folders import read_bytes, walk_files
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import read_labelled_list, scan_class_folders
from common.formats.videos import write_video
from deepfake.formats.selection import Selection as FakeSelection
from face.formats.pairs import open_evaluation_sets
from face.formats.people import open_people
from htr.formats.samples import find_images
from video_ssl.formats.selection import TESTING, TRAINING, Selection

from .archives import packed, write_archive, write_files
from .processes import checkpoint, run
from .test_archives import call
from .test_formats import STORED
from .test_preparing import BOXES, flags, prepare, put  # noqa: F401
from .test_releases import RELEASES, unpack
from .test_steps import train_demo

JPEG = min((STORED / "face/data").glob("*/*.jpg")).read_bytes()
DECOMPOSED = unicodedata.normalize("NFD", "éta")


def photos(*people):
    return {f"{person}/{number}.jpg": JPEG for person in people for number in range(2)}


def labelled(data):
    people = open_people(data)
    contents = map(read_bytes, people.faces.files())
    return people.names, sorted(zip(contents, people.labels.tolist(), strict=True))


NAMES = st.text("aeEzZ 0.-_é功ñÅ한ß'", min_size=1, max_size=4).filter(lambda name: name[0] != ".")
FORMS = st.sampled_from(["NFC", "NFD"])


@settings(max_examples=40)
@given(
    st.dictionaries(NAMES, st.sets(NAMES, min_size=1, max_size=3), min_size=2, max_size=5),
    FORMS,
    FORMS,
)
def test_a_folder_its_tar_and_its_zip_have_the_same_samples_and_labels(
    tmp_path_factory, tree, on_disk, in_archive
):
    folder = tmp_path_factory.mktemp("tree")
    paths = [f"{person}/{name}.jpg" for person, names in tree.items() for name in names]

    def files(form):
        return {unicodedata.normalize(form, path): path.encode() for path in paths}

    classes = sorted(tree)
    expected = classes, sorted((p.encode(), classes.index(p.partition("/")[0])) for p in paths)
    assert labelled(write_files(folder / "people", files(on_disk))) == expected
    for name in ("a.tar", "b.zip"):
        assert labelled(write_archive(folder / name, files(in_archive))) == expected


def test_one_name_in_two_forms_is_refused(tmp_path):
    files = photos("éta", DECOMPOSED, "b")
    for data in (write_files(tmp_path / "people", files), write_archive(tmp_path / "a.zip", files)):
        with pytest.raises(UserError, match="accents stored in two ways"):
            open_people(data)


def legacy_zip(path, people, encoding, slash="/", extra=lambda name: b""):
    """With names in a code page, as Windows writes them."""
    stand_ins = {chr(65 + n) * len(name.encode(encoding)): name for n, name in enumerate(people)}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for stand_in, name in stand_ins.items():
            (member := zipfile.ZipInfo(f"{stand_in}/0.jpg")).extra = extra(f"{name}/0.jpg")
            archive.writestr(member, JPEG)
    content = file.getvalue()
    for stand_in, name in stand_ins.items():
        content = content.replace(f"{stand_in}/0".encode(), f"{name}{slash}0".encode(encoding))
    path.write_bytes(content)
    return path


def test_half_a_letter_is_no_backslash(tmp_path, caplog):
    def in_utf8(name):
        field = struct.pack("<BI", 1, zlib.crc32(name.encode("big5"))) + name.encode()
        return struct.pack("<2sH", b"up", len(field)) + field

    people = ["功甲", "功乙", "丙丁"]
    stated = legacy_zip(tmp_path / "stated.zip", people, "big5", extra=in_utf8)
    assert open_people(stated).names == sorted(people) and "code page" not in caplog.text
    assert len(open_people(legacy_zip(tmp_path / "a.zip", people, "big5")).names) == 3
    assert "a code page that it does not state" in caplog.text
    with pytest.raises(UserError, match="half of a letter"):
        open_people(legacy_zip(tmp_path / "b.zip", people, "big5", "\\"))
    western = legacy_zip(tmp_path / "c.zip", ["José", "Zoë"], "cp437", "\\")
    assert open_people(western).names == ["José", "Zoë"]


@pytest.mark.parametrize(("task", "key"), [("face", "people"), ("relabel", "classes")])
def test_a_resume_knows_its_classes_by_name(task, key, tmp_path):
    def train(data, steps):
        single = ["--targets", "single"] * (task == "relabel")
        train_demo(task, "--data", data, *single, out=tmp_path / "run", steps=steps)
        return "".join(checkpoint(tmp_path / "run")[key]).replace("\n", "")

    files = photos("alpha", DECOMPOSED, "zeta")
    assert train(write_files(tmp_path / "people", files), 1) == "alphazetaéta"
    assert train(write_archive(tmp_path / "other.zip", files), 2) == "alphazetaéta"
    (tmp_path / "people/alpha").rename(tmp_path / "people/zz")
    with pytest.raises(UserError, match="number 0 is alpha, and not zeta"):
        train(tmp_path / "people", 3)


@pytest.mark.guard
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(("task", "key"), [("face", "people"), ("relabel", "classes")])
def test_a_releases_run_keeps_its_order_of_such_classes(release, task, key, tmp_path):
    unpack(release, tmp_path, task, "common")
    data = write_files(tmp_path / "people", photos("alpha", DECOMPOSED, "zeta"))
    arguments = [f"{task}/train.py", "--data", data, "--batch-size", 6, "--out", tmp_path / "run"]
    arguments += ["--targets", "single"] * (task == "relabel")
    run(*arguments, "--max-steps", 1, cwd=tmp_path)
    before = checkpoint(tmp_path / "run")[key]
    run(*arguments, "--max-steps", 2)
    assert checkpoint(tmp_path / "run")[key] == before


def shards(folder, sample, label):
    for shard in range(2):
        keys = {f"{shard}{n}": b"%d" % (n % 3) for n in range(6)}
        files = {key + sample: JPEG for key in keys} | {k + label: v for k, v in keys.items()}
        write_archive(folder / f"shard-{shard:03d}.tar", files)
    return folder


def test_an_archive_with_labels_inside_is_no_class(tmp_path):
    people = open_people(shards(tmp_path / "a", ".input.jpg", ".output.cls"))
    assert (people.names, np.bincount(people.labels).tolist()) == (["0", "1", "2"], [4, 4, 4])
    for endings in [(".jpg", ".label"), (".input.jpg", ".json")]:
        with pytest.raises(UserError, match="has no subfolders"):
            open_people(shards(tmp_path / f"b{endings[1]}", *endings))
    for name in ("part1", "part2"):
        write_archive(tmp_path / f"c/{name}.tar", {f"{name}.jpg": JPEG, "labels.csv": b""})
    with pytest.raises(UserError, match=r"holds labels\.csv, so its name may be no class"):
        open_people(tmp_path / "c")


def test_what_is_only_partly_there_is_refused(tmp_path):
    def said(folder):
        try:
            assert list(walk_files(folder, IMAGE_SUFFIXES))
        except UserError as refusal:
            with going_on(True):
                assert list(walk_files(folder, IMAGE_SUFFIXES))
            return str(refusal)
        return ""

    whole = shards(tmp_path / "whole", ".jpg", ".cls")
    assert not said(whole)
    (whole / "shard-002.tar.part").write_bytes(b"")
    assert "shard-002.tar.part is an unfinished download" in said(whole)

    files = photos("a", "b", "c")
    for kind in (".tar", ".zip"):
        for count in (6, 3):
            folder = tmp_path / f"{kind[1:]}{count}"
            write_archive(folder / f"x{kind}", files)
            order = tarfile.open(fileobj=io.BytesIO(packed(files))).getnames()  # noqa: SIM115
            write_files(folder / "x", {name: files[name] for name in order[:count]})
            assert ("half unpacked" in said(folder)) == (count == 3)

    content = packed({f"{n}.jpg": bytes(range(256)) * 60 for n in range(4)})
    (tmp_path / "cut.tar").write_bytes(content[: 2 * (512 + 15_360)].ljust(len(content), b"\0"))
    assert "as an unfinished download does" in said(tmp_path / "cut.tar")


def test_real_labels_must_belong_to_the_images(tmp_path):
    def evaluate(lists):
        (tmp_path / "real.json").write_text(json.dumps(lists))
        given = ["--checkpoint", STORED / "relabel/last.pt", "--data", STORED / "relabel/data"]
        call(
            "relabel",
            "evaluate",
            *given,
            "--real",
            tmp_path / "real.json",
            "--json",
            tmp_path / "out.json",
        )
        return json.loads((tmp_path / "out.json").read_text())

    images = sorted((STORED / "relabel/data").glob("*/*.png"), key=lambda p: (p.name, p.parent))
    own = [int(image.parent.name == "disc") for image in images]
    assert (scores := evaluate([[label] for label in own]))["real"] == scores["top1"]
    with pytest.raises(UserError, match="numbers the classes otherwise"):
        evaluate([[label + 400] for label in own])


def open_fake_videos(folder):
    selection = FakeSelection()
    return selection.choose(selection.scan_videos(folder))


def videos(folder, *names):
    write_video(first := folder / ".first.mp4", np.zeros((2, 16, 16, 3), np.uint8))
    return write_files(folder, dict.fromkeys(names, first.read_bytes()))


@pytest.mark.parametrize(
    "lists", [["labels/train.json", "labels/test.json"], ["train_test_split.txt"], ["meta/val.csv"]]
)
def test_split_files_that_are_not_read_are_refused(lists, tmp_path):
    write_files(tmp_path / "images", photos("real", "fake") | dict.fromkeys(lists, b"[]"))
    write_files(
        videos(tmp_path / "videos", "real/1.mp4", "fake/2.mp4"), dict.fromkeys(lists, b"[]")
    )
    for read in (
        lambda: scan_class_folders(tmp_path / "images", IMAGE_SUFFIXES),
        lambda: find_images(tmp_path / "images"),
        lambda: Selection().open(tmp_path / "videos", None, TRAINING),
        lambda: open_fake_videos(tmp_path / "videos"),
    ):
        with pytest.raises(UserError, match=f"{lists[-1]}.* look like split files"):
            read()


def test_splits_inside_the_classes_are_named_and_a_transcript_is_no_split(tmp_path, caplog):
    find_images(write_files(tmp_path / "lines", {"test_1.jpg": JPEG, "test_1.txt": b"a"}))
    open_people(write_files(tmp_path / "val", photos("a", "b") | {"LOC_val_solution.csv": b""}))
    open_people(write_files(tmp_path / "things", photos("bullet_train", "test_tube")))
    assert "WARNING" not in caplog.text
    with pytest.raises(UserError, match=r"holds the splits train2017, val_set.*/train2017\.$"):
        open_people(write_files(tmp_path / "coco", photos("train2017", "val_set")))
    with pytest.raises(UserError, match=r"a/test, a/train, and all of it would be used together"):
        open_people(write_files(tmp_path / "people", photos("a/train", "a/test", "b/train")))


def test_a_default_split_has_labels(tmp_path):
    names = [f"{part}/{kind}/1.mp4" for part in ("train", "val") for kind in "ab"]
    found = Selection().open(videos(tmp_path, *names, "test/1.mp4"), None, TESTING)
    assert list(found.names) == names[2:]


@pytest.mark.parametrize("task", ["htr"])
def test_read_2016_is_found_and_its_splits_are_named(prepare, tmp_path, caplog):
    for seed, split in enumerate(("Training", "Validation")):
        put("htr", tmp_path, f"data/{split}/Images/0001", seed)
        (page := tmp_path / f"data/{split}/page/page").mkdir(parents=True)
        shutil.move(tmp_path / f"data/{split}/Images/0001.xml", page)
    assert len(list(prepare(tmp_path / "data/Training", tmp_path / "a").glob("*.png"))) == 3
    assert "splits" not in caplog.text
    with pytest.raises(UserError, match="Training, Validation, and all of it"):
        prepare(tmp_path / "data", tmp_path / "b")


def test_celeb_df_plus_plus_has_its_methods(tmp_path):
    names = ["Celeb-real/id0_0000", "Celeb-real/id1_0000", "YouTube-real/00001"]
    names += [
        f"Celeb-synthesis/{method}/id{a}_id{1 - a}_0000"
        for method in ("FaceSwap/Alpha", "FaceReenact/Beta")
        for a in (0, 1)
    ]
    listed = "".join(f"{int('real' in n)} {n}.mp4\n" for n in names if "/id1_" not in n)
    videos(tmp_path / "videos", *(f"{name}.mp4" for name in names))
    write_files(
        tmp_path / "crops", {"{}/frames/{}/0.jpg".format(*n.rsplit("/", 1)): JPEG for n in names}
    )
    for form in ("videos", "crops"):
        (tmp_path / form / "List_of_testing_videos.txt").write_text(listed)
    assert "(3 real, 2 Alpha, 2 Beta)" in open_fake_videos(tmp_path / "videos").describe()
    test = FakeSelection(usual_split="test").open_crops(tmp_path / "crops")
    assert "(2 real, 1 Alpha, 1 Beta)" in test.describe()


def test_videos_whose_class_is_not_understood_are_refused_and_the_advice_works(tmp_path):
    def methods(folder):
        return sorted(entry.method for entry in open_fake_videos(folder).entries)

    with pytest.raises(UserError, match="Call the folder of the real ones real"):
        methods(videos(tmp_path / "a", "videos_real/1.mp4", "videos_fake/1.mp4"))
    (tmp_path / "a/videos_real").rename(tmp_path / "a/real")
    assert methods(tmp_path / "a") == ["real", "videos_fake"]
    assert methods(videos(tmp_path / "b", "real/1.mp4", "demo.mp4")) == ["real"]
    with pytest.raises(UserError, match="camera, swapped would all be methods"):
        methods(videos(tmp_path / "d", "train/camera/1.mp4", "test/swapped/1.mp4"))
    deep = ["original_sequences/youtube/c23/videos/000.mp4", "manipulated_sequences/a/b/c23/0.mp4"]
    with pytest.raises(UserError, match="no video counts as fake"):
        methods(videos(tmp_path / "c", *deep))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("7,a/0.jpg,a\n8,b/0.jpg,b", "one more column before its paths, with `7`"),
        ("7,a/0.jpg,a/1.jpg,1\n8,a/0.jpg,b/0.jpg,0", "one more column before its paths, with `7`"),
        ("a/0.jpg,a/1.jpg,1,0.9\na/0.jpg,b/0.jpg,0,0.2", "one more column after the images"),
        ("a/0.jpg,a\n" + "x," * 6_000_000, "line 2 has 12,000,000 characters, and the limit is"),
        ("a/0.jpg,a\n" + "x," * 6_000, "line 2 has 12,000 characters, and the limit is 10,000"),
    ],
    ids=range(5),
)
def test_a_lists_refusal_names_its_cause(rows, message, tmp_path):
    write_files(tmp_path, photos("a", "b") | {"list.csv": rows.encode()})
    with pytest.raises(UserError, match=message):
        open_evaluation_sets([tmp_path / "list.csv"])
    if rows.count("jpg") < 3:
        with pytest.raises(UserError, match=message):
            read_labelled_list(tmp_path / "list.csv", IMAGE_SUFFIXES)


@pytest.mark.parametrize("part", ["", "Protocol", "Protocol/Split/FP/01/same.txt"])
def test_cfps_download_points_to_its_bin(part, tmp_path):
    lists = dict.fromkeys(["Protocol/Pair_list_F.txt", "Protocol/Split/FP/01/same.txt"], b"1,1")
    write_files(tmp_path, photos("Data/Images/001/frontal", "Data/Images/002/frontal") | lists)
    with pytest.raises(UserError, match=r"cfp_fp\.bin"):
        open_evaluation_sets([tmp_path / part])
