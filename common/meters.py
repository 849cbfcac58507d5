"""Averages of metrics over steps and ranks."""

import torch
from torch import Tensor

from .distributed import gather_objects


class Averager:
    """Weighted means. Tensors stay on their device until `result`, so `add` never waits for it."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor | float] = {}
        self._counts: dict[str, float] = {}

    def add(self, count: float = 1, /, **means: Tensor | float) -> None:
        """Record values that are each a mean over `count` samples."""
        for name, mean in means.items():
            total = self._sums.get(name, 0.0)
            if not isinstance(mean, Tensor):
                self._sums[name] = total + mean * count
            elif isinstance(total, Tensor):  # one launch
                self._sums[name] = total.add(mean.detach().reshape(()), alpha=count)
            else:
                self._sums[name] = total + mean.detach().to(torch.float64).reshape(()) * count
            self._counts[name] = self._counts.get(name, 0) + count

    def result(self) -> dict[str, float]:
        """The means over all ranks since the last call. Every rank must call it.

        Sums and counts are pooled apart, so ranks may have seen different amounts, or nothing.
        """
        mine = {name: (float(total), self._counts[name]) for name, total in self._sums.items()}
        self._sums, self._counts = {}, {}
        pooled: dict[str, tuple[float, float]] = {}
        for theirs in gather_objects(mine):
            for name, (total, count) in theirs.items():
                total_so_far, count_so_far = pooled.get(name, (0.0, 0.0))
                pooled[name] = (total_so_far + total, count_so_far + count)
        return {name: total / count for name, (total, count) in pooled.items() if count}
