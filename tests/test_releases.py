"""The runs and exports of every release open and continue."""

import importlib
import io
import subprocess
import tarfile

import pytest
import torch

from common.options import CommonConfig

from .processes import ROOT, TASKS, checkpoint, history, run, summary

RELEASES = ("4a3c4e6", "8bd8770", "383a8c7")
every_release = pytest.mark.parametrize("release", RELEASES)


def unpack(release, folder, *paths):
    archive = subprocess.run(["git", "archive", release, *paths], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {release}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    for reader in folder.glob("common/**/videos.py"):  # today's PyAV has dropped this argument
        reader.write_text(reader.read_text().replace('metadata_errors="ignore",', ""))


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


OTHER_PATHS = {
    "face": "--sample-rate 0.5 --focal-gamma 2 --shift 0.1 --ema 0.5 --lr 0.0001",
    "relabel": "--cutmix 1 --cutmix-off-epochs 0 --mixup 0.5 --own-label 0.2 --clip-norm 1",
    "htr": "--warp 2",
    "deepfake": "--agda mix --augmentation dfdc",
    "video_ssl": "--queue-length 12 --queue-epoch 0 --learn-prototypes --spread-weight 1 "
    "--color-jitter 0.8 --grey 0.3 --blur 0.5",
}


@pytest.mark.guard
@pytest.mark.parametrize("task", TASKS)
def test_a_command_trains_as_it_did_in_the_last_release(task, tmp_path):
    unpack(RELEASES[-1], old := tmp_path / "release", task, "common")
    flags = [f"{task}/train.py", *OTHER_PATHS[task].split(), "--max-steps", 3, "--batch-size", 12]
    flags += ["--precision", "fp32", "--log-every", 1, "--workers", 0, "--val-data", "--out"]
    run(*flags, tmp_path / "then", ranks=3, cwd=old)
    run(*flags, tmp_path / "now", ranks=3)
    then, now = ([row | {"split": 0} for row in history(tmp_path / n)] for n in ("then", "now"))
    assert len(now) == 3 and now == [pytest.approx(row, rel=1e-4) for row in then]
