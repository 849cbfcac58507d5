"""Slips at the command line and in the data, in each task to which they apply."""

import dataclasses
import importlib
import json
import math
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from common.config import load_config, parse_flags
from common.errors import UserError
from common.formats.images import IMAGE_SUFFIXES
from common.formats.videos import VIDEO_SUFFIXES
from common.options import flag

from .processes import ROOT, TASKS, checkpoint, history, run, summary
from .test_formats import EXPECTED, STORED
from .test_project import SCRIPTS, options_of

every_task = pytest.mark.parametrize("task", TASKS)
QUICK = {"deepfake": ["--frames-per-video", 1], "video_ssl": ["--clips", 2]}


def call(task, name, *flags):
    script = importlib.import_module(f"{task}.{name}")
    options = options_of(f"{task}/{name}.py")
    getattr(script, name)(parse_flags(options, list(map(str, flags))))


def train(task, data, out, *flags):
    """The stored run's recipe, from its first step."""
    stored = [each.replace("STORED", str(STORED)) for each in EXPECTED[task]["flags"]]
    script = importlib.import_module(f"{task}.train")
    flags = [*stored, "--data", data, "--out", out, "--checkpoint-every", 1000, *flags]
    script.train(load_config(script.Config, args=list(map(str, flags))))


def samples_in(folder):
    found = (path for path in sorted(folder.rglob("*")) if "videos_flow" not in path.parts)
    return [path for path in found if path.suffix in (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)]


def predict(task, *flags, last=None, inputs=None):
    inputs = inputs or samples_in(STORED / task / "data")[:1]
    crop = ["--crop", "never"] * (task == "deepfake")
    call(task, "predict", "--checkpoint", last or STORED / task / "last.pt", *crop, *flags, *inputs)


def evaluate(task, *flags, last=None, data=None):
    data = ["--data", data or STORED / task / "data", *QUICK.get(task, [])]
    call(task, "evaluate", "--checkpoint", last or STORED / task / "last.pt", *data, *flags)


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("deepfake.metrics.RESAMPLES", 20)


@pytest.fixture
def data(task, tmp_path):
    return shutil.copytree(STORED / task / "data", tmp_path / "data")


# Outputs


@every_task
def test_json_taken_for_a_switch_spares_the_first_input(task, data):
    first, *others = samples_in(data)
    before = first.read_bytes()
    with pytest.raises(UserError, match=r"is (an image|a video) that .* for --json name a new"):
        predict(task, "--json", first, inputs=others)
    assert first.read_bytes() == before


@every_task
@pytest.mark.parametrize("script", [predict, evaluate])
def test_an_output_that_is_wrong_is_refused_before_the_checkpoint_is_read(task, script, tmp_path):
    (last := tmp_path / "last.pt").write_text("never read")
    (tmp_path / "link.json").symlink_to(last)
    (tmp_path / "summary.json").write_text('{\n  "format_version": 1}')
    for option, path, message in [
        ("--json", last, "is also an input"),
        ("--json", tmp_path / "link.json", "is also an input"),
        ("--json", tmp_path, "is a folder"),
        ("--json", tmp_path / "summary.json", "did not write"),
        ("--json", last / "a.json", "Cannot write"),
        ("--json", "/proc/a.json", "Cannot write"),
        *[("--plots", last, "is a file")] * ((task, script) != ("face", predict)),
    ]:
        with pytest.raises(UserError, match=message):
            script(task, option, path, last=last)
    assert last.read_text() == "never read"


@pytest.mark.parametrize(
    ("task", "option", "name"), [("deepfake", "--csv", "labels.csv"), ("htr", "--report", "a.txt")]
)
def test_a_data_sets_own_file_is_no_output_but_an_earlier_result_is(task, option, name, data):
    (data / name).write_text("filename,label\n")
    with pytest.raises(UserError, match="did not write"):
        evaluate(task, option, data / name, data=data)
    for _ in range(2):
        evaluate(task, option, data / "result", "--json", data / "scores.json", data=data)
    with pytest.raises(UserError, match="are one file"):
        evaluate(task, option, data / "new", "--json", data / "new")


