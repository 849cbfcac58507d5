"""Where a run's time goes: its progress bar and speed, and --profile's trace and table."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import torch
from torch.profiler import ProfilerActivity
from tqdm import tqdm

from ..distributed import is_main
from ..files import writing
from ..logs import log, progress_bar

Item = TypeVar("Item")
_WARM_UP_STEPS, _TRACED_STEPS, _ROWS = 3, 3, 15


class TrainingProgress:
    """Samples a second, the share of time spent waiting for data, and the time left."""

    def __init__(self, start: int, stop: int, batch_size: int) -> None:
        self._start, self._stop, self._step, self._batch_size = start, stop, start, batch_size
        self._began = self._window_began = time.perf_counter()
        self._window_steps, self._window_waited = 0, 0.0
        self._bar = progress_bar(
            initial=start, total=stop, bar_format="{percentage:3.0f}%|{bar}| {n}/{total}{postfix}"
        )

    def timed(self, batches: Iterator[Item]) -> Iterator[Item]:
        """Pass a step's data through, counting the wait for it."""
        while True:
            asked = time.perf_counter()
            try:
                batch = next(batches)
            except StopIteration:
                return
            self._window_waited += time.perf_counter() - asked
            yield batch

    def advance(self) -> None:
        self._step += 1
        self._window_steps += 1
        if not self._bar.disable:
            self._bar.set_postfix_str(self.describe(), refresh=False)
            self._bar.update()

    def speed(self) -> dict[str, float]:
        """The figures since `start_window`."""
        seconds = time.perf_counter() - self._window_began
        return {
            "samples_per_second": self._window_steps * self._batch_size / seconds,
            "data_wait": self._window_waited / seconds,
        }

    def describe(self) -> str:
        speed = self.speed()
        rate = speed["samples_per_second"]
        step_seconds = (time.perf_counter() - self._began) / max(1, self._step - self._start)
        left = tqdm.format_interval(step_seconds * (self._stop - self._step))
        return (
            f"{rate:,.{0 if rate >= 10 else 2}f} samples/s, "
            f"{speed['data_wait']:.0%} waiting for data, {left} left"
        )

    def start_window(self) -> None:
        self._window_began = time.perf_counter()
        self._window_steps, self._window_waited = 0, 0.0

    def close(self) -> None:
        self._bar.close()


class StepProfiler:
    """Traces rank 0, after a few steps that compile and fill the caches if the run has room."""

    def __init__(self, trace: Path, device: torch.device, start: int, stop: int) -> None:
        self._trace, self._on_gpu = trace, device.type == "cuda"
        self._stop = min(stop, start + _WARM_UP_STEPS + _TRACED_STEPS)
        self._start = max(start, self._stop - _TRACED_STEPS)
        self._began: float | None = None

    def reach(self, step: int) -> None:
        """Call it with the number of steps done: before the first one, and after each."""
        if step == self._start < self._stop and is_main():
            activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_gpu else [])]
            self._profiler = torch.profiler.profile(activities=activities, acc_events=True)
            self._profiler.start()
            self._began = time.perf_counter()
        elif step == self._stop and self._began is not None:
            seconds = self.close()
            with writing(self._trace):
                self._profiler.export_chrome_trace(str(self._trace))
            log.info(self._table(seconds))

    def close(self) -> float:
        """Stop tracing, and return for how long it ran."""
        began, self._began = self._began, None
        if began is None:
            return 0.0
        if self._on_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        self._profiler.stop()
        return seconds

    def _table(self, seconds: float) -> str:
        steps = self._stop - self._start
        field = "self_device_time_total" if self._on_gpu else "self_cpu_time_total"
        # An operation's time on a GPU is that of its kernels, which must not count again.
        events = [e for e in self._profiler.key_averages() if e.device_type.name == "CPU"]
        spent = sorted(((getattr(e, field) / 1e6, e.key) for e in events), reverse=True)
        others = sum(own for own, _ in spent[_ROWS:])
        rest = max(0.0, seconds - sum(own for own, _ in spent))
        rows = [*spent[:_ROWS], (others, "other operations")]
        rows.append((rest, "the GPU is idle" if self._on_gpu else "Python, between operations"))
        lines = (f"{own / seconds:7.1%}{1e3 * own / steps:11.2f} ms  {name}" for own, name in rows)
        return (
            f"Where a step's {1e3 * seconds / steps:,.1f} ms go, in steps {self._start + 1} to "
            f"{self._stop}. Perfetto opens the trace, {self._trace}.\n" + "\n".join(lines)
        )
