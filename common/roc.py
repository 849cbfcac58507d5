"""The ROC curve of scores against true and false, and what is read off it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .figures import literal, new_figure, save_figure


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


def draw_roc(
    curves: Mapping[str, Roc],
    path: Path,
    labels: tuple[str, str] = ("false positive rate", "true positive rate"),
    linear: bool = False,
) -> None:
    """Draw curves beside chance's diagonal if `linear`, and else over a logarithmic false rate."""
    figure = new_figure(5.5, 4.2)
    axes = figure.add_subplot()
    for name, roc in curves.items():
        label = f"{literal(name)} (AUC {roc.auc():.4f})"
        if linear:
            axes.plot(roc.false_rate, roc.true_rate, label=label)
            continue
        finest = roc.false_rate[roc.false_rate > 0][0]
        rates = np.geomspace(min(finest, 0.1), 1, 1000)
        reached = [roc.true_rate_at(rate) for rate in rates]
        axes.step(rates, reached, where="post", label=label)
    if linear:
        axes.plot((0, 1), (0, 1), ":", color="grey", label="chance")
    axes.set(
        xscale="linear" if linear else "log", xlabel=labels[0], ylabel=labels[1], ylim=(None, 1.01)
    )
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    save_figure(figure, path)