@every_task
def test_links_and_pipes_are_written_through(task, tmp_path):
    (link := tmp_path / "link.json").symlink_to("results.json")
    predict(task, "--json", link)
    assert link.is_symlink()
    os.mkfifo(pipe := tmp_path / "pipe")
    read = []
    reader = threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)
    reader.start()
    predict(task, "--json", pipe)
    reader.join(10)
    assert pipe.is_fifo()
    assert json.loads(read[0]) == json.loads((tmp_path / "results.json").read_text())


@every_task
def test_standard_output_gets_the_json_once(task, capfd):
    evaluate(task, "--json", "/dev/stdout")
    assert json.loads(capfd.readouterr().out)["count"] > 0


@every_task
def test_an_export_goes_through_a_link_but_not_onto_a_checkpoint(task, tmp_path):
    last = Path(shutil.copy(STORED / task / "last.pt", tmp_path))
    (link := tmp_path / "a.safetensors").symlink_to("b.safetensors")
    call(task, "export", "--checkpoint", last, "--out", link)
    assert link.is_symlink() and link.stat().st_size
    (tmp_path / "c.onnx").symlink_to(last)
    with pytest.raises(UserError, match="is a PyTorch file that this script did not"):
        call(
            task, "export", "--checkpoint", STORED / task / "last.pt", "--out", tmp_path / "c.onnx"
        )


