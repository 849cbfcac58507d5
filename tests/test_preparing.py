"""Whatever has happened to its sources, prepare.py leaves what a fresh run would. All tasks."""

import contextlib
import fcntl
import importlib
import inspect
import itertools
import json
import os
import shutil
import signal
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from common.config import parse_flags
from common.errors import Interrupted, UserError
from common.formats.images import read_image, write_image
from common.formats.splits import refuse_unfinished
from common.formats.videos import write_video
from common.scripts.preparing.records import SourceRecords

from .deepfake.conftest import find_squares, write_squares
from .htr.layouts import SIZE, page_file
from .processes import ROOT, TASKS, run, run_command, started, wait_until
from .test_releases import RELEASES, unpack

every_task = pytest.mark.parametrize("task", TASKS)
BOXES = [(20, 10 + 60 * line, 200, 40) for line in range(3)]


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def put(task, data, name, seed):
    """Write the source `GROUP/NAME`. A seed of None damages it."""
    path = data / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if task == "htr":
        write_image(path.with_suffix(".png"), noise(seed or 0, *SIZE))
        content = page_file(BOXES, [f"line {n} of {seed}" for n in range(3)])
        path = path.with_suffix(".xml")
        path.write_text(content.replace("scan 1.png", f"{path.stem}.png"))
    elif task == "deepfake":
        write_squares(path := path.with_suffix(".mp4"), (10 + (seed or 0), 24, (220, 30, 30)))
    elif task == "video_ssl":
        write_video(path := path.with_suffix(".mp4"), noise(seed or 0, 3, 32, 32, 3))
    else:  # all of one size, as raw images are
        write_image(path := path.with_suffix(".bmp"), noise(seed or 0, 16, 16, 3))
    if seed is None:
        path.write_bytes(b"damaged")


def files_of(data, name):
    return sorted(data.glob(f"{name}.*"))


def move(data, name, target):
    for file in files_of(data, target):
        file.unlink()
    (data / target).parent.mkdir(exist_ok=True)
    for file in files_of(data, name):
        moved = file.rename((data / target).with_suffix(file.suffix))
        if moved.suffix == ".xml":
            moved.write_text(moved.read_text().replace(f"{file.stem}.png", f"{moved.stem}.png"))


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    from relabel.weights import build_network

    folder = tmp_path_factory.mktemp("teacher")
    torch.save(build_network("tiny", 2, 224).state_dict(), folder / "teacher.pth")
    (folder / "cfg.py").write_text("model, image_size = 'tiny', 16")
    teacher = ["--teacher", folder / "teacher.pth", "--cfg", folder / "cfg.py", "--device", "cpu"]
    return {
        "face": ["--align", "never", "--pack"],
        "relabel": [*teacher, "--batch-size", 1, "--workers", 0, "--skip-unreadable"],
        "htr": ["--skip-unreadable"],
        "deepfake": ["--size", 32],
        "video_ssl": ["--short-side", 32],
    }


@pytest.fixture
def prepare(task, flags, monkeypatch):
    monkeypatch.setattr("deepfake.inference.tracking.face_finder", lambda *_: find_squares)
    script = importlib.import_module(f"{task}.prepare")

    def call(data, out, *more):
        arguments = ["--data", data, "--out", out, *flags[task], *more]
        script.prepare(parse_flags(script.Options, list(map(str, arguments))))
        return out

    return call


def write_sources(task, data, names=("real/a", "real/b", "fake/c", "fake/d"), first_seed=1):
    for seed, name in enumerate(names, first_seed):
        put(task, data, name, seed)
    return data


@pytest.fixture
def data(task, tmp_path):
    return write_sources(task, tmp_path / "data")


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def decoded(folder):
    """Releases compress a PNG file differently, and the records of pages hold its checksum.

    Maps are compared apart.
    """
    return {
        name: read_image(folder / name).tolist() if name.endswith(".png") else value
        for name, value in contents(folder).items()
        if name not in (".sources-page.jsonl", "maps.npy")
    }


