"""Tars and zips read as the folders that they were made from, or are refused with the reason."""

import gzip
import io
import json
import os
import resource
import shutil
import struct
import subprocess
import tarfile
import unicodedata
import zipfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.doubts import going_on
from common.errors import UnreadableSample, UserError
from common.formats import archive_index, archives
from common.formats.folders import (
    exists,
    find_entry,
    is_file,
    is_folder,
    open_file,
    read_bytes,
    require_folder,
    subfolders,
    top_files,
    walk_files,
)
from common.formats.images import IMAGE_SUFFIXES, read_image, read_square, write_image
from common.formats.lists import read_labelled_list, scan_class_folders
from common.formats.text import read_text
from common.formats.videos import Video, write_video
from common.workers import load_in_workers

from ..archives import packed, write_archive, write_files
from ..processes import run

PETS = {"cat/1.jpg": b"c1", "cat/2.jpg": b"c2", "dog/1.jpg": b"d1", "dog/sub/2.jpg": b"d2"}
CAT = {"1.jpg": b"c1", "2.jpg": b"c2"}
DOG = {"1.jpg": b"d1", "sub/2.jpg": b"d2"}
PETS_READ = [("cat", b"c1"), ("cat", b"c2"), ("dog", b"d1"), ("dog", b"d2")]
both_kinds = pytest.mark.parametrize("kind", [".tar", ".zip"])


def samples(path):
    files = scan_class_folders(path, IMAGE_SUFFIXES)
    return [(files.classes[n], read_bytes(files.path(i))) for i, n in enumerate(files.labels)]


def under(prefix, files):
    return {prefix + name: content for name, content in files.items()}


def as_a_new_process():
    archive_index._mounts.clear()
    archives._opener.cache_clear()


NAME = st.text("aB-_ .é0", min_size=1, max_size=3).filter(lambda name: name.strip("."))
FILE = st.tuples(st.lists(NAME, max_size=2), NAME, st.sampled_from([".jpg", ".PNG", ".md"]))
TREES = st.lists(FILE.map(lambda file: "/".join([*file[0], file[1] + file[2]])), max_size=12)


@given(TREES, st.sampled_from([".tar", ".zip"]), st.sampled_from(["", "./", "data/", "a/b/"]))
def test_an_archive_is_its_folder(tmp_path_factory, names, kind, wrapper):
    files = {name: name.encode() for name in [*names, "top.jpg"]}
    scratch = tmp_path_factory.mktemp("tree")
    folder = write_files(scratch / "data", files)
    archive = write_archive(scratch / f"data{kind}", under(wrapper, files))
    for inner in ["", *subfolders(folder)]:
        if inner and not any(walk_files(folder / inner, ("",))):
            continue
        real, ours = folder / inner, archive / inner
        assert list(walk_files(ours, IMAGE_SUFFIXES)) == list(walk_files(real, IMAGE_SUFFIXES))
        assert top_files(ours, (".md",)) == top_files(real, (".md",))
        assert subfolders(ours) == [s for s in subfolders(real) if any(walk_files(real / s, ("",)))]
        assert is_folder(ours) and exists(ours) and not is_file(ours)
    for name in walk_files(folder, ("",)):
        assert read_bytes(archive / name) == read_bytes(archive / wrapper / name) == files[name]
        assert is_file(archive / name) and not is_folder(archive / name)
    assert find_entry(archive, "TOP.jpg") == archive / "top.jpg"
    assert not exists(archive / "missing") and not exists(archive / "top.jpg/x")


