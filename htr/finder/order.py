"""The order in which to read a page's lines: column by column, and row by row within one."""

from collections.abc import Sequence

import numpy as np

_LEAST_LINES = 3
"""Of a column. A page number or a signature is read in its row."""


def reading_order(
    baselines: Sequence[np.ndarray], spacing: float, right_to_left: bool = False
) -> list[list[int]]:
    """The lines' indices, in blocks."""
    if not baselines:
        return []
    ends = np.array([line[[0, -1]] for line in baselines]) / spacing
    across, down = (ends[:, 1] - ends[:, 0]).sum(0)
    cos, sin = np.array([across, down]) / np.hypot(across, down)
    level = ends @ np.array([[cos, -sin], [sin, cos]]) * (-1 if right_to_left else 1, 1)
    level = level[:, ::-1] if right_to_left else level
    return _blocks(level, np.argsort(level[..., 1].mean(1), kind="stable"))


def _blocks(ends: np.ndarray, chosen: np.ndarray) -> list[list[int]]:
    """`ends` is (lines, 2, 2), in line spacings. `chosen` runs from top to bottom."""
    if (gutter := _find_gutter(ends[chosen])) is None:
        return [_by_rows(ends, chosen)] if len(chosen) else []
    sides = _sides(ends[chosen], gutter)
    if sides.all():
        return _blocks(ends, chosen[sides < 0]) + _blocks(ends, chosen[sides > 0])
    # A heading across the columns ends them, and they begin anew below it.
    bands = np.split(chosen, np.flatnonzero(np.diff(sides == 0)) + 1)
    return [block for band in bands for block in _blocks(ends, band)]


def _sides(ends: np.ndarray, gutter: float) -> np.ndarray:
    """−1 for the lines before it, 1 for those after it, and 0 for those that clearly cross it."""
    before, after = gutter - ends[:, 0, 0], ends[:, 1, 0] - gutter
    return np.where(np.minimum(before, after) > 1, 0, np.where(before > after, -1, 1))


def _find_gutter(ends: np.ndarray) -> float | None:
    """The x that the fewest lines cross, of those that have lines side by side."""
    found, rows = [], ends[..., 1].mean(1)
    for gutter in ends[:, 0, 0]:
        sides = _sides(ends, gutter)
        beside = np.abs(rows[sides < 0, None] - rows[sides > 0]) < 1
        pairs, crossing = min(beside.any(0).sum(), beside.any(1).sum()), (sides == 0).sum()
        if pairs >= max(_LEAST_LINES, 2 * crossing):
            found.append((crossing, -pairs, gutter))
    return min(found)[2] if found else None


def _by_rows(ends: np.ndarray, chosen: np.ndarray) -> list[int]:
    """A line goes ahead of the one above it, if that one continues it."""
    order: list[int] = []
    for line in chosen.tolist():
        place = len(order)
        while place:
            across, down = ends[order[place - 1], 0] - ends[line, 1]
            if across < -0.5 or abs(down) > 0.5:
                break
            place -= 1
        order.insert(place, line)
    return order