def visible(folder):
    return {name: value for name, value in contents(folder).items() if not name.startswith(".")}


def samples(folder):
    """Each sample's file, with what shows whether it was written again."""
    found = [p for p in folder.rglob("*") if p.suffix in (".jpg", ".png", ".mp4", ".npy", ".rec")]
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in found
        if path.name != "suspects.png"
    }


class Killed(BaseException):
    pass


@contextlib.contextmanager
def disturbed(how, when):
    """At the `when`th change of a file's name, the process is signalled or seems to be killed."""
    calls = itertools.count()

    def watching(change):
        def watched(*arguments, **options):
            if next(calls) == when:
                if how == "kill":
                    raise Killed
                if signal.getsignal(signal.SIGUSR1) != signal.SIG_DFL:
                    signal.raise_signal(signal.SIGUSR1)
            return change(*arguments, **options)

        return watched

    changes = {name: watching(getattr(os, name)) for name in ("rename", "replace", "unlink")}
    with mock.patch.multiple(os, **changes), contextlib.suppress(Killed, Interrupted):
        yield


NAMES = st.sampled_from([f"{group}/{name}" for group in ("real", "fake") for name in "abc"])
CHANGES = st.one_of(
    st.tuples(st.just("write"), NAMES, st.integers(1, 9)),
    st.tuples(st.just("write"), NAMES, st.none()),
    st.tuples(st.just("remove"), NAMES, st.none()),
    st.tuples(st.just("move"), NAMES, NAMES),
    st.tuples(st.sampled_from(["kill", "signal"]), st.none(), st.integers(0, 25)),
)


def confirming(prepare):
    """As a user who has removed those sources on purpose."""

    def call(*arguments):
        try:
            return prepare(*arguments)
        except UserError as error:
            assert "Nothing was removed" in str(error)
            return prepare(*arguments, "--remove-missing")

    return call


def apply_change(task, data, change, name, value, prepare):
    if change == "write":
        put(task, data, name, value)
    elif change == "remove":
        for file in files_of(data, name):
            file.unlink()
    elif change == "move" and name != value:
        move(data, name, value)
    elif change != "move":
        with disturbed(change, value):
            prepare()


@every_task
@pytest.mark.parametrize("examples", [4, pytest.param(80, marks=pytest.mark.slow)])
def test_after_any_changes_and_interruptions_the_folder_equals_a_fresh_one(
    task, examples, prepare, tmp_path_factory
):
    prepare = confirming(prepare)

    @settings(max_examples=examples)
    @given(st.lists(st.lists(CHANGES, min_size=2, max_size=5), min_size=2, max_size=3))
    def check(rounds):
        folder = tmp_path_factory.mktemp("round")
        data = write_sources(task, folder / "data", ("real/a", "real/x", "fake/b", "fake/y"))
        out = folder / "out"
        for number, changes in enumerate(rounds):
            for change in changes:
                apply_change(task, data, *change, lambda: prepare(data, out))
            assert contents(prepare(data, out)) == contents(prepare(data, folder / f"{number}"))

    check()


@pytest.mark.parametrize("task", ["htr"])
def test_a_kill_while_changed_sources_are_tried_leaves_nothing(task, prepare, data, tmp_path):
    out = prepare(data, tmp_path / "out")
    for number, name in enumerate(("real/a", "real/b", "fake/c")):
        put(task, data, name, 20 + number)
    with disturbed("kill", 6):  # a page gives six files, so this falls into their removal
        prepare(data, out)
    assert (out / ".trial").exists()
    assert contents(prepare(data, out)) == contents(prepare(data, tmp_path / "fresh"))


