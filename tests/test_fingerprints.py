"""A checkpoint from edited code does not pass for stock, and one from our own code always does."""

import importlib
import json
import re
import shutil
import zipfile

import pytest
import torch

from common.checkpoint import read_torch_file
from common.doubts import going_on
from common.errors import UserError
from common.runtime.fingerprint import KEY

from .copies import copy_of
from .processes import ROOT, TASKS, checkpoint, run
from .test_formats import STORED, train_as_stored
from .test_steps import train_demo

FLAGS = ("--steps", 4, "--batch-size", 6, "--workers", 0, "--val-data")
WARNING = "was saved by other code"
# None of these changes the name or the shape of a weight.
OTHER_ACTIVATION = {
    "face": (
        "model.py",
        "self.branch(x) + self.shortcut(x)",
        "self.branch(x).tanh() + self.shortcut(x)",
    ),
    "relabel": ("model.py", "nn.ReLU(", "nn.SiLU("),
    "htr": ("model.py", "hidden = elu(", "hidden = nn.functional.silu("),
    "deepfake": ("texture.py", "nn.ReLU(", "nn.SiLU("),
    "video_ssl": ("model.py", "BatchNorm3d(width), nn.ReLU(", "BatchNorm3d(width), nn.SiLU("),
}


def load(task, path):
    return importlib.import_module(f"{task}.weights").load_model(path)


def export(folder, last, out, **options):
    return run(folder / "export.py", "--checkpoint", last, "--out", out, **options)


@pytest.mark.parametrize(
    "task", [pytest.param(t, marks=[pytest.mark.guard] * (t != "relabel")) for t in TASKS]
)
def test_every_way_of_loading_an_edited_networks_file_is_refused_or_for_training_warns(
    task, tmp_path
):
    mine, out = copy_of(task, tmp_path, OTHER_ACTIVATION[task]), tmp_path / "run"
    last, net = out / "checkpoints/last.pt", tmp_path / "net.safetensors"
    run(mine / "train.py", *FLAGS, "--out", out, "--max-steps", 2)
    assert WARNING not in export(mine, last, net)
    for path, folder in ((last, "mine"), (net, task)):
        with pytest.raises(UserError, match=f"{path.name} {WARNING}.* the scripts of {folder}"):
            load(task, path)
    load_predictor = importlib.import_module(f"{task}.predict").load_predictor
    with pytest.raises(UserError, match=WARNING):
        load_predictor(last)
    load_predictor(last, anyway=True)
    stock = ROOT / task / "train.py"
    assert WARNING in run(stock, *FLAGS, "--init", last, "--max-steps", 0, "--out", tmp_path / "a")
    assert WARNING in run(stock, *FLAGS, "--resume", last, "--out", tmp_path / "b")
    assert WARNING not in run(mine / "train.py", *FLAGS, "--out", out)


@pytest.mark.parametrize("name", ["mine", "exp/lr0.1"])
def test_the_warnings_advice_works_after_the_copy_is_gone(name, tmp_path):
    shutil.copytree(ROOT / "common", tmp_path / "common")
    mine = copy_of("relabel", tmp_path, OTHER_ACTIVATION["relabel"], name=name)
    last, net = tmp_path / "run/checkpoints/last.pt", tmp_path / "net.safetensors"
    run(mine / "train.py", *FLAGS, "--out", tmp_path / "run")
    shutil.rmtree(mine)
    said = export(ROOT / "relabel", last, net, succeeds=False)
    archive, folder = re.search(r"The (\S+) in its run folder.* use (\S+) there", said).groups()
    zipfile.ZipFile(tmp_path / "run" / archive).extractall(tmp_path / "then")
    assert WARNING not in export(tmp_path / "then" / folder, last, tmp_path / "again.safetensors")


@pytest.mark.parametrize("task", TASKS)
def test_our_own_files_load_in_silence(task, tmp_path, caplog):
    flags = ["--device", "cpu", "--precision", "bf16", "--ema", 0.5]
    train_demo(task, *flags, out=tmp_path, steps=1)
    assert checkpoint(tmp_path)[KEY]["output"]
    load(task, tmp_path / "checkpoints/last.pt")
    assert WARNING not in caplog.text and "fingerprint" not in caplog.text


@pytest.mark.parametrize("task", TASKS)
def test_the_fingerprints_of_0_3_0_still_match(task, tmp_path, caplog):
    """If a correction must change a network's output, raise the fingerprint's version."""
    stored = torch.load(STORED / task / "last.pt", weights_only=True)
    saved = json.loads((STORED / "fingerprints.json").read_text())[task]
    torch.save(stored | {KEY: saved}, tmp_path / "same.pt")
    torch.save(stored | {KEY: saved | {"output": saved["output"][::-1]}}, tmp_path / "other.pt")
    load(task, tmp_path / "same.pt")
    assert WARNING not in caplog.text
    with pytest.raises(UserError, match=WARNING):
        load(task, tmp_path / "other.pt")


def test_a_stored_exports_fingerprint_tells_stock_code_from_other(monkeypatch, caplog):
    stored = STORED / "htr/export.safetensors"
    assert read_torch_file(stored)[KEY]["output"]
    load("htr", stored)
    assert WARNING not in caplog.text
    monkeypatch.setattr("htr.model.elu", torch.nn.functional.silu)
    with going_on(True):
        load("htr", stored)
    assert WARNING in caplog.text


def test_taking_it_changes_nothing_in_training(tmp_path):
    for name, every in [("often", 1), ("never", 100)]:
        flags = ["--max-steps", 3, "--checkpoint-every", every, "--workers", 0]
        train_as_stored("face", tmp_path / name, *flags)
    often, never = checkpoint(tmp_path / "often"), checkpoint(tmp_path / "never")
    torch.testing.assert_close(often["model"], never["model"], rtol=0, atol=0)