CLASSES = {"cat.tar": packed(CAT), "dog.zip": packed(DOG, ".zip")}
SHARDS = {
    "a.tar": packed({"cat/1.jpg": b"c1"}),
    "b.tar": packed({name: PETS[name] for name in list(PETS)[1:]}),
}
LAYOUTS = {
    "classes": CLASSES,
    "classes with notes": CLASSES | {"README": b"", "docs/licence.txt": b"", "x.pth.tar": b""},
    "classes in their own folders": {
        "cat.zip": packed(under("cat/", CAT), ".zip"),
        "dog.zip": packed(under("dog/", DOG), ".zip"),
    },
    "classes with their whole paths": {
        "cat.tar": packed(under("data/train/cat/", CAT)),
        "dog.tar": packed(under("data/train/dog/", DOG)),
    },
    "shards": SHARDS,
    "one class as tar and zip": CLASSES | {"cat.zip": packed(CAT, ".zip")},
    "one class unpacked": CLASSES | under("cat/", CAT),
    "an unpacked class that was edited": CLASSES | {"cat.tar": packed(DOG)} | under("cat/", CAT),
    "a class downloaded twice": CLASSES | {"cat (1).tar": packed(CAT), "cat copy.tar": packed(CAT)},
    "a backup among the classes": PETS | {"backup/2023/all.zip": packed(PETS, ".zip")},
    "a backup in a class": PETS | {"cat/old/all.tar": packed(CAT)},
    "each class in shards": {"cat/0.tar": packed(CAT), "dog/0.tar": packed(DOG)},
    "a wrapper with notes": {"a.tar": packed(under("data/", PETS | {"README": b""}))},
    "all classes unpacked": CLASSES | PETS,
    "one shard unpacked": SHARDS | {"a/cat/1.jpg": b"c1"},
    "shards unpacked in place": SHARDS | PETS,
    "a zip unpacked in place": {"pets.zip": packed(PETS, ".zip")} | PETS,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_or_tar_of_archives_is_one_data_set_and_nothing_counts_twice(layout, tmp_path):
    assert samples(write_files(tmp_path / "folder", LAYOUTS[layout])) == PETS_READ
    assert samples(write_archive(tmp_path / "all.tar", LAYOUTS[layout])) == PETS_READ
    assert samples(write_archive(tmp_path / "in.tar", under("in/", LAYOUTS[layout]))) == PETS_READ


def test_an_empty_folder_does_not_hide_its_archive(tmp_path):
    (write_files(tmp_path, CLASSES) / "cat").mkdir()
    assert samples(tmp_path) == PETS_READ


@pytest.mark.parametrize("write", [write_files, write_archive])
def test_a_class_that_is_still_packed_among_unpacked_ones_is_refused(write, tmp_path):
    data = write(
        tmp_path / ("pets" if write is write_files else "pets.tar"),
        PETS | {"bird.tar": packed({"wren.jpg": b"w"})},
    )
    with pytest.raises(UserError, match=r"bird\.tar in .* is not read.* --anyway"):
        samples(data)
    with going_on(True):
        assert samples(data) == PETS_READ


@pytest.mark.parametrize(
    "names",
    [("train.zip", "val.zip"), ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar")],
)
def test_archives_of_two_splits_are_never_joined(names, tmp_path):
    write_archive(tmp_path / names[0], PETS)
    write_archive(tmp_path / names[1], {"cat/9.jpg": b"c9", "dog/9.jpg": b"d9"})
    with pytest.raises(UserError, match="holds the splits train, val"):
        samples(tmp_path)
    assert samples(tmp_path / "train") == PETS_READ
    assert samples(tmp_path / "val") == [("cat", b"c9"), ("dog", b"d9")]
    write_archive(tmp_path / "more.tar", {"cat/8.jpg": b"c8"})
    with pytest.raises(UserError, match="archives of several splits"):
        samples(tmp_path)


@pytest.mark.parametrize(
    "names", ["train-0 eval-0", "train dev", "trainset testset", "data-0 val-0", "train test extra"]
)
@pytest.mark.parametrize("wrapper", ["", "images/"])
def test_shards_that_may_be_of_two_splits_are_refused(names, wrapper, tmp_path):
    for name in names.split():
        files = {f"{wrapper}{pet}/{len(name)}{name[1]}.jpg": b"" for pet in ("cat", "dog")}
        write_archive(tmp_path / f"{name}.tar", files)
    with pytest.raises(UserError, match="splits"):
        samples(tmp_path)


def test_a_split_loses_its_wrapper_and_may_lie_beside_notes_or_an_unpacked_one(tmp_path):
    for name in ("train", "val"):
        write_archive(tmp_path / f"a/{name}.zip", under("images/", PETS))
    write_archive(tmp_path / "a/devkit.zip", {"classes.txt": b""})
    assert samples(tmp_path / "a/train") == PETS_READ
    write_files(tmp_path / "b", under("train/", CLASSES) | under("val/", PETS))
    assert len(list(walk_files(tmp_path / "b", IMAGE_SUFFIXES))) == 8


def test_a_linked_archive_is_found_by_a_path_that_goes_up(tmp_path):
    write_files(tmp_path, {"blobs/1f3a": packed(PETS)})
    (tmp_path / "pets.tar").symlink_to("blobs/1f3a")
    assert samples(tmp_path / "blobs/../pets.tar") == PETS_READ


def test_classes_may_be_named_like_splits(tmp_path):
    names = ["bullet_train", "cat", "test_tube"]
    write_files(tmp_path, {f"{name}.tar": packed(CAT) for name in names})
    assert subfolders(tmp_path) == names


def test_a_sample_in_two_shards_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"cat/1\.jpg is in c\.tar and in another"):
        samples(write_files(tmp_path, SHARDS | {"c.tar": SHARDS["a.tar"]}))


@both_kinds
def test_lists_images_and_videos_are_read_in_place(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_READ_WHOLE", 100)
    pixels = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
    names = ["a.png", "a.jpg", "a.mp4", "a.avi", "a.mkv"]
    for name in names:
        (write_image if name in names[:2] else write_video)(
            tmp_path / name, pixels[0] if name in names[:2] else pixels
        )
    files = {name: (tmp_path / name).read_bytes() for name in names}
    files["list.csv"] = b"\xef\xbb\xbfpath,label\r\na.png,x\r\n"
    inside = write_archive(tmp_path / f"data{kind}", under("train/", files) | {"b": b""}) / "train"
    for name in names[:2]:
        for read in (read_image, lambda path: read_square(path, 32)):
            as_a_new_process()
            assert (read(inside / name) == read(tmp_path / name)).all()
    for name in names[2:]:
        as_a_new_process()
        assert (Video(inside / name).read([17, 2]) == Video(tmp_path / name).read([17, 2])).all()
    assert read_labelled_list(inside / "list.csv", IMAGE_SUFFIXES).path(0) == inside / "a.png"
    with pytest.raises(UnreadableSample, match=r"train/b\.png does not exist"):
        read_image(inside / "b.png")
    with pytest.raises(UserError, match="is a folder or an archive"):
        read_text(inside.parent)


# WebDataset


def shards(folder, ending, write, keys=("1", "0", "3", "2")):
    pets = [("dog", b"d1"), ("cat", b"c1"), ("dog", b"d2"), ("cat", b"c2")]
    rows = [
        {f"{key}.jpg": content, key + ending: write(label).encode()}
        for key, (label, content) in zip(keys, pets, strict=True)
    ]
    write_archive(folder / "shard-0.tar", rows[0] | rows[1])
    return write_archive(folder / "shard-1.tar", rows[2] | rows[3]).parent


@pytest.mark.parametrize(
    ("ending", "write"),
    [
        (".cls", str),
        (".txt", "\ufeff{}\r\n".format),
        (".json", lambda label: json.dumps({"width": 3, "Label": label})),
    ],
)
@pytest.mark.parametrize("keys", [("1", "0", "3", "2"), ("0", "1", "0", "1")])
def test_webdataset_shards_give_what_class_folders_would(ending, write, keys, tmp_path):
    assert samples(shards(tmp_path, ending, write, keys)) == PETS_READ
    as_a_new_process()
    with mock.patch("common.formats.sidecars._label", side_effect=AssertionError):
        assert samples(tmp_path) == PETS_READ  # the labels are cached too
    assert len(samples(tmp_path / "shard-1.tar")) == 2


def test_a_shard_counts_once_and_its_wrapper_is_no_class(tmp_path, caplog):
    shutil.copy(shards(tmp_path / "a", ".cls", str) / "shard-0.tar", tmp_path / "a/shard-0 (1).tar")
    assert samples(tmp_path / "a") == PETS_READ and "is a copy of shard-0.tar" in caplog.text
    assert samples(shards(tmp_path / "b", ".txt", str, ["x/1", "x/0", "x/3", "x/2"])) == PETS_READ


def test_webdataset_numbers_sort_as_numbers_and_outrank_folders_that_disagree(tmp_path):
    shards(tmp_path, ".cls", {"cat": "9", "dog": "10"}.get, ["x/1", "x/0", "y/3", "y/2"])
    assert samples(tmp_path) == [("9", b"c1"), ("9", b"c2"), ("10", b"d1"), ("10", b"d2")]


def test_notes_beside_images_do_not_replace_class_folders(tmp_path):
    notes = {"a.jpg": b"", "a.txt": b"cover", "cat/1.txt": b"a cat on a mat"}
    assert samples(write_files(tmp_path, PETS | notes)) == PETS_READ


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1.cls": b"0", "2.cls": b"1"}, r"3\.jpg has no label"),
        ({"1.cls": b"0", "2.cls": b"1", "3.cls": b"-1"}, "-1 stands for a missing"),
        ({"1.cls": b"0", "2.cls": b"1", "3.cls": b""}, "the label is missing"),
        ({"1.txt": b"a cat", "2.txt": b"a dog", "3.txt": b"two cats"}, "look like captions"),
    ],
)
def test_webdataset_labels_that_are_none_are_refused(files, message, tmp_path):
    with pytest.raises(UserError, match=message):
        samples(write_archive(tmp_path / "a.tar", files | {f"{n}.jpg": b"" for n in "123"}))