@every_task
def test_a_source_that_moves_to_the_other_class_is_there_alone(task, prepare, data, tmp_path):
    out = prepare(data, tmp_path / "out")
    before = samples(out)
    assert samples(prepare(data, out)) == before
    move(data, "real/b", "fake/b")
    assert contents(prepare(data, out)) == contents(prepare(data, tmp_path / "fresh"))
    untouched = {path for path, version in samples(out).items() if before.get(path) == version}
    assert len(untouched) == {"face": 3, "htr": 9, "deepfake": 12, "video_ssl": 6}.get(task, 0)


@every_task
def test_it_says_what_it_does_and_what_it_still_needs(task, prepare, data, tmp_path, caplog):
    write_sources(task, data, [f"real/{number}" for number in range(6)], 20)
    out = prepare(data, tmp_path / "out")
    assert "The rest needs about 00:0" in caplog.text
    put(task, data, "real/a", 9)
    put(task, data, "fake/new", 8)
    for file in files_of(data, "fake/c"):
        file.unlink()
    prepare(data, out)
    said = {"relabel": "2 new or changed, 8 unchanged; 2 earlier maps are removed"}
    assert said.get(task, "1 new, 1 changed, 1 removed, 8 unchanged") in caplog.text


@every_task
def test_sources_swapped_with_the_same_size_and_time_are_noticed(task, prepare, data, tmp_path):
    for file in data.rglob("*.*"):
        os.utime(file, (0, 0))
    out = prepare(data, tmp_path / "out")
    for source, target in (("real/a", "real/t"), ("real/b", "real/a"), ("real/t", "real/b")):
        move(data, source, target)
    assert contents(prepare(data, out)) == contents(prepare(data, tmp_path / "fresh"))


@every_task
def test_other_data_of_the_same_names_is_refused_but_a_moved_folder_is_known(
    task, prepare, data, tmp_path
):
    out = prepare(data, tmp_path / "out")
    before = samples(out)
    with pytest.raises(UserError, match="Choose another --out"):
        prepare(write_sources(task, tmp_path / "other", first_seed=11), out)
    assert samples(out) == before
    if task != "htr":  # its settings hold the path
        moved = shutil.copytree(data, tmp_path / "moved")
        shutil.rmtree(data)
        assert samples(prepare(moved, out)) == before


@pytest.mark.parametrize("task", ["face", "deepfake", "video_ssl"])
def test_a_second_data_set_joins_the_first(task, prepare, data, tmp_path):
    more = write_sources(task, tmp_path / "more", ("real/e", "fake/f"), 11)
    out = prepare(data, tmp_path / "out")
    first = set(samples(out))
    both = set(samples(prepare(more, out)))
    assert first < both == set(samples(prepare(data, out)))


@pytest.mark.parametrize("task", ["face", "htr", "deepfake", "video_ssl"])
def test_a_file_that_it_did_not_write_stays_and_is_named(task, prepare, data, tmp_path):
    out = prepare(data, tmp_path / "out")
    edited = next(path for path in sorted(samples(out)) if "c" in path.stem or "c" in path.parts)
    edited.write_bytes(edited.read_bytes() + b"retouched")
    (notes := edited.with_name("notes.md")).write_text("mine")
    for file in files_of(data, "fake/c"):
        file.unlink()
    with pytest.raises(UserError, match=f"has changed: {edited.relative_to(out)}"):
        prepare(data, out)
    with pytest.raises(UserError, match="has not finished"):
        refuse_unfinished(out)
    prepare(data, out, "--anyway")
    assert edited.read_bytes().endswith(b"retouched") and notes.exists()
    assert not (out / ".preparing").exists()


def assert_an_older_folder_continues(task, prepare, data, out, caplog):
    before = samples(out)
    assert samples(prepare(data, out)) == before
    assert "stale" not in caplog.text
    put(task, data, "real/a", 1 if task == "relabel" else 9)  # maps refuse another picture
    if task != "relabel":
        move(data, "real/b", "fake/e")
    with pytest.raises(UserError, match="look stale"):
        prepare(data, out)
    after = samples(prepare(data, out, "--anyway"))
    assert all(after[path] == before[path] for path in before if path.suffix != ".rec")
    stale = next(line for line in caplog.text.splitlines() if "look stale" in line)
    names = ["a-00.png", "b-00.png"] if task == "htr" else ["real/a", "real/b"]
    assert all(name in stale for name in names[: 1 if task == "relabel" else 2])
    assert task == "relabel" or len(after) > len(before)


