"""Cutting a line out of a scan along its baseline: level, upright, and at an even size.

That size comes from the writing. Tools draw outlines tightly or loosely, and a found line has none,
but ink is the same for all of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

LEAST_SIDE = 8
_LONGEST = 20_000  # OpenCV resamples no more than 32,767 pixels on a side
_ABOVE, _BELOW = 0.8, 0.4  # how far a line without an outline may reach, in line spacings
HEIGHT = 2.9
"""Of a crop, in units of the band that holds the middle three quarters of a line's strokes."""
_ABOVE_MIDDLE = 0.55
"""The share of a crop that lies above the middle of its strokes."""
_ROWS, _SPACING = 64, 28
"""The resolution that is enough to measure at."""


class Strip(NamedTuple):
    pixels: np.ndarray
    inside: np.ndarray
    """Which pixels belong to the line. The others are plain paper."""
    origins: np.ndarray
    """(W, 2): where on the scan each column starts, in x and y."""
    steps: np.ndarray
    """(W, 2): from one row to the next."""

    def outline(self) -> np.ndarray:
        """(N, 2) points on the scan, around all of it."""
        edges = [self.origins, (self.origins + (len(self.inside) - 1) * self.steps)[::-1]]
        around, slack = np.concatenate(edges, dtype=np.float32), len(self.inside) / 40
        return cv2.approxPolyDP(around, slack, closed=True)[:, 0].astype(float)

    def quadrilateral(self, left: float, right: float) -> np.ndarray:
        """(4, 2) points on the scan, around the part between two shares of the width."""
        width = len(self.origins)
        first, last = (min(max(round(share * width), 0), width - 1) for share in (left, right))
        rows = np.flatnonzero(self.inside[:, first : last + 1].any(1))
        top, bottom = (rows[0], rows[-1]) if len(rows) else (0, len(self.inside) - 1)
        corners = [(first, top), (last, top), (last, bottom), (first, bottom)]
        return np.array([self.origins[x] + y * self.steps[x] for x, y in corners])


def cut_box(scan: np.ndarray, outline: np.ndarray) -> Strip:
    """The box around an outline of whole pixels."""
    (left, top), (right, bottom) = outline.min(0), outline.max(0)
    inside = np.zeros((bottom - top, right - left), np.uint8)
    cv2.fillPoly(inside, [outline - outline.min(0)], (1,))
    origins = np.stack([np.arange(left, right), np.full(right - left, top)], 1)
    steps = np.broadcast_to((0, 1), origins.shape)
    return _on_paper(Strip(scan[top:bottom, left:right].copy(), inside > 0, origins, steps))


def cut_outlined(scan: np.ndarray, outline: np.ndarray, baseline: np.ndarray) -> Strip:
    """Along the baseline or, without a usable one, along the outline's long axis."""
    from scipy.spatial import KDTree

    for course in (upright(baseline, outline), _long_axis(outline)):
        if len(course) < 2:
            continue
        if not np.ptp(course[:, 1]) and course[0, 0] < course[-1, 0]:
            break  # it is level already, and no pixel needs resampling
        thickness = cv2.contourArea(outline) / length_of(course)
        margin = int(KDTree(resample(course)).query(outline)[0].max()) + 2
        if margin > max(scan.shape) / 2:
            continue
        path, normals = _track(course, margin, thickness)
        border = resample(np.concatenate([outline, outline[:1]]))
        columns = KDTree(path).query(border)[1]
        depths = ((border - path[columns]) * normals[columns]).sum(1)
        span, rows = slice(columns.min(), columns.max() + 1), (depths.min(), depths.max())
        strip = _sample(scan, path[span], normals[span], rows, outline)
        if min(strip.inside.shape) >= 8 and strip.inside.any():
            return _on_paper(strip)
    return cut_box(scan, outline)


