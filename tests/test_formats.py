"""Files of format version 1, kept as they were written. Never write them again."""

import importlib
import json
import shutil

import numpy as np
import pytest
import torch

from common.config import load_config
from common.errors import UserError
from relabel.formats.label_maps import open_label_maps

from .processes import ROOT, TASKS, checkpoint, history

STORED = ROOT / "tests/formats/v1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def train_as_stored(task, out, *more):
    script, flags = importlib.import_module(f"{task}.train"), EXPECTED[task]["flags"]
    flags = [flag.replace("STORED", str(STORED)) for flag in flags]
    script.train(load_config(script.Config, args=[*flags, "--out", str(out), *map(str, more)]))


def resume(task, stored, out):
    train_as_stored(task, out, "--resume", stored, "--max-steps", 32)


def project_as_version_1(self, features):
    """Its shared head took RGB and flow as one batch, which was wrong and has been corrected."""
    rows = torch.nn.functional.normalize(self.heads[0](features.flatten(0, -2)))
    return rows.unflatten(0, features.shape[:-1])


def distance(one, other):
    """Between two checkpoints' kernels. It depends on the optimizer's stored state."""
    kernels = [name for name, value in one["model"].items() if value.ndim >= 4]
    return float(sum((one["model"][n] - other["model"][n]).square().sum() for n in kernels) ** 0.5)


@pytest.mark.parametrize("task", TASKS)
def test_a_stored_network_gives_the_outputs_that_it_gave(task):
    model = importlib.import_module(f"{task}.weights").load_model(STORED / task / "last.pt")
    shape = EXPECTED[task]["input_shape"]
    outputs = model(torch.arange(np.prod(shape)).view(shape).sin().abs()).flatten()[:16]
    assert outputs.tolist() == pytest.approx(EXPECTED[task]["outputs"], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("task", TASKS)
def test_a_stored_run_continues_as_it_did(task, tmp_path, monkeypatch):
    monkeypatch.setattr("video_ssl.model.ClusterNetwork.project", project_as_version_1)
    resume(task, STORED / task / "last.pt", tmp_path)
    rows = history(tmp_path, "train")
    assert [row["step"] for row in rows] == [31, 32]
    losses = [row["loss"] for row in rows]
    assert losses == pytest.approx(EXPECTED[task]["losses"], rel=0.01, abs=1e-4)
    moved = distance(torch.load(STORED / task / "last.pt"), checkpoint(tmp_path))
    assert moved == pytest.approx(EXPECTED[task]["distance"], rel=0.01)


@pytest.mark.parametrize("task", TASKS)
def test_a_newer_checkpoint_asks_for_an_update(task, tmp_path):
    stored = torch.load(STORED / task / "last.pt", weights_only=True)
    torch.save(stored | {"format_version": 2}, newer := tmp_path / "newer.pt")
    message = r"newer\.pt has format version 2.*Update vision-recipes"
    with pytest.raises(UserError, match=message):
        importlib.import_module(f"{task}.weights").load_model(newer)
    with pytest.raises(UserError, match=message):
        resume(task, newer, tmp_path / "run")


def test_stored_maps_open_and_newer_ones_ask_for_an_update(tmp_path):
    maps = open_label_maps(STORED / "relabel/maps")
    assert maps.classes == ["cross", "disc"]
    expected = torch.arange(2 * 2 * 3).view(2, 2, 3) + 3.0
    assert torch.equal(maps.lookup("disc/1.png")[0], expected)

    manifest = shutil.copytree(STORED / "relabel/maps", tmp_path / "maps") / "label_maps.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match=r"version 2.*Update vision-recipes"):
        open_label_maps(manifest.parent)
