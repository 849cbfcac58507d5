"""A trained finder: from a scan to its baselines, and the order in which to read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch

from common.errors import require
from common.weights import open_weights

from ..formats.strips import line_spacing
from ..options import FinderConfig
from .model import SPACING, STRIDE, BaselineNet, ink_of

_FIRST_GUESS = 900
"""The geometric mean of a page's sides, in pixels, before its spacing is known."""
FAINTEST, SURE = 0.25, 0.55
"""A baseline is followed down to the first, and kept if its mean reaches the second."""
WIDEST_GAP, SHORTEST = 0.4, 0.4
"""In line spacings."""
_LEAST_LINES = 3
"""Of a column. A page number or a signature is read in its row."""


@dataclass(frozen=True)
class Finder:
    model: BaselineNet
    device: torch.device

    def __call__(self, scan: np.ndarray) -> list[np.ndarray]:
        """Baselines in the scan's pixels. Each pass tells the next one the size of the writing."""
        grey = scan if scan.ndim == 2 else cv2.cvtColor(scan, cv2.COLOR_RGB2GRAY)
        scale = min(1.0, _FIRST_GUESS / grey.size**0.5)
        for _ in range(3):
            baselines = self._at_scale(grey, scale)
            if len(baselines) < 6:  # the spacing of a title page says nothing of its letters
                break
            better = np.clip(SPACING / line_spacing(baselines, max(grey.shape)) / scale, 0.5, 2)
            if 0.9 < better < 1.1:
                break
            scale *= better
        return [line for line in baselines if not _is_stub(line, grey.shape[1])]

    @torch.no_grad()
    def _at_scale(self, grey: np.ndarray, scale: float) -> list[np.ndarray]:
        ink, scales = ink_of(grey, scale)
        logits = self.model(torch.from_numpy(ink).to(self.device)[None, None] / 255)
        found = trace_baselines(logits[0].float().sigmoid().cpu().numpy())
        return [(line / scales).clip(0, np.array(grey.shape[::-1]) - 1) for line in found]


def _is_stub(line: np.ndarray, width: int) -> bool:
    """What a book's scan shows of the facing page."""
    left, right = line[[0, -1], 0] / width
    return bool((left < 0.01 and right < 0.1) or (left > 0.9 and right > 0.99))


def load_finder(checkpoint: Path | str, device: torch.device | str = "cpu") -> Finder:
    file = open_weights(path := Path(checkpoint), FinderConfig.TASK)
    require(file.is_ours, f"{path} is no line finder. Give a checkpoint of train_finder.py.")
    cfg = file.options(FinderConfig, None)
    assert cfg
    model = file.restore(BaselineNet(cfg.channels), file.state())
    return Finder(model.to(device), torch.device(device))


def trace_baselines(probabilities: np.ndarray) -> list[np.ndarray]:
    """From the network's map. Each is (N, 2) points, from left to right, in the input's pixels."""
    from scipy.ndimage import gaussian_filter1d

    heat, spacing = cv2.GaussianBlur(probabilities, (0, 0), 1.2, sigmaY=0.7), SPACING / STRIDE
    is_ridge = (heat > FAINTEST) & (heat >= cv2.dilate(heat, np.ones((7, 1))))
    baselines = []
    for track in _follow(is_ridge, WIDEST_GAP * spacing):
        xs, ys = np.array(track).T
        if np.ptp(xs) >= SHORTEST * spacing and heat[ys, xs].mean() >= SURE:
            columns = np.arange(xs[0], xs[-1] + 1)
            near = (ys + np.arange(-2, 3)[:, None]).clip(0, len(heat) - 1)
            # The mean of the ridge lies between its rows, and its faint ends stray.
            moment, mass = (
                gaussian_filter1d(np.interp(columns, xs, each.sum(0)), spacing / 2, mode="nearest")
                for each in (near * heat[near, xs], heat[near, xs])
            )
            points = STRIDE * np.stack([columns, moment / mass], 1, dtype=np.float32)
            baselines.append(cv2.approxPolyDP(points, 0.7, closed=False)[:, 0].astype(float))
    return baselines


def _follow(is_ridge: np.ndarray, widest_gap: float) -> list[list[tuple[int, int]]]:
    """Each column's peaks go on with the nearest tracks. Unlike components, tracks never fork."""
    tracks: list[list[tuple[int, int]]] = []
    running: list[list[tuple[int, int]]] = []
    for x, column in enumerate(is_ridge.T):
        running = [track for track in running if x - track[-1][0] <= widest_gap]
        peaks = set(np.flatnonzero(column).tolist())
        for track in running:  # the older, and so the longer, choose first
            last_x, last_y = track[-1]
            reach = int(2.5 + (x - last_x) / 6)
            near = peaks.intersection(range(last_y - reach, last_y + reach + 1))
            if near:
                track.append((x, min(near, key=lambda y: abs(y - last_y))))
                peaks -= near
        started = [[(x, y)] for y in sorted(peaks)]
        running += started
        tracks += started
    return tracks


def reading_order(
    baselines: Sequence[np.ndarray], spacing: float, right_to_left: bool = False
) -> list[list[int]]:
    """The lines' indices, in blocks: column by column, and row by row within one."""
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
    sides, (middles, rows) = _sides(ends[chosen], gutter), ends[chosen].mean(1).T
    drops = rows[:, None] - rows[sides != 0]
    # A line that crosses between two close rows is two cells that ran together, and no heading.
    is_amid = np.all([((each > -0.3) & (each < 1.6)).any(1) for each in (drops, -drops)], 0)
    sides = np.where((sides == 0) & is_amid, np.where(middles < gutter, -1, 1), sides)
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
