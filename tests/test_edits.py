"""An edit in a copied folder takes effect."""

import re

import pytest
from safetensors.torch import load_file

from .copies import copy_of, readme_edits
from .processes import TASKS, checkpoint, run

FLAGS = ("--steps", 2, "--batch-size", 6, "--workers", 0, "--val-data")


def train(script, out, *flags, **options):
    output = run(script, *FLAGS, *flags, "--out", out, **options)
    return checkpoint(out), output


@pytest.mark.parametrize(
    "task", [pytest.param(t, marks=[pytest.mark.slow] * (t in ("htr", "video_ssl"))) for t in TASKS]
)
def test_the_readmes_edit_of_the_formula_gives_other_weights(task, tmp_path):
    copy_of(task, tmp_path)
    unedited, _ = train(tmp_path / "mine/train.py", tmp_path / "unedited")
    copy_of(task, tmp_path / "then", *readme_edits(task)[0])
    edited, _ = train(tmp_path / "then/mine/train.py", tmp_path / "edited")
    kernels = [name for name, value in edited["model"].items() if value.ndim >= 4]
    assert any((edited["model"][n] - unedited["model"][n]).abs().max() > 1e-5 for n in kernels)


CONVOLUTION = "nn.Conv2d({0}, {0}, 5, padding=2)"
STOCK_LAYERS = {
    "face": ("model.py", "        dropout=", f"        mine={CONVOLUTION.format('width')},\n"),
    "relabel": (
        "model.py",
        "            avgpool=",
        f"            mine={CONVOLUTION.format(64)},\n",
    ),
    "htr": (
        "model.py",
        "        self.output = ",
        f"        self.body.add_module('mine', {CONVOLUTION.format('self.channels')})\n",
    ),
    "deepfake": (
        "model.py",
        "        self.project_texture = ",
        f"        self.texture.norm = nn.Sequential(self.texture.norm, "
        f"{CONVOLUTION.format('maps * channels')})\n",
    ),
    "video_ssl": (
        "model.py",
        "        self.pooling, self.grid, ",
        "        self.body.add_module('mine', nn.Conv3d(width, width, 1))\n",
    ),
}


@pytest.mark.parametrize(
    "task", [pytest.param(t, marks=[pytest.mark.slow] * (t in ("htr", "video_ssl"))) for t in TASKS]
)
@pytest.mark.parametrize("ending", ["safetensors", pytest.param("onnx", marks=pytest.mark.slow)])
def test_a_stock_layer_in_the_network_trains_and_exports(task, ending, tmp_path):
    name, before, line = STOCK_LAYERS[task]
    copy_of(task, tmp_path, (name, before, line + before))
    trained, _ = train(tmp_path / "mine/train.py", tmp_path / "run")
    mine = [key for key in trained["model"] if re.search(r"(mine|texture\.norm\.1)\.weight", key)]
    slots = [s for each in trained["optimizer"]["state"].values() for s in each.values()]
    assert mine and any(s.shape == trained["model"][mine[0]].shape and s.any() for s in slots)

    last, out = tmp_path / "run/checkpoints/last.pt", tmp_path / f"net.{ending}"
    output = run(tmp_path / "mine/export.py", "--checkpoint", last, "--out", out)
    if ending == "onnx":
        assert "onnxruntime is off by" in output
    else:
        assert any(mine[0].endswith(key) for key in load_file(out))
