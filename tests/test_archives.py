"""Every task trains, evaluates, predicts and prepares from archives as from their folders."""

import importlib
import json
import shutil
import sys
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.doubts import going_on
from common.errors import UserError
from common.formats import archive_index
from common.formats.folders import read_bytes, walk_files
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import scan_class_folders
from face.formats.insightface import write_recordio
from face.formats.people import open_people
from htr.formats.samples import open_samples
from relabel.dataset import open_images

from .archives import class_tars, files_in, write_archive, write_files, write_table
from .processes import TASKS, assert_same_bits, checkpoint, run
from .test_accidents import call, evaluate, few_resamples, predict, train  # noqa: F401
from .test_formats import STORED
from .test_preparing import (  # noqa: F401
    CHANGES,
    apply_change,
    confirming,
    contents,
    data,
    disturbed,
    flags,
    prepare,
    put,
    write_sources,
)

# ruff: noqa: F811

every_task = pytest.mark.parametrize("task", TASKS)
PACKING = ["htr", "deepfake", "video_ssl"]


def other_forms(task, folder):
    data = STORED / task / "data"
    forms = [
        write_archive(folder / "all.tar", files_in(data.parent, "stored/")) / "data",
        write_archive(folder / "data.zip", files_in(data)),
    ]
    if task in ("face", "relabel"):
        forms.append(write_archive(folder / "classes.tar", class_tars(data)))
    elif task == "video_ssl":
        for name in ("videos", "videos_flow"):
            write_archive(folder / f"two/{name}.tar", files_in(data / name))
        forms.append(folder / "two/videos.tar")
    else:
        files = sorted(files_in(data).items())
        for number, part in enumerate((files[:4], files[4:])):
            write_archive(folder / f"shards/{number}.tar", dict(part))
        forms.append(folder / "shards")
    return forms


