"""Training a task on the pretend GPU, and counting one whole turn of its loop."""

import contextlib
import importlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from common.config import load_config
from common.data import StepLoader
from common.run import Run

from . import pretend_gpu


@dataclass
class Audit:
    cfg: Any
    device: torch.device = None
    batch: Any = None
    states: dict = field(default_factory=dict)
    counts: Counter = None
    waits: Counter = None
    slow: Counter = None
    not_repeatable: set = None
    peak_bytes: int = 0


def audit(task, ranks, scratch, *flags, whole=False):
    """The second step on the demo's data. A `whole` run goes on to validate and to save."""
    script = importlib.import_module(f"{task}.train")
    data = script.demo_data()
    given = ["--data", data["data"], "--val-data", *data["val_data"] * whole]
    given += ["--label-maps", data["label_maps"]] if "label_maps" in data else []
    given += ["--out", scratch / "run", "--workers", 0, "--max-steps", 4]
    given += ["--validate-every", 4, "--checkpoint-every", 4, *flags]
    found = Audit(load_config(script.Config, args=list(map(str, given))))
    steps, load, restore = Run.steps, StepLoader._load, Run.restore

    def counted_steps(run, loader):
        for step in steps(run, loader):
            if step.index == 1:
                gpu.clear()
            elif step.index == 2:
                found.counts, found.waits, found.slow = (
                    each.copy() for each in (gpu.counts, gpu.waits, gpu.slow)
                )
                if not whole:
                    raise _Counted
            yield step

    def load_once(loader, slots):
        found.batch = found.batch or load(loader, slots)[0]
        return found.batch, {}

    def restore_and_note(run, **parts):
        restore(run, **parts)
        found.device, found.states = run.device, {n: p.state_dict() for n, p in parts.items()}

    with (
        mock.patch.multiple(Run, steps=counted_steps, restore=restore_and_note),
        mock.patch.object(StepLoader, "_load", load_once),
        pretend_gpu(ranks) as gpu,
        contextlib.suppress(_Counted),
    ):
        script.train(found.cfg)
    found.not_repeatable, found.peak_bytes = gpu.not_repeatable, gpu.peak_bytes
    return found


def count_step(ranks, build):
    """The counts of a second step. `build` returns a function that takes so many steps."""
    with pretend_gpu(ranks) as gpu:
        take = build()
        take(1)
        gpu.clear()
        take(1)
    return gpu.counts


class _Counted(Exception):
    pass