@every_task
def test_a_folder_without_records_continues_and_loses_nothing(
    task, prepare, data, tmp_path, caplog
):
    out = prepare(data, tmp_path / "out")
    for hidden in out.glob(".*"):
        hidden.unlink()
    assert_an_older_folder_continues(task, prepare, data, out, caplog)


@pytest.mark.guard
@pytest.mark.parametrize("release", RELEASES)
@every_task
def test_a_folder_that_a_release_prepared_does_too(
    release, task, prepare, flags, data, tmp_path, caplog
):
    unpack(release, tmp_path, task, "common")
    arguments = ["--data", data, "--out", tmp_path / "out", *flags[task]]
    if task == "deepfake":
        with (tmp_path / "deepfake/tracking.py").open("a") as file:
            file.write(f"import cv2\n{inspect.getsource(find_squares)}")
            file.write("face_finder = lambda *_: find_squares\n")
    run(f"{task}/prepare.py", *arguments, cwd=tmp_path)
    if release == "4a3c4e6":  # it kept no records
        assert_an_older_folder_continues(task, prepare, data, tmp_path / "out", caplog)
        return
    before = contents(out := tmp_path / "out"), samples(out)
    after = contents(prepare(data, out))
    after.pop(".written.jsonl", None)  # the record of its reports is new
    is_older = release == "8bd8770"
    if task == "htr" and is_older:
        del after["origins.json"]  # the one file that it gains
    if task == "relabel" and is_older:  # its report gains the locality
        then, now = (json.loads(each.pop("report.json")) for each in (before[0], after))
        assert then.items() < now.items()
    assert (after, samples(out)) == before
    put(task, data, "real/a", 9)
    move(data, "real/b", "fake/e")
    its_rule = ["--cut", "outline"] * (task == "htr" and is_older)  # which that folder keeps
    ours, fresh = prepare(data, out), prepare(data, tmp_path / "fresh", *its_rule)
    if task == "relabel":  # the release did not fold BN, so its last bits differ
        mixed, new = (np.load(folder / "maps.npy") for folder in (ours, fresh))
        np.testing.assert_allclose(mixed["logits"], new["logits"], atol=1e-6)
        mixed["logits"] = new["logits"]
        assert mixed.tobytes() == new.tobytes()
    assert decoded(ours) == decoded(fresh)


@every_task
def test_a_folder_takes_one_at_a_time(task, prepare, data, tmp_path):
    out = prepare(data, tmp_path / "out")
    hold = f"import fcntl; f = open({str(out / '.lock')!r}, 'a'); fcntl.flock(f, {fcntl.LOCK_EX})"
    with started(
        [sys.executable, "-uc", f"{hold}; print(); __import__('time').sleep(60)"]
    ) as other:
        other.stdout.readline()
        with pytest.raises(UserError, match=r"Another prepare\.py is using"):
            prepare(data, out)


@pytest.mark.parametrize("task", ["relabel", "htr"])
def test_after_a_bad_source_the_rest_is_done_and_the_exit_says_so(
    task, prepare, data, tmp_path, caplog
):
    put(task, data, "fake/c", None)
    with pytest.raises(UserError, match=r"fake/c\.\w+ .*--skip-unreadable"):
        prepare(data, tmp_path / "out", "--no-skip-unreadable")
    put(task, data, "fake/c", 3)
    prepare(data, tmp_path / "out", "--no-skip-unreadable")
    assert "3 unchanged" in caplog.text


