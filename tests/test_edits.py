"""An edit in a copied folder takes effect."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from .processes import ROOT, TASKS, checkpoint, run

FLAGS = ("--steps", 2, "--batch-size", 6, "--workers", 0, "--val-data")


def copy_of(task, folder, *edits):
    """`mine`, with each (file, old, new) applied to exactly one place."""
    shutil.copytree(ROOT / task, folder / "mine", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "common").symlink_to(ROOT / "common")
    for name, old, new in edits:
        text = (folder / "mine" / name).read_text()
        assert text.count(old) == 1, (name, old)
        (folder / "mine" / name).write_text(text.replace(old, new))


def train(script, out, *flags, **options):
    output = run(script, *FLAGS, *flags, "--out", out, **options)
    return checkpoint(out), output


def readme_edit(task):
    section = (ROOT / task / "README.md").read_text().partition("## Change it")[2]
    name, lines = re.search(r"```diff\n--- (\S+)\n(.*?)```", section, re.S).groups()
    old, new = ("".join(re.findall(rf"(?m)^[{sign} ](.*\n)", lines)) for sign in "-+")
    return name, old, new


@pytest.mark.parametrize(
    "task", [pytest.param(t, marks=[pytest.mark.slow] * (t in ("htr", "video_ssl"))) for t in TASKS]
)
def test_the_readmes_edit_of_the_formula_gives_other_weights(task, tmp_path):
    copy_of(task, tmp_path)
    unedited, _ = train(tmp_path / "mine/train.py", tmp_path / "unedited")
    copy_of(task, tmp_path / "then", readme_edit(task))
    edited, _ = train(tmp_path / "then/mine/train.py", tmp_path / "edited")
    kernels = [name for name, value in edited["model"].items() if value.ndim >= 4]
    assert any((edited["model"][n] - unedited["model"][n]).abs().max() > 1e-5 for n in kernels)


CONVOLUTION = "nn.Conv2d({0}, {0}, 5, padding=2)"
STOCK_LAYERS = {
    "face": ("backbones.py", "        dropout=", f"        mine={CONVOLUTION.format('width')},\n"),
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
        "backbones.py",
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


LAST_LINE = "return self.scale * torch.where(hard, cosines * (self.t + cosines), cosines)"


def test_the_fast_head_runs_the_margin_that_it_stands_in_for(tmp_path):
    copy_of("face", tmp_path, ("heads.py", LAST_LINE, "raise SystemExit('It was run.')"))
    output = run(tmp_path / "mine/train.py", *FLAGS, "--out", tmp_path / "run", succeeds=False)
    assert "It was run." in output


@pytest.mark.parametrize(
    ("old", "new", "notice"),
    [
        (LAST_LINE, LAST_LINE, None),
        ("(self.t + cosines)", "(self.t + cosines.detach())", "runs as it is written"),
        ("(self.t + cosines)", "(self.t**2 + cosines)", "runs as it is written"),
        ('reduction="none")', 'reduction="none", label_smoothing=0.1)', "so PlainHead runs"),
    ],
    ids=["unedited", "only the gradient", "only once t has grown", "the plain head's loss"],
)
def test_an_edited_head_trains_as_its_plain_formula_and_the_log_says_so(tmp_path, old, new, notice):
    copy_of("face", tmp_path, ("heads.py", old, new))
    fast, output = train(tmp_path / "mine/train.py", tmp_path / "fast", "--lr", 1e-3)
    plain, _ = train(tmp_path / "mine/train.py", tmp_path / "plain", "--lr", 1e-3, "--no-sharded")
    ours, expected = (
        torch.cat([s["momentum_buffer"].flatten() for s in each["optimizer"]["state"].values()])
        for each in (fast, plain)
    )
    assert (ours - expected).norm() < 1e-3 * expected.norm()
    assert re.findall("runs as it is written|so PlainHead runs", output) == [notice] * bool(notice)
