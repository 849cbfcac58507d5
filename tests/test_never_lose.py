"""prepare.py never destroys what it cannot make again. All tasks."""

import contextlib
import shutil

import pytest

from common.errors import UserError
from common.formats.folders import read_bytes

from .faults import Faults
from .test_archives import convert, write_table
from .test_formats import STORED
from .test_preparing import (  # noqa: F401
    contents,
    data,
    every_task,
    files_of,
    flags,
    move,
    prepare,
    put,
    samples,
    write_sources,
)

MORE = [f"real/{number}" for number in range(6)]
FOLDER = ["fake/more/e", "fake/more/f"]


def remove(data, *names):
    for name in names:
        for file in files_of(data, name):
            file.unlink()


@every_task
@pytest.mark.parametrize("gone", [MORE, FOLDER], ids=["most", "a folder"])
def test_it_stops_before_removing_much_and_its_flag_confirms(task, gone, prepare, data, tmp_path):
    before = contents(
        out := prepare(write_sources(task, data, MORE + FOLDER, 20), tmp_path / "out")
    )
    remove(data, *gone)
    with pytest.raises(UserError, match=r"Nothing was removed.* pass --remove-missing"):
        prepare(data, out)
    assert {name: contents(out)[name] for name in before} == before
    fresh = prepare(data, tmp_path / "fresh")
    assert contents(prepare(data, out, "--remove-missing")) == contents(fresh)


@pytest.mark.parametrize("task", ["face", "htr", "deepfake", "video_ssl"])
def test_unreadable_sources_count_as_missing_and_changed_ones_do_not(task, prepare, data, tmp_path):
    before = samples(out := prepare(write_sources(task, data, MORE, 20), tmp_path / "out"))
    for name in MORE:
        put(task, data, name, None)
    with pytest.raises(UserError, match="missing or unreadable"):
        prepare(data, out)
    assert samples(out) == before
    write_sources(task, data, MORE, 40)
    assert contents(prepare(data, out)) == contents(prepare(data, tmp_path / "fresh"))


@pytest.mark.parametrize("task", ["face", "relabel", "deepfake", "video_ssl"])
def test_renaming_many_sources_loses_nothing_and_needs_no_flag(task, prepare, data, tmp_path):
    out = prepare(write_sources(task, data, MORE, 20), tmp_path / "out")
    for name in MORE:
        move(data, name, f"{name}x")
    assert contents(prepare(data, out)) == contents(prepare(data, tmp_path / "fresh"))


@pytest.mark.parametrize("task", ["face", "relabel", "deepfake", "video_ssl"])
@pytest.mark.parametrize(
    ("name", "seed"), [("real/a", 1), ("real/z", 1), ("real/a", 9)], ids=["file", "copy", "name"]
)
def test_another_data_set_never_takes_the_place_of_one_that_is_away(
    task, name, seed, prepare, data, tmp_path
):
    before = samples(out := prepare(data, tmp_path / "out"))
    shutil.move(data, tmp_path / "away")
    other = write_sources(task, tmp_path / "other", ("real/e", "real/f", "fake/g"), 11)
    put(task, other, name, seed)
    is_refused = task == "relabel" or seed == 9
    refusal = pytest.raises(UserError, match=r"Choose another --out\. .*--remove-missing")
    with refusal if is_refused else contextlib.nullcontext():
        prepare(other, out)
    after = samples(out)
    assert all(after[path] == before[path] for path in before if path.suffix != ".rec")
    if is_refused:
        assert samples(prepare(other, out, "--remove-missing")) != before


@every_task
def test_an_output_never_lies_in_the_input(task, prepare, data):
    before = contents(data)
    with pytest.raises(UserError, match="lies in --data"):
        prepare(data, data / "maps")
    assert contents(data) == before


@pytest.mark.parametrize("pack", ["--pack", "--no-pack"])
def test_a_corrected_transcript_follows_its_image_through_a_tables_changes(pack, tmp_path):
    images = [path.read_bytes() for path in sorted((STORED / "relabel/data").glob("*/*.png"))]

    def texts(rows):
        table = write_table(
            tmp_path / "t.parquet", [images[n] for n in rows], "text", list(map(str, rows))
        )
        out = convert("htr", table, tmp_path / "out", pack)
        stems = [out / f"t-r{number:07d}" for number in range(len(rows))]
        assert [read_bytes(f"{stem}.png") for stem in stems] == [images[n] for n in rows]
        return [read_bytes(f"{stem}.txt").decode().strip() for stem in stems]

    texts([0, 1])
    (tmp_path / "out/t-r0000001.txt").write_text("one\n")
    assert texts([0, 1, 2]) == ["0", "one", "2"]
    assert texts([3, 0, 1, 2]) == ["3", "0", "one", "2"]


@pytest.mark.parametrize("task", ["face"])
@pytest.mark.parametrize("every", [7, pytest.param(1, marks=pytest.mark.guard)])
def test_after_any_one_failure_the_same_command_gives_a_fresh_folder(
    every, prepare, data, tmp_path
):
    begun = prepare(data, tmp_path / "begun")
    put("face", data, "real/a", 9)
    move(data, "real/b", "fake/e")
    fresh = contents(prepare(data, tmp_path / "fresh"))

    def continued(at):
        out = shutil.copytree(begun, tmp_path / f"out{at}")
        faults = Faults(lambda path: path.startswith((str(out), str(data))), at)
        with faults.injected(), contextlib.suppress(UserError, OSError):
            prepare(data, out)
        return out, faults.calls

    calls = continued(None)[1]
    assert {"open", "read", "write", "replace", "unlink"} <= {call.split()[0] for call in calls}
    for at in range(0, len(calls), every):
        out, _ = continued(at)
        assert all(
            (out / name).read_bytes() == fresh[name] for name in ("fake/c.jpg", "fake/d.jpg")
        ), calls[at]
        assert contents(prepare(data, out)) == fresh, calls[at]


@pytest.mark.parametrize("task", ["face"])
@pytest.mark.parametrize("gone", [["disk/p/a", "disk/q/a"], ["q/a", "q/b", "q/copy"]])
def test_a_missing_folder_is_noticed_at_any_depth_and_despite_a_copy(gone, prepare, data, tmp_path):
    write_sources("face", data, [*gone, *(f"real/{n}" for n in range(12))], 20)
    put("face", data, "q/copy", 1)
    out = prepare(data, tmp_path / "out")
    remove(data, *gone)
    with pytest.raises(UserError, match="Nothing was removed"):
        prepare(data, out)


@pytest.mark.parametrize("task", ["face"])
def test_a_moved_data_set_may_have_a_changed_list(prepare, data, tmp_path):
    (data / "pairs.txt").write_text("before")
    out = prepare(data, tmp_path / "out")
    (data.rename(tmp_path / "moved") / "pairs.txt").write_text("after")
    assert (prepare(tmp_path / "moved", out) / "pairs.txt").read_text() == "after"


def test_two_of_three_tables_are_many(tmp_path):
    image = min((STORED / "relabel/data").glob("*/*.png")).read_bytes()
    for split in ("train", "val", "test"):
        write_table(tmp_path / f"hub/{split}.parquet", [image], "label", [split])
    convert("relabel", tmp_path / "hub", tmp_path / "out")
    remove(tmp_path / "hub", "train", "test")
    with pytest.raises(UserError, match="Nothing was removed"):
        convert("relabel", tmp_path / "hub", tmp_path / "out")
