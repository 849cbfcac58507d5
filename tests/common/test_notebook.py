"""`Run` where the code has no source file, as in a notebook."""

import shutil

from tests.processes import ROOT, checkpoint, run_fresh, summary

CELLS = """
import sys
from dataclasses import dataclass

import torch
from common.config import load_config
from common.options import CommonConfig
from common.run import Run

@dataclass(frozen=True, kw_only=True)
class Config(CommonConfig):
    width: int = 3

def train(cfg):
    with Run(cfg) as run:
        loader = run.loader(torch.utils.data.TensorDataset(torch.arange(32.0).view(8, 4)))
        model = run.prepare(torch.nn.Linear(4, cfg.width))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        run.restore(model=model, optimizer=optimizer)
        for step in run.steps(loader):
            for (x,) in step.micro_batches():
                run.backward(model(x).square().mean())
            run.update(optimizer)

sys.argv = ["ipykernel_launcher.py", "-f", "kernel-1.json"]
train(Config(out="made", steps=4, max_steps=2, batch_size=4))
train(Config(out="made", steps=4, batch_size=4))
train(load_config(Config, args="--out parsed --steps 2 --batch-size 4 --width 5".split()))
assert load_config(Config).width == 3
"""


def test_a_config_without_a_source_file_trains_and_resumes(tmp_path):
    shutil.copytree(ROOT / "common", tmp_path / "common")
    output = run_fresh("-c", CELLS, cwd=tmp_path)
    assert "after step 2" in output and "Traceback" not in output
    assert (summary(tmp_path / "made")["status"], summary(tmp_path / "made")["step"]) == (
        "finished",
        4,
    )
    assert checkpoint(tmp_path / "parsed")["model"]["weight"].shape == (5, 4)
