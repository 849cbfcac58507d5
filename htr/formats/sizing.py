"""Cutting a page's lines at an even size, which comes from the writing and not from the outlines.

Tools draw outlines tightly or loosely, and a found line has none. Ink is the same for all of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from .strips import Strip, cut_band

HEIGHT = 2.9
"""Of a crop, in units of the band that holds the middle three quarters of a line's strokes."""
_ABOVE = 0.55
"""The share of a crop that lies above the middle of its strokes."""
_ROWS, _SPACING = 64, 28
"""The resolution that is enough to measure at."""


class Writing(NamedTuple):
    middle: float
    """In pixels below a baseline, or below a strip's top."""
    size: float
    length: float

    def rows(self, height: float) -> tuple[int, int]:
        """The first and the last of a crop."""
        top = round(self.middle - _ABOVE * height)
        return top, top + round(height) - 1


def measure_along(
    scan: np.ndarray, baselines: Sequence[np.ndarray], spacing: float
) -> list[Writing | None]:
    """The writing on each baseline. Whether it stands on it or hangs from it does not matter."""
    shrink = max(1, min(int(spacing / _SPACING), *scan.shape[:2]))
    height, width = (side // shrink for side in scan.shape[:2])
    whole = scan[: height * shrink, : width * shrink]
    small, spacing = (
        cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA),
        spacing / shrink,
    )
    above, found = round(1.3 * spacing), list[Writing | None]()
    for baseline in baselines:
        strip = cut_band(small, (baseline + 0.5) / shrink - 0.5, -above, 0.9 * spacing)
        own = measure_writing(strip, (above - 0.55 * spacing, above + 0.25 * spacing))
        found.append(own and Writing(*shrink * np.array([own.middle - above - 0.5, *own[1:]])))
    return found


def measure_writing(strip: Strip, near: tuple[float, float] | None = None) -> Writing | None:
    """Of the line whose densest row lies within `near`. None for blank paper."""
    rows, length = strip.inside.shape
    grey = np.atleast_3d(strip.pixels).mean(2, dtype=np.float32)
    shrink = max(1.0, rows / _ROWS)
    small = (max(2, round(length / shrink)), round(rows / shrink))
    # Changes along the line see strokes of either polarity, but no level rule and no shadow.
    edges = np.abs(np.diff(cv2.resize(grey, small, interpolation=cv2.INTER_AREA), axis=1))
    # A column's rule runs through every row, perhaps aslant, and would outweigh faint ink.
    # Where its edge falls between two pixels it is half as strong, hence the 2.
    edges -= 2 * cv2.dilate(edges, np.ones((1, 7), np.uint8)).min(0)
    strokes = (edges - max(4.0, np.percentile(edges, 99.5) / 4)).clip(0).mean(1)
    shrink, smooth = rows / len(strokes), gaussian_filter1d(strokes, len(strokes) / 40)
    first, last = (round(row / shrink) for row in near or (0, rows))
    if not smooth[first : last + 1].any():
        return None
    peak = first + int(smooth[first : last + 1].argmax())
    if near:  # the line ends where the next one's strokes take over
        reach = round(0.75 * (last - first)) + 1
        top = max(0, peak - reach) + int(smooth[max(0, peak - reach) : peak + 1].argmin())
        bottom = peak + int(smooth[peak : peak + reach].argmin())
        strokes = np.pad(strokes[top : bottom + 1], (top, 0))
    if not strokes.any():
        return None
    reached = np.append(0, strokes.cumsum()) / strokes.sum()
    low, middle, high = shrink * np.interp([1 / 8, 1 / 2, 7 / 8], reached, range(len(reached)))
    return Writing(middle, high - low, length)


def usual_size(lines: Sequence[Writing | None]) -> float | None:
    """The median, in which long lines count more."""
    sizes = [line.size for line in lines if line for _ in range(1 + int(line.length / 50))]
    return float(np.median(sizes)) if sizes else None


def even_heights(lines: Sequence[Writing | None]) -> list[float | None]:
    """The page's usual height, unless a line is clearly written larger or smaller."""
    if (usual := usual_size(lines)) is None:
        return [None] * len(lines)

    def size_of(line: Writing | None) -> float:
        is_odd = line and line.length > 6 * line.size and not 0.7 < line.size / usual < 1.4
        return max(line.size, usual / 2) if line and is_odd else usual

    return [max(16.0, HEIGHT * size_of(line)) for line in lines]


def cut_rows(strip: Strip, top: int, bottom: int) -> Strip:
    """What the strip lacks of these rows is plain paper."""
    count = bottom + 1 - top
    before, after = max(0, -top), max(0, top + count - len(strip.inside))
    rows = slice(top + before, top + before + count)
    inside = np.pad(strip.inside, ((before, after), (0, 0)))[rows]
    pixels = np.pad(strip.pixels, ((before, after), *[(0, 0)] * (strip.pixels.ndim - 1)))[rows]
    if not inside.all():
        pixels[~inside] = np.median(strip.pixels[strip.inside | ~strip.inside.any()], axis=0)
    return Strip(pixels, inside, strip.origins + top * strip.steps, strip.steps)