@every_task
def test_a_run_continues_from_form_to_form_with_the_folders_bits(task, tmp_path):
    train(task, STORED / task / "data", tmp_path / "plain", "--max-steps", 3, "--workers", 0)
    for steps, form in enumerate(other_forms(task, tmp_path), 1):
        maps = ["--label-maps", tmp_path / "all.tar/maps"] * (task == "relabel")
        train(task, form, tmp_path / "out", "--max-steps", steps, "--workers", steps // 3, *maps)
    assert_same_bits(checkpoint(tmp_path / "plain"), checkpoint(tmp_path / "out"), "model")


@every_task
def test_evaluating_and_predicting_give_the_folders_results(task, tmp_path):
    data, results = STORED / task / "data", []
    for form in (data, write_archive(tmp_path / "data.zip", files_in(data, "data/"))):
        evaluate(task, "--json", tmp_path / "figures.json", "--workers", 0, data=form)
        predict(task, "--json", tmp_path / "rows.json", "--workers", 0, inputs=[form])
        written = ((tmp_path / name).read_text() for name in ("figures.json", "rows.json"))
        results.append([json.loads(text.replace(str(form), "DATA")) for text in written])
    assert results[0] == results[1]


def test_imagenets_flat_validation_tar_takes_its_label_file(tmp_path):
    names = [f"ILSVRC2012_val_0000000{n}" for n in (1, 2, 3)]
    archive = write_archive(tmp_path / "val.tar", {f"{name}.JPEG": b"" for name in names})
    rows = [f"{name},n0{9 - n % 2}000000 1 2 3 4" for n, name in enumerate(names)]
    (labels := tmp_path / "LOC.csv").write_text("\n".join(["ImageId,PredictionString", *rows]))
    files = open_images(archive, label_file=labels)
    assert (files.classes, files.labels.tolist()) == (["n08000000", "n09000000"], [1, 0, 1])


@pytest.mark.parametrize("kind", [".tar", ".zip"])
def test_recordio_is_read_inside_an_archive(kind, tmp_path):
    write_recordio(tmp_path / "faces", [[b"a", b"b"], [b"c"]])
    people = open_people(write_archive(tmp_path / f"x{kind}", files_in(tmp_path / "faces")))
    assert [people.faces.source(n) for n in range(3)] == [b"a", b"b", b"c"]


def test_published_maps_are_read_from_a_tar_of_class_tars(tmp_path):
    import torch

    from relabel.formats.label_maps import open_label_maps

    files, packed_maps = (
        open_images(STORED / "relabel/data"),
        open_label_maps(STORED / "relabel/maps"),
    )
    for name in files.paths:
        (path := tmp_path / "maps" / name).parent.mkdir(exist_ok=True, parents=True)
        torch.save(packed_maps.lookup(name), path.with_suffix(".pt"))
    published = open_label_maps(write_archive(tmp_path / "m.tar", class_tars(tmp_path / "maps")))
    for maps in (packed_maps, published):
        maps.match(files)
    assert published.read(range(len(files))).equal(packed_maps.read(range(len(files))))


def test_webdataset_labels_reach_the_other_tasks(tmp_path):
    from deepfake.formats.selection import Selection as Crops
    from video_ssl.formats.selection import Selection as Videos

    def shard(name, suffix, ending, *values):
        files = {f"{n}{suffix}": b"" for n in range(len(values))}
        files |= {f"{n}{ending}": value.encode() for n, value in enumerate(values)}
        return write_archive(tmp_path / name / "0.tar", files).parent

    lines = open_samples(shard("lines", ".png", ".json", '{"text": "one"}', '"two"'))
    assert [sample.text for sample in lines] == ["one", "two"]
    crops = Crops(real_label=0).open_crops(shard("crops", ".jpg", ".cls", "1", "0"))
    assert {e.path.name: e.is_fake for e in crops.entries} == {"0.jpg": True, "1.jpg": False}
    videos = Videos().open(shard("videos", ".mp4", ".cls", "run", "jump"), None, ("train",))
    assert [videos.class_of(n) for n in range(2)] == ["run", "jump"]


def test_captions_neither_give_nor_take_the_classes_of_videos(tmp_path):
    from video_ssl.formats.selection import Selection

    for name in ("run", "jump"):
        write_archive(tmp_path / f"classes/{name}.tar", {"1.mp4": b"", "1.txt": b"someone moves"})
    assert Selection().open(tmp_path / "classes", None, ("train",)).classes == ["jump", "run"]
    files = {f"{n}.mp4": b"" for n in range(3)} | {"0.json": b'{"label": "mine"}'}
    with pytest.raises(UserError, match=r"1\.mp4 has no label"):
        Selection().open(write_files(tmp_path / "flat", files), None, ("train",))
    with going_on(True):
        videos = Selection().open(tmp_path / "flat", None, ("train",))
    assert (len(videos), videos.classes) == (3, [])


def test_dfdcs_zips_are_read_as_they_are_downloaded(tmp_path):
    from deepfake.formats.layouts import scan

    for n in range(2):
        labels = json.dumps({f"{n}.mp4": {"label": "REAL"}}).encode()
        files = {f"dfdc_train_part_{n}/{n}.mp4": b"", f"dfdc_train_part_{n}/metadata.json": labels}
        write_archive(tmp_path / f"dfdc_train_part_0{n}.zip", files)
    for name in ("validation", "test"):
        labels = f"filename,label\n{name}.mp4,1".encode()
        write_archive(tmp_path / f"{name}.zip", {f"{name}.mp4": b"", "labels.csv": labels})
    splits = {entry.path.stem: entry.split for entry in scan(tmp_path, "videos").entries}
    assert splits == {"0": "train", "1": "train", "validation": "val", "test": "test"}


# Preparing


def unpacked(folder):
    """What scripts see of it, without the records that name --data."""
    names = (
        n
        for n in walk_files(folder, ("",))
        if not n.endswith(("prepared.json", "several_faces.txt"))
    )
    return {name: read_bytes(folder / name) for name in names}


def stored(folder):
    return {name: value for name, value in contents(folder).items() if ".index" not in name}


@every_task
def test_preparing_from_an_archive_gives_the_same_files(task, prepare, data, tmp_path, caplog):
    archive = write_archive(tmp_path / "raw.zip", files_in(data, "data/"))
    assert unpacked(prepare(archive, tmp_path / "out")) == unpacked(prepare(data, tmp_path / "b"))
    caplog.clear()
    prepare(archive, tmp_path / "out")
    assert "4 unchanged" in caplog.text or "already complete" in caplog.text


@pytest.fixture
def small_packs(monkeypatch):
    monkeypatch.setattr("common.scripts.preparing.packs.PACK_BYTES", 12_000)


@pytest.mark.parametrize("task", PACKING)
def test_packs_hold_the_single_files_and_are_left_alone(task, prepare, data, tmp_path):
    plain, out = prepare(data, tmp_path / "plain"), prepare(data, tmp_path / "out", "--pack")
    assert unpacked(out) == unpacked(plain)
    assert not [path for path in out.rglob("*") if path.suffix in (".jpg", ".png", ".mp4")]
    packs = {path: path.stat().st_mtime_ns for path in out.rglob("*.tar")}
    assert len(packs) == (2 if task == "video_ssl" else 1)
    for pack in packs:  # any tar program can unpack them
        with tarfile.open(pack) as tar:
            for member in tar.getmembers()[1:]:
                same = plain / pack.parent.relative_to(out) / member.name
                assert tar.extractfile(member).read() == same.read_bytes()
    prepare(data, out)  # it continues packed without the flag
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*.tar")} == packs
    assert unpacked(write_archive(tmp_path / "out.tar", files_in(out))) == unpacked(plain)
    with pytest.raises(UserError, match="already holds single files"):
        prepare(data, plain, "--pack")


@pytest.mark.parametrize("task", PACKING)
@pytest.mark.parametrize("examples", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_after_any_changes_and_interruptions_the_packs_equal_fresh_ones(
    task, examples, prepare, small_packs, tmp_path_factory
):
    prepare = confirming(prepare)

    @settings(max_examples=examples)
    @given(st.lists(st.lists(CHANGES, min_size=2, max_size=5), min_size=2, max_size=3))
    def check(rounds):
        folder = tmp_path_factory.mktemp("round")
        data = write_sources(task, folder / "data", ("real/a", "real/x", "fake/b", "fake/y"))
        for number, changes in enumerate(rounds):
            for change in changes:
                apply_change(task, data, *change, lambda: prepare(data, folder / "out", "--pack"))
            fresh = prepare(data, folder / f"{number}", "--pack")
            assert stored(prepare(data, folder / "out", "--pack")) == stored(fresh)

    check()


@pytest.mark.parametrize("task", ["deepfake"])
def test_a_kill_at_any_moment_of_packing_loses_no_finished_video(
    task, prepare, small_packs, data, tmp_path, monkeypatch
):
    before = prepare(data, tmp_path / "before", "--pack")
    put(task, data, "fake/a", 7)
    fresh = stored(prepare(data, tmp_path / "fresh", "--pack"))
    script, made = importlib.import_module("deepfake.prepare"), []
    write = script._write_crops
    monkeypatch.setattr(script, "_write_crops", lambda *given: (write(*given), made.append(1)))
    for moment in range(24):
        out = shutil.copytree(before, tmp_path / str(moment))
        with disturbed("kill", moment):
            prepare(data, out)
        assert stored(prepare(data, out)) == fresh
    assert len(made) == 24


@pytest.mark.slow
@pytest.mark.parametrize("task", ["video_ssl", "htr"])
def test_two_ranks_pack_as_one_does(task, prepare, flags, data, tmp_path):
    arguments = ["--data", data, "--out", tmp_path / "out", "--pack", *flags[task]]
    run(f"{task}/prepare.py", *arguments, ranks=2)
    assert stored(tmp_path / "out") == stored(prepare(data, tmp_path / "fresh", "--pack"))


@pytest.mark.parametrize("task", ["htr"])
def test_a_transcript_beside_the_packs_corrects_theirs_for_good(task, prepare, data, tmp_path):
    out = prepare(data, tmp_path / "out", "--pack")
    (out / "a-01.txt").write_text("corrected")
    for _ in range(3):
        assert [s.text for s in open_samples(out)][:2] == ["line 0 of 1", "corrected"]
        with (data / "real/a.xml").open("a") as page:
            page.write("\n")
        prepare(data, out)


# Parquet


def convert(task, table, out, *more):
    call(task, "prepare", "--data", table, "--out", out, *more)
    return out


@pytest.mark.parametrize("pack", ["--pack", "--no-pack"])
def test_a_hubs_tables_become_the_class_folders_of_each_split(pack, tmp_path, caplog):
    source = scan_class_folders(STORED / "relabel/data", IMAGE_SUFFIXES)
    images, labels = (
        [source.path(i).read_bytes() for i in range(len(source))],
        source.labels.tolist(),
    )
    names = ["../cross", "disc, round"]
    write_table(tmp_path / "hub/data/train-00000-of-00001.parquet", images, "label", labels, names)
    write_table(
        tmp_path / "hub/data/test-00000-of-00001.parquet", images[:2], "label", [-1, 1], names
    )
    with pytest.raises(UserError, match=r"Convert them with prepare\.py"):
        open_images(tmp_path / "hub/data")
    out = convert("relabel", tmp_path / "hub", tmp_path / "out", pack)
    files = open_images(out / "train")
    assert (files.classes, files.labels.tolist()) == (["%2E.%2Fcross", "disc, round"], labels)
    assert [read_bytes(files.path(i)) for i in range(len(files))] == images
    assert len(open_images(out / "test")) == 1 and "1 row(s) of data/test" in caplog.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hub", "out"]


def test_tables_become_faces_lines_and_crops(tmp_path):
    from deepfake.formats.selection import Selection

    images = list(files_in(STORED / "face/data").values())[:4]
    table = write_table(tmp_path / "a.parquet", images, "label", [1, 0, 1, 1], ["Fake", "Real"])
    faces = open_people(convert("face", table, tmp_path / "face", "--align", "never", "--pack"))
    assert faces.labels.tolist() == [0, 1, 1, 1]
    crops = Selection().open_crops(convert("deepfake", table, tmp_path / "crops", "--pack"))
    assert [read_bytes(e.path) for e in crops.entries if e.is_fake] == [images[1]]
    table = write_table(tmp_path / "b.parquet", images, "text", ["a b", None, "12", "é"])
    lines = open_samples(convert("htr", table, tmp_path / "lines", "--pack"))
    expected = [(images[0], "a b"), (images[2], "12"), (images[3], "é")]
    assert [(read_bytes(line.image), line.text) for line in lines] == expected


def test_a_hubs_versions_namesakes_and_illustrations_are_not_mixed_in(tmp_path):
    for version in ("full", "small"):
        path = tmp_path / f"hub/{version}/train/0.parquet"
        write_table(path, [b"a", b"b", b"c"], "label", [0, 1, 2], ["crane", "ant", "crane"])
    with pytest.raises(UserError, match=r"Give one, such as .*small"):
        convert("relabel", tmp_path / "hub", tmp_path / "out")
    write_files(tmp_path, {"hub/small/sample.jpg": b""})
    out = convert("relabel", tmp_path / "hub/small", tmp_path / "out")
    assert open_images(out).classes == ["ant", "crane (0)", "crane (2)"]


def test_a_packed_split_takes_a_corrected_transcript(tmp_path):
    for split in ("train", "test"):
        write_table(tmp_path / f"hub/{split}.parquet", [b"a", b"b"], "text", ["one", "twoo"])
    out = convert("htr", tmp_path / "hub", tmp_path / "out", "--pack")
    write_files(out, {"train/train-r0000001.txt": b"two"})
    for folder in (out / "train", out):
        archive_index._mounts.clear()
        with going_on(folder == out):
            assert [line.text for line in open_samples(folder)][-2:] == ["one", "two"]


def test_a_table_that_cannot_be_converted_says_why(tmp_path, monkeypatch):
    table = write_table(tmp_path / "a.parquet", [b"x"], "caption", ["x"])
    write_files(tmp_path, {"cut.parquet": table.read_bytes()[:-9]})
    for path, message in ((table, "only image, caption"), (tmp_path / "cut.parquet", "truncated")):
        with pytest.raises(UserError, match=message):
            convert("relabel", path, tmp_path / "out")
    with pytest.raises(UserError, match=r"Convert it with prepare\.py"):
        open_images(table)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="pip install pyarrow"):
        convert("relabel", table, tmp_path / "out")
    assert not (tmp_path / "out").exists()
