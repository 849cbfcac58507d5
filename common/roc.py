"""The ROC curve of scores against true and false, and what is read off it."""

from dataclasses import dataclass

import numpy as np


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