def cut_along(scan: np.ndarray, baseline: np.ndarray, spacing: float) -> Strip:
    """A line without an outline: the band of ink that rests on its baseline."""
    path, normals = _track(baseline, round(spacing / 20), spacing / 2)
    strip = _sample(scan, path, normals, (-_ABOVE * spacing, _BELOW * spacing))
    grey = np.atleast_3d(strip.pixels).mean(2).astype(np.uint8)
    is_dark = grey <= cv2.threshold(grey, 0, 1, cv2.THRESH_OTSU)[0]
    ink = (is_dark != (is_dark.mean() > 0.5)).mean(1)
    base = round(_ABOVE * spacing)
    nearness = np.exp(-np.abs(np.arange(len(ink)) - base) / (0.15 * spacing))
    densest = int((ink * nearness).argmax())
    bare = np.flatnonzero(ink < 0.03 * ink[densest])
    top, bottom = bare[bare < densest].max(initial=0), bare[bare > densest].min(initial=len(ink))
    spare = max(4, round(0.2 * (bottom - top)))
    top, bottom = max(0, top - spare), bottom + spare
    origins = strip.origins + top * strip.steps
    return Strip(strip.pixels[top:bottom], strip.inside[top:bottom], origins, strip.steps)


def cut_band(scan: np.ndarray, baseline: np.ndarray, top: float, bottom: float) -> Strip:
    """All between two depths below a baseline, with a small margin at both ends."""
    path, normals = _track(baseline, round((bottom - top) / 8), (bottom - top) / 2)
    return _sample(scan, path, normals, (top, bottom))


def spanning(baseline: np.ndarray, outline: np.ndarray) -> np.ndarray:
    """The baseline, drawn on at both ends as far as the outline goes."""
    along = _unit(baseline[-1] - baseline[0])
    before = ((baseline[0] - outline) @ along).max(initial=0)
    after = ((outline - baseline[-1]) @ along).max(initial=0)
    return np.array([baseline[0] - before * along, *baseline, baseline[-1] + after * along])


def length_of(points: np.ndarray) -> float:
    return float(np.linalg.norm(np.diff(points, axis=0), axis=1).sum())


def is_baseline(points: np.ndarray) -> bool:
    return len(points) >= 2 and np.ptp(points, axis=0).max() >= 8 and length_of(points) < _LONGEST


def resample(points: np.ndarray) -> np.ndarray:
    """Points a pixel apart along a polyline."""
    reached = np.concatenate([[0], np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()])
    wanted = np.arange(int(reached[-1]) + 1)
    return np.stack([np.interp(wanted, reached, axis) for axis in points.T], 1)