# Other systems' zips


def zip_with_raw_names(path, files, encoding):
    """Without the flag that says UTF-8."""
    with mock.patch.object(
        zipfile.ZipInfo, "_encodeFilenameFlags", lambda info: (info.filename.encode(encoding), 0)
    ):
        return write_archive(path, files)


def test_zips_from_macos_and_windows_read_like_the_folder(tmp_path):
    files = {"Zoë/été 1.jpg": b"1", "Zofia/2.JPG": b"2", "list.txt": "Zoë/été 1.jpg 0".encode()}
    expected = samples(write_files(tmp_path / "people", files))
    apart = {unicodedata.normalize("NFD", f"people/{n}"): c for n, c in files.items()}
    litter = {"__MACOSX/people/Zofia/._2.JPG": b"x", "people/.DS_Store": b"x", "people/": b""}
    windows = {name.replace("/", "\\"): c for name, c in files.items()} | {"Zofia\\Thumbs.db": b""}
    for archive in (
        zip_with_raw_names(tmp_path / "mac.zip", apart | litter, "utf-8"),
        zip_with_raw_names(tmp_path / "WINDOWS.ZIP", windows, "cp850"),
        write_archive(tmp_path / "new.zip", files),
    ):
        assert samples(archive) == expected
        assert read_bytes(read_labelled_list(archive / "list.txt", (".jpg",)).path(0)) == b"1"
    assert read_bytes(write_archive(tmp_path / "mac.tar", apart) / "Zoë/été 1.jpg") == b"1"


