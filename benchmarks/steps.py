"""A task's whole training step: its real train.py, against a plain loop."""

import logging
import multiprocessing
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import common.run
from common.logs import log
from common.seeds import Stream, seed_globals
from common.workers import to_device

from .measure import Case, synchronize, watch_memory

_ENDLESS = 1_000_000


class Start(NamedTuple):
    """What train.py has before its first step."""

    states: dict[str, dict[str, Tensor]]
    batch: Any


class PlainLoop(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    metrics: Callable[[], dict[str, Tensor]]
    """Takes the batch from the CPU through the model. The loss is under "loss"."""
    after_update: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class StepCase:
    """train.py runs in a process of its own, and repeats its first batch whenever it is told to."""

    task: str
    flags: Sequence[object]
    plain_loop: Callable[[Start], PlainLoop]
    repeats: int = 3
    steps: int = 1
    """How many make one timed call."""

    def start(self, device: torch.device, scratch: Path, more_flags: Sequence[str]) -> Case:
        steps = self.steps * (1 if device.type == "cpu" else 5)
        # These do not validate, and log once in each call.
        flags = [*self.flags, *more_flags, "--device", device.type, "--out", scratch / "run"]
        flags += ["--steps", _ENDLESS, "--checkpoint-every", _ENDLESS, "--log-every", steps]
        flags += ["--workers", 0, "--val-data"]
        context = multiprocessing.get_context("spawn")
        script, other_end = context.Pipe()
        arguments = (self.task, list(map(str, flags)), scratch / "start.pt", other_end)
        process = context.Process(target=_serve, args=arguments, daemon=True)
        process.start()
        other_end.close()
        is_exact = script.recv()
        plain = _PlainSteps(self.plain_loop(torch.load(arguments[2], weights_only=False)), steps)
        torch.backends.cudnn.benchmark = True
        plain_peak_mb = watch_memory(device)

        def ask(request: int | None) -> Any:
            script.send(request)
            return script.recv()

        def check(expected: tuple[float, float], actual: tuple[float, float]) -> None:
            """The first loss and gradient. Half precision and compiled dropout change them."""
            tolerances = (1e-3, 0.05) if is_exact else (0.1, 0.5)
            for want, got, tolerance in zip(expected, actual, tolerances, strict=True):
                assert abs(got - want) <= tolerance * want, (expected, actual)

        def peaks_mb() -> tuple[float, float]:
            peaks = plain_peak_mb(), ask(None)
            process.join()  # it writes into the scratch folder as it ends
            return peaks

        return Case(plain, lambda: ask(steps), check, self.repeats, peaks_mb=peaks_mb)


class _PlainSteps:
    """Eager float32 steps, which read each metric as soon as it is computed."""

    def __init__(self, loop: PlainLoop, steps: int) -> None:
        self.loop, self.steps, self.done = loop, steps, 0

    def __call__(self) -> tuple[float, float]:
        model, optimizer, metrics, after_update = self.loop
        for _ in range(self.steps):
            seed_globals(0, Stream.STEP, self.done, 0)
            optimizer.zero_grad()
            computed = metrics()
            values = {name: value.item() for name, value in computed.items()}
            computed["loss"].backward()
            if not self.done:
                self.first = values["loss"], _gradient_norm(model)
            optimizer.step()
            after_update()
            self.done += 1
        return self.first


def _gradient_norm(model: nn.Module) -> float:
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return float(torch.nn.utils.get_total_norm(gradients))


def _serve(task: str, flags: list[str], start_file: Path, orders: Connection) -> None:
    """Run train.py as it is, but for its loader, which waits for orders."""

    class PacedRun(common.run.Run):
        def restore(self, **parts: Any) -> None:
            super().restore(**parts)
            self.networks = {n: part for n, part in parts.items() if isinstance(part, nn.Module)}
            self.first: list[float] = []

        def backward(self, loss: Tensor) -> None:
            super().backward(loss)
            if not self.first:
                scale = self._updater.state_dict().get("scale", 1)
                self.first = [loss.item(), _gradient_norm(self.networks["model"]) / scale]

        def steps(self, loader: Any) -> Iterator[common.run.Step]:
            (batch,) = next(loader.steps(0, 1))
            batch = to_device(batch, torch.device("cpu"))
            states = {name: network.state_dict() for name, network in self.networks.items()}
            torch.save(Start(states, batch), start_file)
            loader.steps = lambda start, stop: self._repeat(batch)
            return super().steps(loader)

        def _repeat(self, batch: Any) -> Iterator[list[Any]]:
            if self.device.type == "cuda":
                batch = torch.utils.data._utils.pin_memory.pin_memory(batch)
            peak_mb = watch_memory(self.device)
            is_float32 = self._precision.name == "fp32" and self.device.type == "cpu"
            orders.send(is_float32 and not self.cfg.compile)
            while steps := orders.recv():
                for _ in range(steps):
                    yield [to_device(batch, self.device)]
                synchronize(self.device)
                orders.send(self.first)
            orders.send(peak_mb())
            sys.exit()

    log.setLevel(logging.ERROR)
    common.run.Run = PacedRun  # type: ignore[misc]
    sys.argv[1:] = flags
    runpy.run_module(f"{task}.train", run_name="__main__")
