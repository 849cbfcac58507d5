"""How many of the marked baselines were found, and how many found ones are false."""

from collections.abc import Iterable, Sequence

import numpy as np

_TOLERANCE = 1 / 180
"""Of the page's height."""


def covers(found: np.ndarray, marked: np.ndarray, tolerance: float) -> bool:
    """Whether it follows four fifths of the marked line."""
    found, marked = (line[line[:, 0].argsort()] for line in (found, marked))
    xs = np.linspace(marked[0, 0], marked[-1, 0], 30)
    ys = np.interp(xs, found[:, 0], found[:, 1], left=np.inf, right=np.inf)
    return bool((np.abs(ys - np.interp(xs, *marked.T)) < tolerance).mean() >= 0.8)


def count_matches(
    found: Sequence[np.ndarray], marked: Sequence[np.ndarray], height: float
) -> tuple[int, int, int]:
    """The pairs, one to one; the found lines; and the marked ones."""
    from scipy.optimize import linear_sum_assignment

    table = np.array([covers(a, b, _TOLERANCE * height) for a in found for b in marked], bool)
    table = table.reshape(len(found), len(marked))
    return int(table[linear_sum_assignment(table, maximize=True)].sum()), len(found), len(marked)


def score_matches(pages: Iterable[tuple[int, int, int]]) -> dict[str, float]:
    pairs, found, marked = map(sum, zip(*pages, strict=True))
    return {
        "found": pairs / marked,
        "false": (found - pairs) / max(1, found),
        "f1": 2 * pairs / (found + marked),
        "count": marked,
    }
