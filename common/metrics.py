"""What scoring shares: the metrics of several sets, the ROC curve, and nearest neighbours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .errors import UserError

Metrics = dict[str, float]
_MOST_QUERIES, _MOST_COSINES = 512, 1 << 26
"""In one block."""


def name_sets(paths: Sequence[Path]) -> dict[str, Path]:
    """Give each set a short name: its stem, with as many parent folders as tell it apart."""
    absolute = [path.absolute() for path in paths]
    for depth in range(1, max((len(path.parts) for path in absolute), default=1) + 1):
        for last in ("stem", "name"):
            names = ["_".join([*p.parts[-depth:-1], getattr(p, last)]) for p in absolute]
            if len(set(names)) == len(names):
                return dict(zip(names, paths, strict=True))
    repeated = next(path for path in absolute if absolute.count(path) > 1)
    raise UserError(f"{repeated} is given twice. Name each set once.")


def join_sets(results: Mapping[str, Metrics]) -> Metrics:
    """One flat dictionary. With several sets, keys start with `NAME/`."""
    if len(results) == 1:
        return dict(*results.values())
    return {f"{name}/{key}": value for name, one in results.items() for key, value in one.items()}


def mean_over_sets(metrics: Mapping[str, float], name: str) -> float | None:
    """The metric `name` or `SET/name` of joined results; None if no set has it."""
    bare_name = name.rpartition("/")[2]
    for key in (name, bare_name):
        if key in metrics:
            return metrics[key]
    values = [value for key, value in metrics.items() if key.endswith(f"/{name}")]
    return sum(values) / len(values) if values else None


def format_number(value: float) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4f}" if value == 0 or 1e-2 <= abs(value) < 1e5 else f"{value:.2e}"


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {format_number(value)}" for name, value in metrics.items())


@dataclass(frozen=True)
class Roc:
    """One point for each distinct score, from (0, 0) to (1, 1). Tied scores move together."""

    false_rate: np.ndarray
    true_rate: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, positive: np.ndarray) -> "Roc":
        """Higher scores mean positive. Both kinds must occur."""
        order = np.argsort(scores)[::-1]
        last_of_tie = np.append(np.flatnonzero(np.diff(scores[order])), len(scores) - 1)
        true = np.append(0, np.cumsum(positive[order], dtype=np.int64)[last_of_tie])
        false = np.append(0, last_of_tie + 1) - true
        return cls(false / false[-1], true / true[-1])

    def auc(self) -> float:
        heights = (self.true_rate[1:] + self.true_rate[:-1]) / 2
        return float(np.diff(self.false_rate) @ heights)

    def average_precision(self, positive_share: float) -> float:
        """The precision at each threshold, weighted by the recall that it adds."""
        true, false = self.true_rate * positive_share, self.false_rate * (1 - positive_share)
        return float(np.diff(self.true_rate) @ (true[1:] / (true + false)[1:]))

    def true_rate_at(self, false_rate: float) -> float:
        """The best true rate of any threshold whose false rate does not exceed this one."""
        return float(self.true_rate[np.searchsorted(self.false_rate, false_rate, "right") - 1])

    def equal_error_rate(self) -> float:
        """The false rate where the curve, drawn with straight lines, misses as many positives."""
        return float(np.interp(1, self.false_rate + self.true_rate, self.false_rate))


def nearest_rows(
    queries: Tensor, known: Tensor, count: int, groups: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[Tensor, Tensor]:
    """The highest cosines (query, count) of unit rows, and their rows in `known`, on the CPU.

    `groups` number the queries and the known rows. A query's own group comes last, at −∞.
    """
    size = max(1, min(len(queries), _MOST_QUERIES, _MOST_COSINES // len(known)))
    block, found = known.new_empty(size, len(known)), []
    numbers = [torch.tensor(each).to(known.device) for each in groups or ()]
    for at, some in enumerate(queries.split(size)):
        cosines = torch.mm(some, known.T, out=block[: len(some)])
        if numbers:
            cosines.masked_fill_(numbers[0][at * size :][:size, None] == numbers[1], -torch.inf)
        found.append(cosines.topk(min(count, len(known))))
    return torch.cat([f.values for f in found]).cpu(), torch.cat([f.indices for f in found]).cpu()
