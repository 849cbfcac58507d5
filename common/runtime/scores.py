"""The last and the best validation result of a run."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from ..logs import log
from ..results import mean_over_sets


class Scores:
    def __init__(self, metric: str, direction: Literal["max", "min"]) -> None:
        self._metric, self._sign = metric, 1 if direction == "max" else -1
        self.last: dict[str, Any] | None = None
        self.best: dict[str, Any] | None = None

    def add(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Record a validation, and return whether it is the best so far."""
        self.last = {"step": step} | {k: v for k, v in metrics.items() if math.isfinite(v)}
        if mean_over_sets(self.last, self._metric) is None:
            log.warning(f"This validation has no {self._metric}, so it cannot rank best.pt.")
        if self.best is None or self._merit(self.last) > self._merit(self.best):
            self.best = self.last
        return self.best is self.last

    def forget_best(self) -> None:
        self.best = None

    def _merit(self, metrics: Mapping[str, float]) -> float:
        value = mean_over_sets(metrics, self._metric)
        return -math.inf if value is None else self._sign * value

    def state_dict(self) -> dict[str, Any]:
        return {"last": self.last, "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last, self.best = state["last"], state["best"]
