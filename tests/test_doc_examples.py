"""Every Python example in the docs runs, in a folder that holds the files which it names."""

import importlib
import math
import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from common.config import config_from_recipe
from common.formats.images import write_image
from common.formats.videos import write_video
from common.options import CommonConfig
from common.run import Run
from common.scripts.options import ExportOptions
from face import heads
from face.options import Config

from .installing import installed, wheel  # noqa: F401
from .processes import ROOT, TASKS, run_command
from .test_predictors import PIXELS, stored
from .test_readmes import PAGES


def _examples():
    for page in PAGES:
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
            is_slow = "onnxruntime" in code or "vision_recipes" in code
            name = f"{page.relative_to(ROOT)}-{number}"
            yield pytest.param(page, code, id=name, marks=[pytest.mark.slow] * is_slow)


class _Loop(CommonConfig):
    TASK = "example"


def write_named_files(code, task, folder):
    for name in ("best.pt", "last.pt"):
        shutil.copy(stored(task), folder / name)
    size = {"face": 112, "deepfake": 64}.get(task, 90)  # those two take such a size for a crop
    for name in re.findall(r'"(\w+\.(?:jpg|png))"', code):
        write_image(folder / name, np.resize(PIXELS, (size, size, 3)))
    for name in re.findall(r'"(\w+\.mp4)"', code):
        write_video(folder / name, PIXELS)
    for name in re.findall(r'"(\w+)\.onnx"', code):
        script = importlib.import_module(f"{name}.export")
        options = getattr(script, "Options", ExportOptions)
        script.export(options(checkpoint=stored(name), out=folder / f"{name}.onnx"))


@pytest.mark.parametrize(("page", "code"), list(_examples()))
def test_the_example_runs(page, code, tmp_path, monkeypatch, request):
    write_named_files(code, page.parent.name if page.parent.name in TASKS else "face", tmp_path)
    monkeypatch.chdir(tmp_path)
    samples = torch.utils.data.TensorDataset(torch.randn(8, 3), torch.arange(8) % 2)
    cfg = _Loop(out=tmp_path / "run", steps=2, batch_size=4, device="cpu", val_fraction=0.5)
    if "vision_recipes" in code:
        command, _ = request.getfixturevalue("installed")
        run_command([command.with_name("python"), "-c", code], cwd=tmp_path)
    elif code.startswith("base = "):
        (tmp_path / "configs").symlink_to(ROOT / "face/configs")
        (tmp_path / "recipe.py").write_text(code)
        assert config_from_recipe(Config, tmp_path / "recipe.py").data
    elif code.startswith("for step in run.steps("):
        with Run(cfg) as run:
            run.restore(model=torch.nn.Linear(3, 2))
            exec(
                code,
                {"run": run, "labelled": run.loader(samples), "unlabelled": run.loader(samples)},
            )
            assert run.step == 2
    else:  # what the text around an excerpt leaves to the reader
        names = {"torch": torch, "F": F, "math": math, "Tensor": torch.Tensor, "Run": Run}
        names |= {"Margin": heads.Margin, "MARGINS": {}, "cfg": cfg, "dataset": samples}
        names |= {"build_model": lambda: torch.nn.Linear(3, 2), "validate": lambda _: {"loss": 1.0}}
        exec(code, names)