@pytest.mark.parametrize("task", ["face"])
def test_a_source_that_cannot_be_read_just_now_keeps_its_files(prepare, data, tmp_path):
    before = samples(out := prepare(data, tmp_path / "out"))
    os.utime(data / "real/a.bmp")
    with mock.patch("common.scripts.preparing.engine.digest_of", return_value=None):
        assert samples(prepare(data, out)) == before


@pytest.mark.parametrize("task", ["face"])
def test_a_corrected_label_in_a_list_moves_its_crop(prepare, data, tmp_path):
    def listed(name, label):
        (data / name).write_text(f"real/a.bmp ann\nreal/b.bmp {label}\nfake/c.bmp bob\n")
        return data / name

    out = prepare(listed("list.txt", "ann"), tmp_path / "out")
    fresh = visible(prepare(listed("list.txt", "bob"), tmp_path / "fresh"))
    assert visible(prepare(listed("list.txt", "bob"), out)) == fresh
    prepare(listed("again.txt", "ann"), out)
    assert sorted(path.parent.name for path in out.glob("*/*.jpg")) == ["ann", "ann", "bob"]


@pytest.mark.parametrize("task", ["face"])
def test_a_newer_or_damaged_record_is_named(prepare, data, tmp_path):
    stored = SourceRecords(out := prepare(data, tmp_path / "out"), "photo")
    for content, message in (('{"format_version": 2}', "Update vision"), ("{", "is damaged")):
        stored.path.write_text(content)
        with pytest.raises(UserError, match=message):
            prepare(data, out)


@pytest.mark.parametrize("task", ["face", "relabel", "video_ssl"])
def test_two_ranks_follow_changes_as_one_does(task, prepare, flags, data, tmp_path):
    out = prepare(data, tmp_path / "out")
    move(data, "real/b", "fake/b")
    write_sources(task, data, [f"real/{number}" for number in range(17)], 20)
    run(f"{task}/prepare.py", "--data", data, "--out", out, *flags[task], ranks=2)
    assert contents(out) == contents(prepare(data, tmp_path / "fresh"))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["video_ssl"])
@pytest.mark.parametrize(
    ("processes", "number"), [(2, signal.SIGINT), (2, signal.SIGUSR1), (1, signal.SIGTERM)]
)
def test_a_signal_stops_the_launcher_within_a_long_video(
    processes, number, task, prepare, flags, data, tmp_path
):
    for name in "xy":
        write_video(data / f"real/{name}.mp4", np.tile(noise(0, 50, 32, 32, 3), (50, 1, 1, 1)))
    out, variables = tmp_path / "out", {"PYTHON": sys.executable, "NPROC": str(processes)}
    command = [ROOT / "launch.sh", "prepare", task, "--data", data, "--out", out, *flags[task]]
    with started(command, env=variables) as launcher:
        wait_until((out / "videos_flow/real/b.mp4").exists, launcher)
        launcher.send_signal(number)
        output, _ = launcher.communicate(timeout=60)
    assert (launcher.returncode, "Traceback" in output) == (75, False), output
    assert "The same command continues" in output
    assert not (out / "videos_flow/real/y.mp4").exists()
    run_command(command, env=variables)
    assert contents(out) == contents(prepare(data, tmp_path / "fresh"))


@pytest.mark.parametrize("task", ["face", "htr", "deepfake", "video_ssl"])
@pytest.mark.parametrize("how", ["signal", "kill"])
def test_threads_make_the_same_folder_also_if_stopped(task, how, prepare, data, tmp_path):
    write_sources(task, data, [f"real/more{number}" for number in range(5)], first_seed=5)
    put(task, data, "fake/broken", None)
    with mock.patch("common.scripts.preparing.engine.thread_count", lambda: 1):
        expected = contents(prepare(data, tmp_path / "serial"))
    with mock.patch("common.scripts.preparing.engine.thread_count", lambda: 3):
        with disturbed(how, 8):
            prepare(data, tmp_path / "threads")
        assert contents(tmp_path / "threads") != expected
        assert contents(prepare(data, tmp_path / "threads")) == expected
