"""A training run's progress bar, and its speed."""

import time
from collections.abc import Iterator
from typing import TypeVar

from tqdm import tqdm

from ..logs import progress_bar

Item = TypeVar("Item")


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