def test_a_reader_that_leaves_early_gets_no_traceback():
    program = "from common.script import run_script; run_script(lambda: print('x\\n' * 10**6))"
    line = f'{sys.executable} -c "{program}" | head -1'
    done = subprocess.run(line, shell=True, cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("x\n", "")


@every_task
def test_a_tilde_is_the_home_folder(task, data, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    train(task, "~/data", "unused", "--out=~/run", "--max-steps", 0)
    predict(task, "--json=~/a.json")
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["a.json", "data", "run"]


# Options


@pytest.mark.parametrize("script", SCRIPTS)
def test_no_option_takes_nan(script):
    options = options_of(script)
    fields = dataclasses.fields(options)
    required = [f.name for f in fields if f.default is dataclasses.MISSING and f.name != "paths"]
    given = [text for name in required for text in (flag(name), f"{name}.onnx")]
    given += ["--teacher", "t"] * (script == "relabel/prepare.py")
    for field in fields:
        if "float" in str(field.type):
            count = len(field.default) if isinstance(field.default, tuple) else 1
            with pytest.raises(UserError, match=flag(field.name)):
                parse_flags(options, [*given, flag(field.name), *["nan"] * count])


def test_bn_needs_an_epsilon(tmp_path):
    with pytest.raises(UserError, match="--bn-eps must be greater than"):
        train("relabel", STORED / "relabel/data", tmp_path, "--bn-eps", 0)


@every_task
def test_a_flag_without_effect_is_named(task, tmp_path, caplog):
    root = "--video-root" if task == "video_ssl" else "--image-root"
    train(task, STORED / task / "data", tmp_path, root, tmp_path, "--max-steps", 0)
    assert f"warning: {root} has no effect without a list" in (tmp_path / "log.txt").read_text()
    caplog.clear()
    evaluate(task, root, tmp_path, "--cfg", "demo")
    assert root in caplog.text and "--cfg has no effect" in caplog.text


# Weights


@every_task
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_spoilt_weights_are_named_by_every_script(task, value, tmp_path):
    stored = torch.load(STORED / task / "last.pt")
    for part in {"model", "average"} & set(stored):
        name = next(name for name, tensor in stored[part].items() if tensor.ndim >= 4)
        stored[part][name][0] = value
    torch.save(stored, last := tmp_path / "spoilt.pt")
    data, out = STORED / task / "data", tmp_path / "run"
    for use in (
        lambda: evaluate(task, last=last),
        lambda: predict(task, last=last),
        lambda: call(task, "export", "--checkpoint", last, "--out", tmp_path / "a.safetensors"),
        lambda: train(task, data, out, "--init", last),
        lambda: train(task, data, out, "--resume", last),
    ):
        with pytest.raises(UserError, match=rf"spoilt\.pt holds NaN or infinity in {name}"):
            use()


def test_finite_weights_that_overflow_give_no_result(tmp_path):
    stored = torch.load(STORED / "relabel/last.pt")
    stored["model"] = {k: v * 1e30 if v.ndim > 1 else v for k, v in stored["model"].items()}
    torch.save(stored, last := tmp_path / "huge.pt")
    for script in (evaluate, predict):
        with pytest.raises(UserError, match="gives NaN or infinity"):
            script("relabel", last=last)


def test_a_diverging_run_saves_nothing_that_is_not_finite(tmp_path):
    flags = ["--lr", 1e6, "--checkpoint-every", 1, "--warmup-epochs", 0]
    with pytest.raises(UserError, match=r"running_var.* became NaN or infinite .* still holds"):
        train("relabel", STORED / "relabel/data", tmp_path, *flags)
    for path in (tmp_path / "checkpoints").iterdir():
        assert all(each.isfinite().all() for each in torch.load(path)["model"].values())


@every_task
def test_a_file_of_another_kind_is_called_what_it_is(task, data, tmp_path):
    (onnx := tmp_path / "net.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch" + bytes(99))
    for last, kind in ((onnx, "an ONNX network"), (samples_in(data)[0], "an image|a video")):
        runs_it = (task, last) == ("face", onnx)
        message = "onnxruntime cannot open" if runs_it else f"is ({kind}), not a file of weights"
        with pytest.raises(UserError, match=message):
            evaluate(task, last=last)
    for kind, message in (("tar", "a tar"), ("gztar", "a compressed"), ("zip", "a zip")):
        archive = Path(shutil.make_archive(tmp_path / "data", kind, data)).rename(tmp_path / kind)
        with pytest.raises(UserError, match=f"is {message} archive.* (Unpack it|end its name)"):
            evaluate(task, data=archive)


# Data


@every_task
def test_an_empty_validation_file_costs_no_step_and_no_validation(
    task, data, tmp_path, monkeypatch
):
    unseen = shutil.copytree(data, tmp_path / "unseen")
    for file in samples_in(unseen):  # a copy would be left out of training
        file.write_bytes(file.read_bytes() + bytes(1))
    flags = ["--val-data", unseen, "--steps", 3, "--validate-every", 3]
    flags += ["--val-split", "all"] * (task == "video_ssl")
    train(task, data, straight := tmp_path / "straight", *flags)
    broken = samples_in(unseen)[0]
    content = broken.read_bytes()
    if task == "video_ssl":  # it also validates before its first step
        at_step(monkeypatch, 1, lambda: broken.write_bytes(b""))
    else:
        broken.write_bytes(b"")
    with pytest.raises(UserError, match=broken.name):
        train(task, data, out := tmp_path / "run", *flags)
    assert (summary(out)["status"], checkpoint(out)["step"]) == ("failed", 3)
    broken.write_bytes(content)
    train(task, data, out, *flags)
    assert history(out, "val") == history(straight, "val") != []
    for name in ("last.pt", "best.pt"):
        ours, expected = checkpoint(out, name), checkpoint(straight, name)
        torch.testing.assert_close(ours["model"], expected["model"], rtol=0, atol=0)


def at_step(monkeypatch, step, accident):
    from common.run import Run

    def update(run, *arguments, update=Run.update):
        if run.step == step - 1:
            accident()
        update(run, *arguments)

    monkeypatch.setattr(Run, "update", update)


@every_task
def test_data_that_vanishes_costs_no_step(task, data, tmp_path, monkeypatch):
    at_step(monkeypatch, 3, lambda: data.rename(tmp_path / "gone"))
    with pytest.raises(UserError, match=r"does not exist|holds no crops"):
        uncached = ["--cache-megabytes", 0] * (task == "video_ssl")
        train(task, data, tmp_path / "run", "--workers", 0, *uncached)
    assert checkpoint(tmp_path / "run")["step"] == summary(tmp_path / "run")["step"] == 3


@pytest.mark.parametrize("task", ["face", "relabel"])
def test_a_packed_file_that_is_cut_is_named_and_costs_no_step(task, data, tmp_path, monkeypatch):
    if task == "face":
        importlib.import_module("face.prepare").pack(data)
        file, flags = data / "train.rec", []
    else:
        maps = shutil.copytree(STORED / "relabel/maps", tmp_path / "maps")
        file, flags = maps / "maps.npy", ["--label-maps", maps]
    at_step(monkeypatch, 3, lambda: os.truncate(file, 100))
    with pytest.raises(UserError, match=f"{file.name} has .* since it was opened"):
        train(task, data, tmp_path / "run", "--workers", 0, *flags)
    assert checkpoint(tmp_path / "run")["step"] == 3


@every_task
def test_names_that_are_not_utf8_work_everywhere(task, odd_name, tmp_path):
    odd = odd_name
    data = shutil.copytree(STORED / task / "data", tmp_path / odd / f"{odd} data")
    for file in [path for path in data.rglob("*.*") if path.suffix != ".json"]:
        file.rename(file.with_name(odd + file.name))
    out, last = tmp_path / odd / "run", tmp_path / odd / "run/checkpoints/last.pt"
    flags = ["--label-maps", "None"] * (task == "relabel")
    if task in ("face", "relabel", "htr"):
        flags += ["--val-data", data, shutil.copytree(data, data.with_name(odd)), "--anyway"]
    for steps in (1, 2):
        train(task, data, out, "--max-steps", steps, "--validate-every", 2, *flags)
    results = tmp_path / odd / f"{odd}.json"
    evaluate(task, "--json", results, "--plots", out, last=last, data=data)
    call(task, "export", "--checkpoint", last, "--out", export := out / f"{odd}.safetensors")
    last = last if task == "video_ssl" else export
    predict(task, "--json", results, last=last, inputs=samples_in(data)[:1])
    assert json.loads(results.read_text())[0]["file"] == str(samples_in(data)[0])


def test_a_name_that_is_not_utf8_is_printed_as_it_is(tmp_path):
    name = os.fsdecode(b"caf\xe9.png")
    shutil.copy(samples_in(STORED / "relabel/data")[0], tmp_path / name)
    program = (
        "import os, sys; sys.stdout.reconfigure(errors='strict');"
        "from common.script import run_script; run_script(lambda: print(*os.listdir(sys.argv[1])))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=ROOT)
    assert printed == b"caf\xe9.png\n"


# Folders


@every_task
def test_a_folder_of_splits_is_not_taken_for_classes(task, tmp_path):
    source = STORED / task / ("data/videos/train" if task == "video_ssl" else "data")
    for name in ("train", "test", *["real"] * (task in ("deepfake", "video_ssl"))):
        shutil.copytree(source, tmp_path / "all" / name)
    with pytest.raises(UserError, match=r"holds the split\S+ test, train"):
        train(task, tmp_path / "all", tmp_path / "run")


@every_task
def test_what_has_no_label_or_leads_back_is_left_out_and_named(task, data, tmp_path, caplog):
    sample = samples_in(data)[0]
    (sample.parent / "up").symlink_to(data)
    if task in ("face", "relabel", "deepfake"):
        shutil.copy(sample, data / f"loose{sample.suffix}")
    train(task, data, tmp_path / "run", "--max-steps", 0)
    assert "up leads back" in caplog.text
    assert task in ("htr", "video_ssl") or f"loose{sample.suffix}" in caplog.text


@pytest.mark.slow
@every_task
def test_a_bad_output_ends_every_rank_with_one_message(task):
    flags = ["--checkpoint", STORED / task / "last.pt", "--data", STORED / task / "data"]
    output = run(f"{task}/evaluate.py", *flags, "--json", flags[1], ranks=2, succeeds=False)
    assert output.count("error: ") == 1


def test_a_spoilt_head_is_named_too(tmp_path):
    stored = torch.load(STORED / "face/last.pt")
    stored["head"]["centres"][0, 0] = math.nan
    torch.save(stored, head := tmp_path / "head.pt")
    with pytest.raises(UserError, match=r"head\.pt holds NaN or infinity in centres"):
        train("face", STORED / "face/data", tmp_path / "run", "--init-head", head)
