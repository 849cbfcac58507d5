"""Every task's scripts on a pretend GPU that computes, under CUDA's autocast."""

import importlib
import json
import math

import pytest
import torch

from common.config import load_config, parse_flags

from .htr.conftest import random_texts, write_lines
from .htr.test_pages import ROWS, UNFOLDED
from .pretend_gpu import pretend_gpu
from .processes import TASKS, checkpoint, history, summary

pytestmark = pytest.mark.skipif(
    not torch.version.cuda or torch.cuda.is_available(), reason="needs torch for CUDA, and no GPU"
)
# A mask's draws depend on the device's own way with dropout.
WITHOUT_DROPOUT = {"face": "--backbone mobilefacenet", "deepfake": "--dropout 0 --map-dropout 0"}


def train(task, out, *flags):
    script = importlib.import_module(f"{task}.train")
    flags += ("--batch-size", 6, "--workers", 0, "--log-every", 1, "--steps", 3, "--out", out)
    script.train(load_config(script.Config, script.demo_data, list(map(str, flags))))
    return script.demo_data()


def call(task, name, *flags):
    script = importlib.import_module(f"{task}.{name}")
    getattr(script, name)(parse_flags(script.Options, list(map(str, flags))))


@pytest.mark.guard
@pytest.mark.parametrize("task", TASKS)
def test_the_first_float32_loss_is_the_cpus(task, tmp_path):
    flags = [
        *WITHOUT_DROPOUT.get(task, "").split(),
        "--precision",
        "fp32",
        "--max-steps",
        1,
        "--val-data",
    ]
    train(task, tmp_path / "cpu", *flags, "--device", "cpu")
    with pretend_gpu(computes=True, tf32=False):
        train(task, tmp_path / "gpu", *flags, "--device", "cuda")
    expected, actual = (history(tmp_path / name)[0]["loss"] for name in ("cpu", "gpu"))
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "precision", [pytest.param(p, marks=pytest.mark.slow) for p in ("fp32", "bf16", "fp16")]
)
@pytest.mark.parametrize("task", TASKS)
def test_it_trains_resumes_evaluates_and_predicts(task, precision, tmp_path):
    flags, last = ["--precision", precision, "--device", "cuda"], tmp_path / "checkpoints/last.pt"
    with pretend_gpu(computes=True):
        train(task, tmp_path, *flags, "--max-steps", 2)
        data = train(task, tmp_path, *flags)["val_data"][0]
        model = ["--checkpoint", last, "--device", "cuda", "--workers", 0]
        call(task, "evaluate", *model, "--data", data, "--json", tmp_path / "scores.json")
        sample = min(
            p
            for p in data.rglob("*")
            if p.suffix in (".jpg", ".png", ".mp4") and "flow" not in str(p)
        )
        more = ["--crop", "never"] * (task == "deepfake")
        call(task, "predict", sample, *model, *more, "--json", tmp_path / "rows.json")
    assert [row["step"] for row in history(tmp_path, "train")] == [1, 2, 3]
    assert summary(tmp_path)["status"] == "finished" and math.isfinite(
        summary(tmp_path)["last"]["loss"]
    )
    assert {type(each) for each in checkpoint(tmp_path)["model"].values()} == {torch.Tensor}
    assert json.loads((tmp_path / "scores.json").read_text())["count"] > 0
    assert len(json.loads((tmp_path / "rows.json").read_text())) == 1


def test_tf32_rounds_a_convolution_to_ten_bits():
    x = torch.full((1, 1, 1, 1), 1 + 2**-12)
    for tf32, expected in ((True, 1), (False, x.item())):
        with pretend_gpu(computes=True, tf32=tf32):
            assert (
                torch.conv2d(x.to("cuda"), torch.ones(1, 1, 1, 1, device="cuda")).item() == expected
            )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [ROWS, UNFOLDED], ids=["rows", "unfolded"])
def test_htr_s_page_models_train_on_lines_and_validate(recipe, tmp_path):
    lines = write_lines(tmp_path / "lines", random_texts(12, seed=0))
    with pretend_gpu(computes=True):
        train(
            "htr",
            tmp_path / "run",
            *recipe,
            "--data",
            lines,
            "--val-data",
            lines,
            "--anyway",
            "--device",
            "cuda",
        )
    assert math.isfinite(summary(tmp_path / "run")["last"]["loss"])
