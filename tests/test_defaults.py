"""Under default settings a script does the right thing or refuses, and --anyway goes on."""

import errno
import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.errors import UserError
from common.formats.folders import walk_files
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import read_labelled_list, scan_class_folders
from common.formats.splits import refuse_mixed_splits, refuse_training_on_unseen
from common.results import LEDGER, write_result
from common.run import Run
from deepfake.formats.labels import read_folder_list
from relabel.formats.prompts import read_descriptions

from .archives import write_archive, write_files
from .processes import ROOT, TASKS, assert_same_bits, checkpoint, run, summary
from .test_accidents import (  # noqa: F401
    at_step,
    call,
    evaluate,
    every_task,
    few_resamples,
    predict,
    samples_in,
    train,
)
from .test_formats import STORED

SINGLE = ("--label-maps", "None")


@pytest.fixture
def data(task, tmp_path):
    return shutil.copytree(STORED / task / "data", tmp_path / "data")


def picture(seed, kind="JPEG", **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pictures(root, *folders, count=4):
    names = [f"{folder}/{number}.jpg" for folder in folders for number in range(count)]
    return write_files(root, {name: picture(list(f"{root}{name}".encode())) for name in names})


def as_new_samples(source, target):
    """A copy whose files have other contents, and show the same."""
    for file in samples_in(shutil.copytree(source, target)):
        file.write_bytes(file.read_bytes() + bytes(1))
    return target


def refused_until_meant(match, task, data, out, *flags):
    with pytest.raises(UserError, match=f"{match}.* pass --anyway"):
        train(task, data, out, "--max-steps", 1, *flags)
    train(task, data, out, "--max-steps", 1, "--anyway", *flags)
    train(task, data, out, "--max-steps", 2, *flags)  # it has begun
    assert checkpoint(out)["step"] == 2


# Splits

SPELLINGS = [
    *[("train", "test"), ("seg_train", "seg_test"), ("Training", "Validation"), ("train", "dev")],
    *[
        ("train2017", "val2017"),
        ("trainA", "testA"),
        ("TrainData", "TestData"),
        ("letters", "test"),
    ],
    *[("ILSVRC2012_img_train", "ILSVRC2012_img_val"), ("train-set", "holdout"), ("a", "test_set")],
    *[("trainval", "test"), ("training_images", "testing_images"), ("letters", "final_test")],
]


@pytest.mark.parametrize("names", SPELLINGS)
@pytest.mark.parametrize("layout", ["{}/cat", "{}", "cat/{}", "{0}/{0}/cat"])
def test_splits_under_any_spelling_are_neither_classes_nor_one_set(names, layout, tmp_path):
    root = pictures(tmp_path / "all", *map(layout.format, names), count=1)
    with pytest.raises(UserError, match=f"holds the split.* {names[1]}|/{names[1]}"):
        scan_class_folders(root, IMAGE_SUFFIXES)


@pytest.mark.parametrize("names", SPELLINGS)
def test_only_the_training_split_is_trained_on(names, tmp_path):
    root = pictures(tmp_path / "all", *(f"{name}/cat" for name in names), count=1)
    refuse_training_on_unseen(root / names[0])
    with pytest.raises(UserError, match="is a test or validation split"):
        refuse_training_on_unseen(root / names[1])


def test_names_that_only_sound_like_splits_are_classes(tmp_path):
    names = [
        "Dev",
        "Val_Kilmer",
        "bullet_train",
        "contest",
        "pregnancy_test",
        "test_tube",
        "valley",
    ]
    assert scan_class_folders(pictures(tmp_path, *names, count=1), IMAGE_SUFFIXES).classes == names


def test_splits_show_in_file_names_and_in_a_column(tmp_path):
    refuse_mixed_splits(tmp_path, ["test_1.png", "test_2.png", "a.png"], "")
    with pytest.raises(UserError, match="test_1, train_1 belong to several splits"):
        refuse_mixed_splits(tmp_path, ["test_1.png", "train_1.png", "train_2.png"], "")
    rows = "path,label,split\na/0.jpg,a,train\na/1.jpg,b,{}\n"
    (listing := pictures(tmp_path, "a") / "all.csv").write_text(rows.format("train"))
    assert len(read_labelled_list(listing, IMAGE_SUFFIXES)) == 2
    listing.write_text(rows.format("Test"))
    with pytest.raises(UserError, match=r"line 3: .* test and train"):
        read_labelled_list(listing, IMAGE_SUFFIXES)


@every_task
def test_a_test_split_is_trained_on_only_if_that_is_meant(task, data, tmp_path):
    unseen = data.rename(tmp_path / "seg_test")
    refused_until_meant("is a test or validation split", task, unseen, tmp_path / "run")


def test_a_test_folder_among_lines_is_refused_unless_it_is_the_validation_set(tmp_path, caplog):
    shutil.copytree(STORED / "htr/data", tmp_path / "lines/letters")
    unseen = as_new_samples(STORED / "htr/data", tmp_path / "lines/test")
    with pytest.raises(UserError, match=r"holds the split\(s\) test"):
        train("htr", tmp_path / "lines", tmp_path / "run")
    train("htr", tmp_path / "lines", tmp_path / "run", "--val-data", unseen, "--max-steps", 0)
    assert f"Training on {len(samples_in(unseen))} " in caplog.text


@pytest.mark.parametrize("how", [shutil.copy, os.symlink])
@pytest.mark.parametrize("task", ["face", "relabel", "htr", "video_ssl"])  # deepfake refuses it
def test_validation_files_are_left_out_of_training(task, how, tmp_path):
    source = STORED / task / ("data/videos/train" if task == "video_ssl" else "data")
    whole = shutil.copytree(source, tmp_path / "whole")
    if task != "htr":
        for folder in [each for each in whole.iterdir() if each.is_dir()]:
            for number in range(2):  # so that no class loses all of its files
                first = min(samples_in(folder))
                first.with_stem(f"z{number}").write_bytes(first.read_bytes() + bytes(number + 1))
    shared = [file for file in samples_in(whole) if file.stem[0] == "z"] or samples_in(whole)[:1]
    rest = shutil.copytree(whole, tmp_path / "rest")
    for file in (each for sample in shared for each in sample.parent.glob(f"{sample.stem}.*")):
        (target := tmp_path / "unseen" / file.relative_to(whole)).parent.mkdir(
            parents=True, exist_ok=True
        )
        how(file, target)
        (rest / file.relative_to(whole)).unlink()
    flags = ["--val-data", tmp_path / "unseen", "--max-steps", 2]
    flags += {"relabel": SINGLE, "video_ssl": ["--mode", "rgb"]}.get(task, [])
    train(task, whole, tmp_path / "a", *flags)
    train(task, rest, tmp_path / "b", *flags)
    assert_same_bits(checkpoint(tmp_path / "a"), checkpoint(tmp_path / "b"), "model")
    with pytest.raises(UserError, match="--val-data holds all of --data"):
        train(task, whole, tmp_path / "c", *flags, "--val-data", whole)


def test_a_run_from_before_keeps_its_validation_files_and_its_doubts(tmp_path):
    stored = shutil.copytree(STORED / "relabel/data", tmp_path / "test")
    unseen = shutil.copytree(stored, tmp_path / "unseen", ignore=shutil.ignore_patterns("0.*"))
    flags = ["--resume", STORED / "relabel/last.pt", "--val-data", unseen]
    for steps in (31, 32):
        train("relabel", stored, tmp_path / "run", *flags, "--max-steps", steps)
    assert checkpoint(tmp_path / "run")["run"]["data"] == torch.load(flags[1])["run"]["data"]


@every_task
def test_scoring_trained_files_says_so_wherever_they_lie(task, data, tmp_path, capsys):
    train(task, data, tmp_path / "run", "--max-steps", 0)
    last, export = tmp_path / "run/checkpoints/last.pt", tmp_path / "net.safetensors"
    call(task, "export", "--checkpoint", last, "--out", export)
    others = as_new_samples(data, tmp_path / "others")
    moved = data.rename(tmp_path / "moved")
    flags = ["--json", results := tmp_path / "r.json", *["--split", "all"] * (task == "video_ssl")]
    for weights, scored in ((last, moved), (export, moved), (last, others)):
        evaluate(task, *flags, last=weights, data=scored)
        assert json.loads(results.read_text()).get("trained_on", False) == (scored == moved)
        printed = capsys.readouterr().out
        assert ("trained_on" in printed or "was trained on" in printed) == (scored == moved)


# Data that is only partly there


@every_task
@pytest.mark.parametrize("fault", ["unread", "link", "download", "unfinished"])
def test_data_that_is_partly_there_is_refused(task, fault, data, tmp_path):
    sample = samples_in(data)[0]
    if fault == "unread":
        sample.with_name("new.vob" if task == "video_ssl" else "new.HEIC").touch()
    elif fault == "link":
        (sample.parent / "unmounted").symlink_to("/nowhere")
    else:
        (data / ".preparing").mkdir() if fault == "unfinished" else sample.with_suffix(
            ".part"
        ).touch()
    words = {"unread": "format that is not read", "link": "nowhere", "download": "download"}
    refused_until_meant(words.get(fault, "has not finished"), task, data, tmp_path / "run")


def test_a_raw_beside_its_jpeg_and_a_readme_are_no_loss(tmp_path):
    write_files(pictures(tmp_path, "a", count=1), {"a/0.CR2": b"", "README.pdf": b""})
    assert list(walk_files(tmp_path, IMAGE_SUFFIXES)) == ["a/0.jpg"]


@pytest.mark.parametrize("task", ["face", "relabel"])
@pytest.mark.parametrize("fault", ["gone", "damaged", "emptied", "spelt twice"])
def test_a_class_that_is_lost_or_doubled_is_refused(task, fault, tmp_path):
    names = [f"c{number:03d}" for number in range(101)]
    root = pictures(tmp_path / "data", *names, count=1)
    rows = [f"{name}/0.jpg {name}\n" for name in names] + ["c001/0.jpg C001\n"] * (" " in fault)
    (root / "list.txt").write_text("".join(rows))
    if fault == "damaged":
        (root / "c000/0.jpg").write_bytes(picture(0)[:300])
    elif fault != "spelt twice":
        (root / "c000/0.jpg").unlink()
    given = root if fault in ("damaged", "emptied") else root / "list.txt"
    with pytest.raises(UserError, match="line 102" if " " in fault else r"s\) c000"):
        train(task, given, tmp_path / "run", *SINGLE * (task == "relabel"))


@every_task
@pytest.mark.parametrize("is_lasting", [False, True])
def test_an_io_error_is_tried_again_and_never_costs_a_sample(
    task, is_lasting, data, tmp_path, monkeypatch
):
    flags = ["--max-steps", 4, "--workers", 0, *["--cache-megabytes", 0] * (task == "video_ssl")]
    train(task, data, tmp_path / "straight", *flags)
    monkeypatch.setattr("common.data._PAUSES", (0, 0))
    faults = []

    def failing(real):
        def opened(file, *arguments, **options):
            if faults and str(data) in str(file):
                number = faults[0] if is_lasting else faults.pop()
                raise OSError(number, os.strerror(number))
            return real(file, *arguments, **options)

        return opened

    with monkeypatch.context() as patch:
        for place in ("PIL.Image.open", "av.open"):
            module, _, name = place.rpartition(".")
            patch.setattr(place, failing(getattr(sys.modules[module], name)))
        patch.setattr("common.formats.images._decode_small_jpeg", lambda _: None)
        at_step(patch, 2, lambda: faults.append(errno.ESTALE if task == "video_ssl" else errno.EIO))
        if is_lasting:
            with pytest.raises(UserError, match="cannot be read just now"):
                train(task, data, tmp_path / "run", *flags)
            assert checkpoint(tmp_path / "run")["step"] == 2
            faults.clear()
        train(task, data, tmp_path / "run", *flags)
    assert not faults and summary(tmp_path / "run")["unreadable"] == 0
    assert_same_bits(checkpoint(tmp_path / "straight"), checkpoint(tmp_path / "run"), "model")


def test_an_image_that_changed_after_its_map_was_made_is_refused(tmp_path):
    root = shutil.copytree(STORED / "relabel/data", tmp_path / "data")
    making = ["--data", root, "--teacher", STORED / "relabel/last.pt", "--out", tmp_path / "maps"]
    call("relabel", "prepare", *making)
    changed = samples_in(root)[1]
    changed.write_bytes(changed.read_bytes() + bytes(1))
    flags = ["--label-maps", tmp_path / "maps", "--max-steps", 0]
    with pytest.raises(UserError, match=rf"{changed.name}\. Run prepare\.py again"):
        train("relabel", root, tmp_path / "run", *flags)
    call("relabel", "prepare", *making)
    train("relabel", root, tmp_path / "run", *flags)
    train("relabel", shutil.copytree(root, tmp_path / "copy"), tmp_path / "other", *flags)


def test_a_pack_of_faces_that_is_older_than_its_folders_is_refused(tmp_path):
    making = ["--data", pictures(tmp_path / "in", *"abcd"), "--align", "never", "--pack"]
    call("face", "prepare", *making, "--out", crops := tmp_path / "crops")
    train("face", crops, tmp_path / "run", "--max-steps", 0)
    (crops / "a/0.jpg").unlink()
    with pytest.raises(UserError, match=r"have changed since train\.rec"):
        train("face", crops, tmp_path / "other")


def test_a_folders_pdfs_are_read_beside_its_pictures(tmp_path):
    pytest.importorskip("pypdfium2")
    write_files(tmp_path / "in", {"cover.jpg": picture(0), "letter.pdf": picture(1, "PDF")})
    predict("htr", "--out", tmp_path / "texts", "--find-lines", "never", inputs=[tmp_path / "in"])
    assert {each.stem for each in tmp_path.glob("texts/*.txt")} == {"cover", "letter-001"}


# The start


@pytest.mark.parametrize("task", ["face", "relabel", "htr", "deepfake"])
def test_the_start_stays_best_if_fine_tuning_does_harm(task, data, tmp_path, monkeypatch, caplog):
    report, start = Run.report, STORED / task / "last.pt"
    monkeypatch.setattr(Run, "report", lambda run, scores: report(run, scores | {"loss": 1e6}))
    flags = ["--init", start, "--val-data", as_new_samples(data, tmp_path / "unseen")]
    flags += ["--steps", 2, "--validate-every", 1, "--best-metric", "loss"]
    for steps in (1, 2):
        train(task, data, tmp_path / "run", *flags, "--max-steps", steps)
    best = checkpoint(tmp_path / "run", "best.pt")
    assert best["step"] == summary(tmp_path / "run")["best"]["step"] == 0
    assert "best.pt is the start" in caplog.text
    stored = torch.load(start)
    torch.testing.assert_close(best["model"], stored.get("average", stored["model"]))


def test_fine_tuning_takes_the_scaling_of_its_start(tmp_path):
    data, scaling = STORED / "relabel/data", ["--mean", 0.1, 0.2, 0.3]
    train("relabel", data, tmp_path / "a", *scaling, "--max-steps", 0)
    start = ["--init", tmp_path / "a/checkpoints/last.pt"]
    train("relabel", data, tmp_path / "b", *start, "--max-steps", 0)
    assert checkpoint(tmp_path / "b")["config"]["mean"] == [0.1, 0.2, 0.3]


# Outputs


@given(st.lists(st.tuples(st.sampled_from(["ours", "theirs"]), st.binary(min_size=1, max_size=1))))
def test_a_result_replaces_only_an_unchanged_result(tmp_path_factory, writes):
    path, ours = tmp_path_factory.mktemp("results") / "a.txt", set()
    for who, content in writes:
        before = path.read_bytes() if path.exists() else None
        if who == "theirs":
            path.write_bytes(content)
        elif before in (None, content, *ours):
            write_result(path, content)
            ours.add(content)
            assert path.read_bytes() == content
        else:
            with pytest.raises(UserError, match="did not write") as refusal:
                write_result(path, content)
            kept = path.with_name(str(refusal.value).split("The new one is ")[1].split(":")[0])
            assert (path.read_bytes(), kept.read_bytes()) == (before, content)


@pytest.mark.parametrize("kind", ["text", "page", "alto"])
def test_a_transcript_that_a_person_has_touched_is_never_replaced(kind, tmp_path):
    scan = shutil.copy(samples_in(STORED / "htr/data")[0], tmp_path / "p1.png")
    flags = ["--checkpoint", "french", "--find-lines", "never", "--format", kind, scan, "--out"]
    for _ in range(2):
        call("htr", "predict", *flags, tmp_path / "texts")
    (result,) = shutil.move(tmp_path / "texts", tmp_path / "moved").glob("p1.*")
    call("htr", "predict", *flags, tmp_path / "moved")
    result.write_text("corrected")
    with pytest.raises(UserError, match=f"{result.name} is a file that this script did not write"):
        call("htr", "predict", *flags, tmp_path / "moved", "--anyway")
    assert result.read_text() == "corrected"


@every_task
def test_no_script_replaces_a_file_of_the_users(task, tmp_path):
    last, results = STORED / task / "last.pt", tmp_path / "results"
    scripts = [
        lambda: evaluate(task, "--json", results / "a.json", "--plots", results / "scores"),
        lambda: predict(task, "--json", results / "b.json"),
        lambda: call(task, "export", "--checkpoint", last, "--out", results / "c.safetensors"),
    ]
    for script in scripts:
        before = set(results.rglob("[!.]*.*"))
        script(), script()
        (mine,) = sorted(set(results.rglob("[!.]*.*")) - before)[-1:]
        mine.write_text('{\n  "top1": 0.5}')
        with pytest.raises(UserError, match=f"{mine.name} is a file that this script did not"):
            script()
        assert mine.read_text() == '{\n  "top1": 0.5}'


@pytest.mark.parametrize("name", ["config.json", "summary.json", "metrics.jsonl", "curves.png"])
def test_a_new_run_replaces_no_file_of_the_users(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=f"would replace .*{name}"):
        train("relabel", STORED / "relabel/data", tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_report_that_was_edited_stays_and_the_work_goes_on(tmp_path, caplog):
    making = ["--data", root := pictures(tmp_path / "in", "a", "b"), "--align", "never"]
    call("face", "prepare", *making, "--out", tmp_path / "out")
    (tmp_path / "out/skipped.txt").write_text("my notes")
    (root / "a/9.jpg").write_text("broken")
    call("face", "prepare", *making, "--out", tmp_path / "out")
    assert (tmp_path / "out/skipped.txt").read_text() == "my notes"
    assert "9.jpg" in (tmp_path / "out/skipped_new.txt").read_text()


def test_the_stored_record_of_results_still_reads(tmp_path):
    shutil.copy(STORED / "written.jsonl", tmp_path / LEDGER)
    (tmp_path / "a.txt").write_text("first\n")
    write_result(tmp_path / "a.txt", "second\n")
    assert (tmp_path / "a.txt").read_text() == "second\n"


@pytest.mark.curves
@pytest.mark.parametrize("out", ["runs/a", "cat", "."])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_run_inside_its_data_is_no_part_of_it(out, is_packed, tmp_path):
    root = pictures(tmp_path / "pets", "cat", "dog")
    for name in ("cat", "dog") if is_packed and out != "cat" else ():
        write_archive(
            root / f"{name}.tar", {f.name: f.read_bytes() for f in (root / name).iterdir()}
        )
        shutil.rmtree(root / name)
    for steps in (1, 2):
        train("relabel", root, root / out, *SINGLE, "--max-steps", steps)
    assert (root / out / "curves.png").exists()
    assert len(scan_class_folders(root, IMAGE_SUFFIXES)) == 8


@pytest.mark.parametrize("plots", ["named", "ann", "."])
def test_plots_inside_a_gallery_are_nobody(plots, tmp_path):
    people = pictures(tmp_path / "people", "ann", "bob", count=2)
    flags = ["--align", "never", "--top", 9, "--gallery", people, "--plots", people / plots]
    for _ in range(2):
        predict("face", *flags, "--json", tmp_path / "r.json")
    (row,) = json.loads((tmp_path / "r.json").read_text())
    assert sorted(match["person"] for match in row["matches"]) == ["ann", "ann", "bob", "bob"]
    assert row["person"] is None and {match["same"] for match in row["matches"]} == {None}


def test_a_models_own_readings_are_no_ground_truth(tmp_path):
    shutil.copytree(
        STORED / "htr/data",
        lines := tmp_path / "a",
        ignore=lambda _, names: [n for n in names if ".txt" in n],
    )
    predict("htr", "--out", lines, inputs=[lines])
    with pytest.raises(UserError, match=r"are predict\.py's own"):
        evaluate("htr", data=lines)
    min(lines.glob("*.txt")).write_text("1")
    evaluate("htr", data=lines)


@pytest.mark.parametrize(
    ("task", "kind"),
    [(task, "safetensors") for task in TASKS]
    + [
        pytest.param(task, "onnx", marks=[pytest.mark.slow] * (task != "relabel")) for task in TASKS
    ],
)
def test_an_export_names_no_path_and_no_client(task, kind, tmp_path):
    data = shutil.copytree(STORED / task / "data", tmp_path / "secret_client")
    start = shutil.copy(STORED / task / "last.pt", tmp_path / "secret_start.pt")
    flags = ["--val-data", as_new_samples(data, tmp_path / "secret_set"), "--init", start]
    flags += ["--best-metric", "secret_set/loss", *["--val-split", "all"] * (task == "video_ssl")]
    train(task, data, tmp_path / "secret_run", *flags, "--max-steps", 0)
    last = tmp_path / "secret_run/checkpoints/last.pt"
    call(task, "export", "--checkpoint", last, "--out", out := tmp_path / f"net.{kind}")
    for secret in ("secret", ROOT, tmp_path.parent, sys.prefix, "site-packages"):
        assert str(secret).encode() not in out.read_bytes()
    if kind == "safetensors":
        predict(task, last=out)


# Lists of classes, and empty files


@pytest.mark.parametrize(
    "text",
    [
        "```\ncat\nsea lion\n```\n",
        "# Classes\n\n```text\ncat\nsea lion\n```\n",
        "Animals:\n- cat\n- sea lion\n",
        "Animals\n=======\n\n* cat\n* sea lion\n",
        "cat, a small\tanimal\nsea lion\n",
        "cat\ta small, furry animal\nsea lion\ta seal\n",
        "| class | description |\n|---|---|\n| cat | a pet |\n| sea lion | a seal |\n",
        "cat\t\nsea lion\t\n\n",
    ],
)
def test_a_list_of_classes_reads_as_it_was_typed(text, tmp_path):
    (path := tmp_path / "classes.txt").write_text(text)
    assert list(read_descriptions(path, None)) == ["cat", "sea lion"]


@pytest.mark.parametrize(
    "top",
    [
        "Classes for the garden camera (March 2026)\n\n",
        "Animals\n\n",
        "What we saw here\n",
        "1. owl\n",
    ],
)
def test_a_line_that_may_be_no_class_is_named(top, tmp_path):
    (path := tmp_path / "classes.txt").write_text(f"{top}cat\ndog\n")
    with pytest.raises(UserError, match="line 1: "):
        read_descriptions(path, None)


@pytest.mark.parametrize(
    ("task", "flag", "name"),
    [
        *[("relabel", "--data", f"a.{ending}") for ending in ("txt", "csv", "tar", "zip")],
        *[("face", "--data", f"a.{ending}") for ending in ("txt", "bin", "rec")],
        *[("htr", "--data", "a.txt"), ("htr", "--data", "a.xml"), ("deepfake", "--data", "a.csv")],
        *[("video_ssl", "--data", "a.csv"), ("htr", "--language-model", "a.txt")],
        *[("face", "--checkpoint", f"a.{ending}") for ending in ("pt", "onnx", "safetensors")],
        *[("face", "--gallery", "a.npz"), ("face", "--detector", "a.onnx")],
        *[("relabel", "", "a.jpg"), ("video_ssl", "", "a.mp4"), ("htr", "", "a.pdf")],
    ],
)
def test_an_empty_file_is_called_empty(task, flag, name, tmp_path):
    (path := tmp_path / name).touch()
    with pytest.raises(UserError, match=rf"{name} is (an )?empty"):
        if flag == "--data":
            evaluate(task, data=path)
        elif flag:
            predict(
                task,
                flag,
                path,
                *["--align", "always"] * (flag == "--detector"),
                "--json",
                tmp_path / "r.json",
            )
        else:
            predict(task, inputs=[path])


def test_a_row_with_a_slip_is_not_passed_over(tmp_path):
    (path := tmp_path / "rows.csv").write_text("cat,a pet\ndog,a pet dog\ndog.,a puppy\n")
    with pytest.raises(UserError, match=r"line 3: there is no class `dog\.`"):
        read_descriptions(path, ["cat", "dog"])
    path.write_text("folder,label\ncat,\ndog,1\n")
    with pytest.raises(UserError, match="line 2"):
        list(read_folder_list(path, pictures(tmp_path, "cat", "dog"), 0))


def every_script():
    listed = subprocess.run(
        ["git", "grep", "-l", '^if __name__ == "__main__"', "--", "*.py", ":!tests", ":!common"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    return listed.stdout.split()


@pytest.mark.guard
@pytest.mark.parametrize("script", every_script())
def test_every_script_answers_help_and_does_nothing_else(script, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "usage" in run(ROOT / script, "--help", cwd=tmp_path, timeout=60).lower()
    assert not [
        path for path in tmp_path.iterdir() if path.name not in ("matplotlib", "fontconfig")
    ]


def test_onnxruntime_keeps_no_identifier_of_the_machine(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    subprocess.run([sys.executable, "-c", "import common, onnxruntime"], cwd=ROOT, check=True)
    assert not list(tmp_path.iterdir())
