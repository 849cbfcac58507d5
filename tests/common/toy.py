"""The smallest task that uses `Run`, with faults that tests can switch on."""

import os
import signal
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from common.config import load_config
from common.distributed import rank
from common.errors import UnreadableSample, require
from common.options import CommonConfig
from common.run import Run
from common.schedules import cosine, set_lr
from common.script import run_script


@dataclass(frozen=True, kw_only=True)
class Config(CommonConfig):
    TASK = "toy"
    METRICS: ClassVar = {"loss": "min", "score": "max"}
    FREE_ON_RESUME = CommonConfig.FREE_ON_RESUME | {"nan_at", "signal_at", "fail_at", "size"}

    epochs: int = 3
    size: int = 100
    plain: bool = False
    """No BN and no dropout, so that the result does not depend on how the batch is cut."""
    broken: tuple[int, ...] = ()
    scores: tuple[float, ...] = (0.0,)
    nan_at: int = -1
    signal_at: int = -1
    fail_at: int = -1


class Points:
    def __init__(self, size, broken=()):
        self.size, self.broken, self.fingerprint = size, broken, f"{size} points"

    def __len__(self):
        return self.size

    def load(self, draw):
        if draw.sample in self.broken:
            raise UnreadableSample(f"point{draw.sample} is damaged.")
        point = np.sin(draw.sample * np.arange(1, 5)) + 0.1 * draw.rng.normal(size=4)
        return point.astype(np.float32), draw.sample % 3


def train(cfg):
    with Run(cfg) as run:
        loader = run.loader(Points(cfg.size, cfg.broken))
        noisy = [] if cfg.plain else [nn.BatchNorm1d(16), nn.Dropout(0.2)]
        model = run.prepare(nn.Sequential(nn.Linear(4, 16), *noisy, nn.ReLU(), nn.Linear(16, 3)))
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        schedule = cosine(cfg.lr, run.total_steps(loader))
        run.restore(model=model, optimizer=optimizer)
        run.attach(classes=["a", "b", "c"])
        last_rank = rank() == int(os.environ.get("WORLD_SIZE", "1")) - 1
        for step in run.steps(loader):
            set_lr(optimizer, schedule(step.index))
            require(not (last_rank and step.index == cfg.fail_at), "point7 is cursed. Remove it.")
            if last_rank and step.index == cfg.signal_at:
                os.kill(os.getpid(), signal.SIGTERM)
            for points, labels in step.micro_batches():
                with run.autocast():
                    loss = F.cross_entropy(model(points), labels)
                run.backward(loss * (np.nan if last_rank and step.index == cfg.nan_at else 1))
                run.log(loss=loss)
            run.update(optimizer)
            if step.validates:
                with run.evaluating(model):
                    loss = model(torch.ones(1, 4, device=run.device)).square().mean()
                run.report({"loss": float(loss), "score": cfg.scores[step.epoch % len(cfg.scores)]})


if __name__ == "__main__":
    run_script(lambda: train(load_config(Config)))
