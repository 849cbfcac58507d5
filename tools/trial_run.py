"""The doctor's look at a recipe: a `Run` that times the loader and the step, and keeps nothing."""

import contextlib
import copy
import dataclasses
import math
import os
import resource
import tempfile
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common import distributed
from common.data import StepLoader, zip_steps
from common.options import CommonConfig
from common.precision import Precision
from common.run import Run, Step
from common.runtime.updates import replicated_parameters
from common.seeds import Stream, seed_globals
from common.workers import default_workers

from .machines import Findings, check_machines, time_when_idle

_SECONDS = 15
"""For each of the loader and the step, unless they get through `_ENOUGH_STEPS` sooner."""
_ENOUGH_STEPS, _WARM_UP_STEPS = 200, 3
_FP16_SCALE = 1024


class TrialRun(Run):
    def __init__(self, cfg: CommonConfig) -> None:
        self._scratch, self._findings = tempfile.TemporaryDirectory(prefix="doctor"), Findings()
        self._real_out, self._parts = cfg.out, list[Any]()
        self._all_losses: list[Tensor] = []
        self._losses: list[Tensor] | None = None  # a list while the precisions are compared
        harmless: dict[str, Any] = {"resume": "never", "wandb": None}
        super().__init__(dataclasses.replace(cfg, out=Path(self._scratch.name), **harmless))

    def __enter__(self) -> "TrialRun":
        super().__enter__()
        self._tried = Precision(self.cfg.precision, self.device)
        self._bytes_per_second = check_machines(self.device, self._findings)
        return self

    def __exit__(self, *error: Any) -> Any:
        with self._scratch:
            is_full = isinstance(error[1], torch.OutOfMemoryError) and self._losses is not None
            if is_full:
                self._findings.say("precision", "not compared: a float32 step does not fit")
            if is_full or not any(error):
                self._findings.conclude()
            super().__exit__(*error)
        return is_full

    def steps(self, loader: StepLoader, *more: StepLoader) -> Iterator[Step]:
        cfg, say, advise = self.cfg, self._findings.say, self._findings.advise
        self._tried = Precision(self._precision.name, self.device)  # the network has settled auto
        workers = default_workers(self.device) if cfg.workers is None else cfg.workers
        loading, batches = _time_loader([loader, *more], workers)
        say("loader", f"{cfg.batch_size / loading:,.1f} samples/s, with {workers} worker(s) a rank")
        stepping = yield from self._time_steps(batches)
        say("step", f"{cfg.batch_size / stepping:,.1f} samples/s in {self._tried.name}")
        self._check_memory()

        # Without workers, the rank itself loads between its steps.
        seconds = max(loading, stepping) if workers else loading + stepping
        total = self.total_steps(loader)
        say("whole run", f"{_duration(total * seconds)} for {total:,} steps, without validation")
        advise(
            seconds > 1.15 * stepping,
            f"The step waits for data for {1 - stepping / seconds:.0%} of the time. About "
            f"{math.ceil(max(1, workers) * loading / stepping)} worker(s) for each rank would keep "
            "up: ask for that many cores and one more, or move the data to a faster disk.",
        )
        self._check_exchange(stepping)
        self._check_run_folder()
        if self.device.type == "cuda" or self._tried.name != "fp32":
            yield from self._compare_precisions(batches[0])

    def restore(self, **parts: Any) -> None:
        super().restore(**parts)
        self._parts += {
            id(part): part for part in parts.values()
        }.values()  # an average may be the model

    def autocast(self) -> torch.autocast:
        return self._tried.autocast()

    def backward(self, loss: Tensor) -> None:
        if self._losses is None:
            self._all_losses.append(loss.detach().reshape(()))
            return super().backward(loss)
        self._losses.append(loss.detach())
        (loss * (_FP16_SCALE if self._tried.name == "fp16" else 1)).backward()

    def update(self, optimizer: Optimizer, clip_norm: float | None = None) -> None:
        if self._losses is None:
            super().update(optimizer, clip_norm)

    def _time_steps(self, batches: list[list[Any]]) -> Generator[Step, None, float]:
        """Seconds for a step whose data is on the device already."""

        def take(count: int) -> Generator[Step, None, float]:
            began = time_when_idle(self.device)
            for _ in range(count):
                self.begin_step(self.step)
                yield Step(self.step, 0, False, batches[self.step % len(batches)])
                self.step += 1
            return distributed.object_from_main((time_when_idle(self.device) - began) / count)

        yield from take(_WARM_UP_STEPS)  # they compile, and search for kernels
        if self.device.type == "cuda":  # the search tries workspaces that no step needs
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
        roughly = yield from take(1)
        seconds = yield from take(max(2, min(_ENOUGH_STEPS, round(_SECONDS / roughly))))
        self._findings.advise(
            not all(
                distributed.gather_objects(bool(torch.stack(self._all_losses).isfinite().all()))
            ),
            f"The loss became NaN or infinite in {self.step} steps on {len(batches)} batches. "
            "Try a lower --lr, or --precision fp32.",
        )
        return seconds

    def _check_memory(self) -> None:
        on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        fact = f"{max(distributed.gather_objects(on_host)) / 1e9:.1f} GB for a rank on the host"
        if self.device.type == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
            peak = max(distributed.gather_objects(torch.cuda.max_memory_reserved(self.device)))
            fact = f"{peak / 1e9:.1f} of {total / 1e9:.0f} GB on a GPU, and {fact}"
            self._findings.advise(
                peak > 0.95 * total, f"A GPU is nearly full. {self.cfg.memory_advice}"
            )
        self._findings.say("peak memory", fact)

    def _check_exchange(self, stepping: float) -> None:
        if self._bytes_per_second and self.cfg.exchange_precision == "fp32":
            seconds = (
                sum(p.nbytes for p in replicated_parameters(self._parts)) / self._bytes_per_second
            )
            self._findings.advise(
                seconds > stepping / 2,
                f"Exchanging the gradients takes {1e3 * seconds:,.0f} ms of a step's "
                f"{1e3 * stepping:,.0f}. --exchange-precision bf16 halves the bytes.",
            )

    def _check_run_folder(self) -> None:
        assert self._real_out
        out = self._real_out.absolute()
        existing = next(folder for folder in (out, *out.parents) if folder.exists())
        self._findings.advise(
            not (existing.is_dir() and os.access(existing, os.W_OK)),
            f"The run cannot write into {existing}. Choose another --out.",
        )

    def _compare_precisions(self, batches: list[Any]) -> Iterator[Step]:
        """The same step twice, from the same state, on this rank's samples."""
        half = self._tried.name if self._tried.name != "fp32" else "auto"
        parts = [p for p in self._parts if not isinstance(p, Optimizer)]
        states, results = copy.deepcopy([part.state_dict() for part in parts]), []
        networks = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
        for layer in networks.modules():
            if isinstance(layer, nn.Dropout):  # its mask depends on the dtype
                layer.eval()
        for name in ("fp32", half):
            self._tried, self._losses = Precision(name, self.device), []
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
            seed_globals(self.cfg.seed, Stream.STEP, 0, distributed.rank())
            with torch.compiler.set_stance("force_eager"):
                yield Step(0, 0, False, batches)
            gradients = [
                p.grad.flatten() for p in replicated_parameters(self._parts) if p.grad is not None
            ]
            scale = _FP16_SCALE if self._tried.name == "fp16" else 1
            results.append((float(torch.stack(self._losses).mean()), torch.cat(gradients) / scale))
            networks.zero_grad()

        (exact_loss, exact), (loss, gradient), name = *results, self._tried.name
        length = float(gradient.norm() / exact.norm())
        cosine = float(torch.cosine_similarity(gradient, exact, dim=0))
        self._findings.say(
            "precision",
            f"the loss is {loss:.4f} in {name} and {exact_loss:.4f} in fp32. The gradient is "
            f"{length:.2f} times as long, at a cosine of {cosine:.3f}",
        )
        self._findings.advise(
            not (math.isclose(loss, exact_loss, rel_tol=0.05, abs_tol=0.01) and 0.5 < length < 2),
            f"A step in {name} is far from the same step in float32. Use --precision fp32.",
        )
        self._findings.advise(
            cosine < 0.9,
            f"In {name}, the gradient points elsewhere than in float32. A young network's turns "
            "easily, so ask again with a trained checkpoint as --init. If it stays so, or to be "
            "safe, use --precision fp32.",
        )


def _time_loader(loaders: list[StepLoader], workers: int) -> tuple[float, list[list[Any]]]:
    """Seconds for a step's data on the slowest rank, while all load; and a few steps' data."""
    # Workers deliver in rounds, and the first one includes their start.
    in_a_round = math.ceil(max(1, workers) / loaders[0].sampler.accumulate)
    kept, times = [], []
    distributed.barrier()
    with contextlib.closing(zip_steps(loaders, 0, 10**9)) as steps:
        for done, batches in enumerate(steps, 1):
            if done <= _WARM_UP_STEPS:
                kept.append(batches)
            if done % in_a_round == 0:
                times.append(time.perf_counter())
                if times[1:] and (times[-1] - times[0] > _SECONDS or done > _ENOUGH_STEPS):
                    break
    for loader in loaders:
        loader.report_unreadable()
    seconds = (times[-1] - times[0]) / (len(times) - 1) / in_a_round
    return max(distributed.gather_objects(seconds)), kept


def _duration(seconds: float) -> str:
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    unit, length = next(((u, n) for u, n in units if seconds >= 2 * n), ("seconds", 1))
    return f"{seconds / length:,.1f} {unit}"
