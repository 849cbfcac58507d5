"""A task's whole training step: its real train.py, against a plain loop."""

import contextlib
import dataclasses
import functools
import logging
import multiprocessing
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data._utils.pin_memory import pin_memory

import common.run
from common.logs import log
from common.workers import to_device

from .measure import Case, synchronize, watch_memory
from .plain_loop import PlainLoop, PlainSteps, Start, gradient_norm

STEPS_IN_A_CALL = {"cpu": 1, "cuda": 10}
_ENDLESS = 1_000_000


@dataclass(frozen=True)
class StepCase:
    """train.py runs in a process of its own, and repeats its first batch whenever it is told to."""

    task: str
    flags: Sequence[object]
    plain_loop: Callable[[Start], PlainLoop]
    repeats: int = 5
    authors_mix: bool = False

    def start(
        self,
        device: torch.device,
        scratch: Path,
        more: Sequence[str],
        fair: bool,
        both: bool = False,
    ) -> Case:
        """With `both`, the authors' way is timed too."""
        steps = STEPS_IN_A_CALL[device.type]
        # These do not validate, and log once in each call.
        flags = [*self.flags, *more, "--device", device.type, "--out", scratch / "run"]
        flags += ["--steps", _ENDLESS, "--checkpoint-every", _ENDLESS, "--log-every", steps]
        flags += ["--workers", 0, "--val-data"]
        context = multiprocessing.get_context("spawn")
        script, other_end = context.Pipe()
        arguments = (self.task, list(map(str, flags)), scratch / "start.pt", other_end)
        process = context.Process(target=_serve, args=arguments, daemon=True)
        process.start()
        other_end.close()
        is_exact = script.recv()
        start = torch.load(arguments[2], weights_only=False)
        start = dataclasses.replace(
            start, batch=_pinned(start.batch, device), authors_mix=self.authors_mix
        )
        plain = PlainSteps(self.plain_loop, dataclasses.replace(start, fair=fair))
        torch.backends.cudnn.benchmark = True
        unfair = dataclasses.replace(start, fair=False)
        authors = functools.cache(lambda: PlainSteps(self.plain_loop, unfair))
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

        sides = (lambda: plain.take(steps), lambda: ask(steps))
        case = Case(*sides, check, self.repeats, peaks_mb=peaks_mb, keeps_memory=True)
        return dataclasses.replace(case, authors=(lambda: authors().take(steps)) if both else None)


def _pinned(batch: Any, device: torch.device) -> Any:
    return pin_memory(batch) if device.type == "cuda" else batch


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
                self.first = [loss.item(), gradient_norm(self.networks["model"]) / scale]

        def steps(self, loader: Any, *_: Any) -> Iterator[common.run.Step]:
            with contextlib.closing(loader.steps(0, 1)) as batches:
                batch = to_device(next(batches)[0], torch.device("cpu"))
            states = {name: network.state_dict() for name, network in self.networks.items()}
            torch.save(
                Start(self.cfg, self.device, states, batch, self._precision.name), start_file
            )
            loader.steps = lambda start, stop: self._repeat(_pinned(batch, self.device))
            return super().steps(loader)

        def _repeat(self, batch: Any) -> Iterator[list[Any]]:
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
    sys.argv[1:] = flags
    common.run.Run = PacedRun  # type: ignore[misc]  # before train.py imports it
    runpy.run_module(f"{task}.train", run_name="__main__")