def line_spacing(baselines: list[np.ndarray], longest_side: int) -> float:
    """The usual distance from a baseline's middle to the nearest other one."""
    from scipy.spatial import KDTree

    most = max(2.0 * LEAST_SIDE, longest_side / 10)
    if len(baselines) < 2:
        return most
    paths = [resample(baseline)[::4] for baseline in baselines]
    middles = np.array([path[len(path) // 2] for path in paths])
    distances = np.array([KDTree(path).query(middles)[0] for path in paths])
    np.fill_diagonal(distances, np.inf)
    return float(np.clip(np.median(distances.min(0)), 2 * LEAST_SIDE, most))


def upright(baseline: np.ndarray, outline: np.ndarray) -> np.ndarray:
    """Some tools run a baseline leftwards under right-to-left text, which is not upside down."""
    if not is_baseline(baseline):
        return baseline[:0]
    if not len(outline):
        return baseline
    across, down = baseline[-1] - baseline[0]
    middle = resample(np.concatenate([outline, outline[:1]])).mean(0)
    # A baseline that runs about through the middle is taken at its word.
    middle[1] += 0.08 * cv2.contourArea(outline.astype(np.float32)) / length_of(baseline)
    if across < -abs(down) and middle[1] < np.interp(middle[0], *baseline[::-1].T):
        return baseline[::-1]
    return baseline


def _long_axis(outline: np.ndarray) -> np.ndarray:
    """Rightwards, or upwards if it is steep. None for a squat outline, which has no direction."""
    corners = cv2.boxPoints(cv2.minAreaRect(outline)).astype(float)
    short, long = sorted(corners[1:3] - corners[:2], key=np.linalg.norm)
    is_steep = abs(long[1]) > 2 * abs(long[0])
    if np.linalg.norm(long) < (4 if is_steep else 2.5) * np.linalg.norm(short):
        return corners[:0]
    long = long * np.sign(-long[1] if is_steep else long[0])
    axis = (corners.mean(0) + np.outer((-0.5, 0.5), long)).round(2)
    return axis if is_baseline(axis) else axis[:0]


def _track(baseline: np.ndarray, margin: int, smoothing: float) -> tuple[np.ndarray, np.ndarray]:
    """A smooth path that goes on straight for `margin` at both ends, and its downward normals."""
    from scipy.ndimage import gaussian_filter1d

    points, smoothing = resample(baseline), min(max(smoothing, 1.0), 200.0)
    reach, spare = min(len(points) - 1, round(4 * smoothing)), round(4 * smoothing) + 1
    beyond = np.arange(1, margin + spare + 1)[:, None]
    before = points[0] + beyond[::-1] * _unit(points[0] - points[reach])
    after = points[-1] + beyond * _unit(points[-1] - points[-1 - reach])
    path = gaussian_filter1d(np.concatenate([before, points, after]), smoothing, axis=0)
    tangents = _unit(np.gradient(path, axis=0))[spare:-spare]
    return path[spare:-spare], tangents[:, ::-1] * (-1, 1)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-9)


def _sample(
    scan: np.ndarray,
    path: np.ndarray,
    normals: np.ndarray,
    depths: tuple[float, float],
    outline: np.ndarray | None = None,
) -> Strip:
    rows = np.arange(np.floor(depths[0]), np.ceil(depths[1]) + 1)
    grid = path.T[:, None] + rows[:, None] * normals.T[:, None]  # x and y, each H × W
    last = np.array(scan.shape[1::-1]) - 1
    edges = grid[:, [0, -1]]
    low = np.floor(edges.min((1, 2))).clip(0, last).astype(int)
    high = np.ceil(edges.max((1, 2))).clip(0, last).astype(int) + 1
    near = scan[low[1] : high[1], low[0] : high[0]]
    x, y = (grid - low[:, None, None]).astype(np.float32)
    pixels = cv2.remap(near, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    inside = np.full(near.shape[:2], outline is None, np.uint8)
    if outline is not None:
        cv2.fillPoly(inside, [(outline - low).astype(np.int32)], (1,))
    return Strip(
        pixels, cv2.remap(inside, x, y, cv2.INTER_NEAREST) > 0, grid[:, 0].T.copy(), normals
    )


def _on_paper(strip: Strip) -> Strip:
    if strip.inside.any() and not strip.inside.all():
        strip.pixels[~strip.inside] = np.median(strip.pixels[strip.inside], axis=0)
    return strip


class Writing(NamedTuple):
    middle: float
    """In pixels below a baseline, or below a strip's top."""
    size: float
    length: float

    def rows(self, height: float) -> tuple[int, int]:
        """The first and the last of a crop."""
        top = round(self.middle - _ABOVE_MIDDLE * height)
        return top, top + round(height) - 1


def measure_along(
    scan: np.ndarray, baselines: Sequence[np.ndarray], spacing: float
) -> list[Writing | None]:
    """The writing on each baseline. Whether it stands on it or hangs from it does not matter."""
    shrink = max(1, min(int(spacing / _SPACING), *scan.shape[:2]))
    height, width = (side // shrink for side in scan.shape[:2])
    whole = scan[: height * shrink, : width * shrink]
    small = cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA)
    spacing /= shrink
    above, found = round(1.3 * spacing), list[Writing | None]()
    for baseline in baselines:
        strip = cut_band(small, (baseline + 0.5) / shrink - 0.5, -above, 0.9 * spacing)
        own = measure_writing(strip, (above - 0.55 * spacing, above + 0.25 * spacing))
        if own:
            own = Writing(
                shrink * (own.middle - above - 0.5), shrink * own.size, shrink * own.length
            )
        found.append(own)
    return found


def measure_writing(strip: Strip, near: tuple[float, float] | None = None) -> Writing | None:
    """Of the line whose densest row lies within `near`. None for blank paper."""
    from scipy.ndimage import gaussian_filter1d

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
