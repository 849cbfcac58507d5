"""The last and the best validation result of a run, and the one before its first step."""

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
        self.untrained: dict[str, Any] | None = None

    def add(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Record a validation, and return whether it is the best so far."""
        self.last = {"step": step} | {k: v for k, v in metrics.items() if math.isfinite(v)}
        if mean_over_sets(self.last, self._metric) is None:
            log.warning(f"This validation has no {self._metric}, so it cannot rank best.pt.")
        if self.best is None or self._merit(self.last) > self._merit(self.best):
            self.best = self.last
        return self.best is self.last

    def warn_if_worse_than_untrained(self) -> None:
        if not (self.untrained and self.last):
            return
        before, after = (mean_over_sets(each, self._metric) for each in (self.untrained, self.last))
        if before is not None and after is not None and self._sign * (after - before) < 0:
            log.warning(
                f"Training did harm: {self._metric} was {before:.4f} before the first step, and is "
                f"now {after:.4f}. Try a lower --lr, or milder augmentation."
            )

    def forget_best(self) -> None:
        self.best = None

    def _merit(self, metrics: Mapping[str, float]) -> float:
        value = mean_over_sets(metrics, self._metric)
        return -math.inf if value is None else self._sign * value

    def state_dict(self) -> dict[str, Any]:
        state = {"last": self.last, "best": self.best}
        return state | ({"untrained": self.untrained} if self.untrained else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last, self.best = state["last"], state["best"]
        self.untrained = state.get("untrained")