# Bad archives


def tar_with(kind, name="dog/3.jpg"):
    content = io.BytesIO(packed(PETS))
    with tarfile.open(fileobj=content, mode="a") as archive:
        member = tarfile.TarInfo(name)
        member.type, member.linkname = kind, "cat/1.jpg"
        archive.addfile(member)
    return content.getvalue()


def zip_with(offset, layout, value, files=PETS):
    """With a field of its last member changed, in the central directory."""
    content = bytearray(packed(files, ".zip"))
    struct.pack_into(layout, content, content.rindex(b"PK\1\2") + offset, value)
    return bytes(content)


BAD = {
    "cut in a file.tar": (packed(PETS)[:513], "truncated"),
    "cut between files.tar": (packed(PETS)[:2048], "truncated"),
    "cut in a header.tar": (packed(PETS)[:2100], "truncated"),
    "damaged header.tar": (packed(PETS)[:1024] + b"x" + packed(PETS)[1025:], "damaged"),
    "empty.tar": (b"", "is empty"),
    "joined.tar": (packed(PETS) * 2, "goes on after its end mark"),
    "half downloaded.tar": (packed(PETS)[:2048] + bytes(5 << 20), "goes on after its end mark"),
    "cut.zip": (packed(PETS, ".zip")[:-30], "truncated"),
    "cut inner.tar": (packed({"cat.tar": packed(CAT)[:1024]}), r"cat\.tar is truncated"),
    "encrypted.zip": (zip_with(8, "<H", 1), "is encrypted"),
    "symlink.zip": (zip_with(38, "<I", 0o120777 << 16), "is a link"),
    "symlink.tar": (tar_with(tarfile.SYMTYPE), r"dog/3\.jpg is a link"),
    "hard link.tar": (tar_with(tarfile.LNKTYPE), r"dog/3\.jpg is a link"),
    "pipe.tar": (tar_with(tarfile.FIFOTYPE), "special file"),
    "up.tar": (packed(PETS | {"cat/../../x.jpg": b""}), "leads out of it"),
    "up.zip": (packed(PETS | {"..\\x.jpg": b""}, ".zip"), "leads out of it"),
    "absolute.tar": (packed(PETS | {"/x.jpg": b""}), "leads out of it"),
    "bomb.zip": (zip_with(24, "<I", 2**31), "past the limit of 256,000,000"),
    "lying.zip": (zip_with(24, "<I", 1), "inflates past the 1 bytes"),
    "flipped.zip": (zip_with(16, "<I", 0), "is damaged"),
    "bzip2.zip": (packed(PETS, ".zip", zipfile.ZIP_BZIP2), "unusual method"),
    "tars in.zip": (packed(CLASSES, ".zip"), "compressed inside a zip"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_archive_is_named_and_nothing_is_unpacked(name, tmp_path):
    write_files(tmp_path / "here", {name: BAD[name][0]})
    with pytest.raises(UserError, match=BAD[name][1]) as error:
        samples(tmp_path / "here" / name)
    assert name in str(error.value)
    assert {path.name for path in tmp_path.rglob("*")} <= {"here", name, f".{name}.index"}


@both_kinds
def test_no_damage_to_an_archive_gives_a_traceback_or_fewer_files(kind, tmp_path):
    whole, rng = packed(PETS, kind), np.random.default_rng(0)
    for number in range(150):
        damaged = bytearray(whole)
        damaged[rng.integers(min(len(whole), 4096))] = rng.integers(256)
        try:
            archive = write_files(tmp_path, {f"{number}{kind}": damaged}) / f"{number}{kind}"
            assert len([read_bytes(archive / name) for name in walk_files(archive, ("",))]) == 4
        except UserError:
            continue


@pytest.mark.parametrize("given_as", ["my data.tar.gz", "my data.tgz/train", "my data.tar", ""])
def test_a_compressed_tar_gets_a_command_that_converts_it(given_as, tmp_path):
    name = given_as.partition("/")[0] or "my data.tar.gz"
    write_files(tmp_path, {name: gzip.compress(packed(PETS))})
    with pytest.raises(UserError, match="cannot be read at random") as error:
        samples(tmp_path / given_as)
    subprocess.run(str(error.value).partition("Convert it: ")[2], shell=True, check=True)
    assert samples(next(p for p in tmp_path.glob("my*") if p.name != name)) == PETS_READ


# The index


@pytest.fixture
def builds(monkeypatch):
    monkeypatch.setattr(
        archive_index, "_as_arrays", watched := mock.Mock(wraps=archive_index._as_arrays)
    )
    return watched


def test_the_index_is_cached_until_the_archive_changes(tmp_path, builds):
    archive = write_archive(tmp_path / "pets.tar", PETS)
    assert samples(archive) == PETS_READ
    as_a_new_process()
    assert (samples(archive), builds.call_count) == (PETS_READ, 1)
    before = archive.stat()
    write_archive(archive, {name.replace("cat", "ant"): PETS[name] for name in PETS})
    os.utime(archive, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert archive.stat().st_size == before.st_size
    assert subfolders(archive) == ["ant", "dog"]


def test_a_folders_index_notices_a_changed_or_new_archive(tmp_path):
    assert samples(write_files(tmp_path, CLASSES)) == PETS_READ
    write_archive(tmp_path / "cat.tar", {"1.jpg": b"new"})
    assert samples(tmp_path)[:2] == [("cat", b"new"), ("dog", b"d1")]
    write_archive(tmp_path / "eel.tar", CAT)
    assert samples(tmp_path)[-1] == ("eel", b"c2")


@pytest.mark.parametrize("fault", ["cut", "empty", "flipped", "newer"])
def test_a_damaged_or_newer_index_is_built_again(fault, tmp_path, builds, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive_index, "FORMAT_VERSION", 2 if fault == "newer" else 1)
        samples(archive := write_archive(tmp_path / "pets.tar", PETS))
    stored = (path := tmp_path / ".pets.tar.index").read_bytes()
    faulty = {"cut": stored[:-40], "empty": b"", "flipped": stored.replace(b"cat/1", b"cat/3")}
    path.write_bytes(faulty.get(fault, stored))
    as_a_new_process()
    assert (samples(archive), builds.call_count) == (PETS_READ, 2)


def test_beside_a_read_only_archive_the_index_goes_into_the_cache(tmp_path, builds, monkeypatch):
    archive, path_open = write_archive(tmp_path / "shared/pets.tar", PETS), Path.open

    def read_only(path, mode="r", *more):  # permissions do not bind root
        if path.parent == archive.parent and mode[0] != "r":
            raise PermissionError
        return path_open(path, mode, *more)

    monkeypatch.setattr(Path, "open", read_only)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    samples(archive)
    as_a_new_process()
    assert (samples(archive), builds.call_count) == (PETS_READ, 1)
    assert list(archive.parent.iterdir()) == [archive]
    assert len(list(tmp_path.glob("cache/vision-recipes/indexes/*"))) == 1


def test_of_several_ranks_one_builds_the_index(tmp_path):
    archive = write_archive(tmp_path / "pets.tar", PETS)
    (script := tmp_path / "open.py").write_text(f"""
import sys, time, pathlib
sys.path.append({str(Path(__file__).parents[2])!r})
from common.formats import folders
from common.formats import archive_index
build = archive_index._as_arrays
archive_index._as_arrays = lambda *given: (print("builds"), time.sleep(0.5), build(*given))[-1]
print(folders.subfolders(pathlib.Path({str(archive)!r})))
""")
    output = run(script, ranks=3)
    assert (output.count("builds"), output.count("['cat', 'dog']")) == (1, 3)


def test_an_archive_that_changes_during_a_run_stops_it(tmp_path):
    require_folder(archive := write_archive(tmp_path / "pets.tar", PETS))
    os.truncate(archive, 1024)
    with pytest.raises(UserError, match=r"pets\.tar has become shorter") as error:
        read_image(archive / "cat/1.jpg")
    assert not isinstance(error.value, UnreadableSample)  # which would only be replaced


def many_classes(folder, count):
    files = {
        f"{n:03d}.tar": packed({f"{i}.jpg": b"%d" % n for i in range(4)}) for n in range(count)
    }
    return scan_class_folders(write_files(folder, files), IMAGE_SUFFIXES)


def test_an_epoch_opens_each_archive_once_in_each_worker(tmp_path, monkeypatch):
    files, opened = many_classes(tmp_path, 20), Counter()
    archives._opener.cache_clear()
    os_open, builtin_open = os.open, open
    monkeypatch.setattr(os, "open", lambda p, *a, **k: opened.update([p]) or os_open(p, *a, **k))
    monkeypatch.setattr(
        "builtins.open", lambda p, *a, **k: opened.update([p]) or builtin_open(p, *a, **k)
    )

    def load(sample):
        with open_file(files.path(sample)) as file:
            assert int(file.read()) == files.labels[sample]
        return os.getpid(), {str(p): n for p, n in opened.items() if str(tmp_path) in str(p)}

    order = np.random.default_rng(0).permutation(len(files)).tolist()
    last = dict(load_in_workers(load, iter(order), torch.device("cpu"), 2))
    assert len(last) == 2 and os.getpid() not in last
    for counts in last.values():
        assert set(counts.values()) == {1} and all(name.endswith(".tar") for name in counts)


def test_the_open_files_are_bounded(tmp_path, monkeypatch):
    as_a_new_process()
    monkeypatch.setattr(resource, "getrlimit", lambda _: (16, 16))
    before = len(list(Path("/dev/fd").iterdir()))
    files = many_classes(tmp_path, 40)
    assert [int(read_bytes(files.path(i))) for i in range(160)] == files.labels.tolist()
    assert len(list(Path("/dev/fd").iterdir())) <= before + 8
    as_a_new_process()


@pytest.mark.parametrize(
    "command", ["tar -cf x.tar pets", "zip -qr x.zip pets", "zip -0qr x.zip ."]
)
def test_the_real_programs_archives_are_read(command, tmp_path):
    if not shutil.which(command[:3]):
        pytest.skip(f"needs {command[:3]}")
    long = {f"dog/{'é' * 100}.jpg": b"d3"}
    write_files(tmp_path / "pets", PETS | long)
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    assert samples(tmp_path / command.split()[2]) == [*PETS_READ, ("dog", b"d3")]
