"""Programs that were written against a release keep working, and what it stored opens."""

import importlib
import io
import json
import subprocess
import tarfile
from pathlib import Path

import pytest
import torch

from common.options import CommonConfig
from deepfake.options import Config as DeepfakeConfig
from tests.processes import ROOT, TASKS, assert_same_bits, checkpoint, history, run, summary
from video_ssl.views import VIEWS

from .surface import broken_calls, flags_of, parameters_of, resolve

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))
LAST_RELEASE = Path(__file__).with_name("8bd8770.txt")
# Defaults that gave wrong results. A call that states the value means what it did.
CORRECTED = {"4a3c4e6": {"video_ssl.evaluate:Options": ["fold"]}}
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)


def pinned(release, kind):
    rows = map(json.loads, release.read_text().splitlines())
    found = {name: details for its_kind, name, details in rows if its_kind == kind}
    assert found
    return found


@every_release
def test_every_public_name_takes_the_calls_that_it_took(release):
    faults = {}
    for name, before in pinned(release, "name").items():
        try:
            now = parameters_of(resolve(name))
        except (ImportError, AttributeError):
            faults[name] = "is gone"
            continue
        if before is not None and (broken := ["all"] if now is None else broken_calls(before, now)):
            faults[name] = broken
    assert faults == CORRECTED.get(release.stem, {})


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda a, b=1, d=0, *, c=2, e=3: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (lambda b, a=1, *, c=2: 0, ["a", "b"]),
        (lambda a, b=2, *, c=2: 0, ["b"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
        (lambda a, b=1, *, see=2: 0, ["c"]),
        (lambda a, b=1, *, c=2, d: 0, ["d"]),
    ],
)
def test_that_check_tells_a_break_from_an_addition(now, broken):
    before = parameters_of(lambda a, b=1, *, c=2: 0)
    assert broken_calls(before, parameters_of(now)) == broken


@every_release
def test_every_flag_choice_and_recipe_is_still_there(release):
    for script, flags in pinned(release, "flags").items():
        unlisted = set(flags) - set(flags_of(script))
        if script == "deepfake/train.py":  # --backbone is free text now, so try its former choices
            for choice in [each for each in unlisted if each.startswith("--backbone ")]:
                assert DeepfakeConfig(backbone=choice.split()[1]).input_size
                unlisted.remove(choice)
        if script.startswith("video_ssl/"):  # --modality takes any view's name now
            unlisted -= {f"--modality {name}" for name in VIEWS}
        assert not unlisted, script
    assert [name for name in pinned(release, "recipe") if not (ROOT / name).is_file()] == []


def unpack(release, folder, *paths):
    archive = subprocess.run(
        ["git", "archive", release.stem, *paths], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {release.stem}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


@pytest.mark.guard
@every_release
@pytest.mark.parametrize("task", TASKS)
def test_a_copy_of_a_released_task_trains_and_resumes_on_todays_common(release, task, tmp_path):
    unpack(release, tmp_path, task)
    (tmp_path / task).rename(tmp_path / "mine")
    (tmp_path / "common").symlink_to(ROOT / "common")
    flags = ["mine/train.py", "--steps", 4, "--batch-size", 6, "--out"]
    run(*flags, "straight", ranks=3, cwd=tmp_path)
    run(*flags, "resumed", "--max-steps", 2, ranks=3, cwd=tmp_path)
    run(*flags, "resumed", ranks=3, cwd=tmp_path)
    assert summary(tmp_path / "resumed")["status"] == "finished"
    assert summary(tmp_path / "resumed")["last"]["loss"] > 0  # it was validated
    resumed, straight = checkpoint(tmp_path / "resumed"), checkpoint(tmp_path / "straight")
    assert_same_bits(resumed, straight, "model", "optimizer")
    last = "resumed/checkpoints/last.pt"
    run("mine/export.py", "--checkpoint", last, "--out", "net.safetensors", cwd=tmp_path)


@pytest.mark.guard
@every_release
@pytest.mark.parametrize("recipe", ["demo", "small"])
@pytest.mark.parametrize("task", TASKS)
def test_a_released_run_continues_under_its_command_and_its_export_loads(
    release, task, recipe, tmp_path
):
    unpack(release, old := tmp_path / "release", task, "common")
    out, export = tmp_path / "run", tmp_path / "net.safetensors"
    data = ROOT / "tests/formats/v1" / task / "data"
    flags = [f"{task}/train.py", "--cfg", f"{task}/configs/{recipe}.py", "--out", out]
    flags += [
        "--steps",
        4,
        "--batch-size",
        4,
        "--log-every",
        1,
        *["--data", data] * (recipe != "demo"),
    ]
    flags += ["--skip-too-long"] * (task == "htr")  # small.py reads these pages as lines
    run(*flags, "--max-steps", 2, cwd=old)
    before, rows = checkpoint(out), history(out, "train")
    last = out / "checkpoints/last.pt"
    run(f"{task}/export.py", "--checkpoint", last, "--out", export, cwd=old)
    load = importlib.import_module(f"{task}.weights").load_model
    torch.testing.assert_close(load(export).state_dict(), load(last).state_dict(), rtol=0, atol=0)

    run(*flags)
    assert summary(out)["status"] == "finished"
    assert history(out, "train")[:2] == rows and len(history(out, "train")) == 4
    after = checkpoint(out)["config"]
    changed = {name for name, value in before["config"].items() if after[name] != value}
    assert changed <= CommonConfig.FREE_ON_RESUME  # paths, and how often it logs and saves
    assert "loss" in run("tools/compare.py", out, "--plot", tmp_path / "compare.png")


# Without colour changes, which that release rounded to bytes after each one.
OTHER_PATHS = {
    "face": "--sample-rate 0.5 --focal-gamma 2 --shift 0.1 --ema 0.5 --lr 0.0001",
    "relabel": "--cutmix 1 --cutmix-off-epochs 0 --mixup 0.5 --own-label 0.2 --clip-norm 1 "
    "--color-jitter 0",
    "htr": "--warp 2",
    "deepfake": "--agda mix --augmentation dfdc",
    "video_ssl": "--queue-length 12 --queue-epoch 0 --learn-prototypes --spread-weight 1 "
    "--color-jitter 0 --grey 0 --blur 0",
}


@pytest.mark.guard
@pytest.mark.parametrize("task", TASKS)
def test_a_command_trains_as_it_did_in_the_last_release(task, tmp_path):
    unpack(LAST_RELEASE, old := tmp_path / "release", task, "common")
    flags = [f"{task}/train.py", *OTHER_PATHS[task].split(), "--max-steps", 3, "--batch-size", 12]
    flags += ["--log-every", 1, "--workers", 0, "--val-data", "--out"]
    run(*flags, tmp_path / "then", ranks=3, cwd=old)
    run(*flags, tmp_path / "now", ranks=3)
    then, now = ([row | {"split": 0} for row in history(tmp_path / n)] for n in ("then", "now"))
    assert len(now) == 3 and now == [pytest.approx(row, rel=1e-4) for row in then]
