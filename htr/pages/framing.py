"""Finding a scan's scale and slope, and bringing its writing to the size that a model knows."""

import functools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.polynomial.polynomial import polygrid2d, polyvander2d

from common.formats.images import StoredImage
from common.logs import log

from ..finder.finding import load_finder, reading_order
from ..formats.strips import (
    HEIGHT,
    Writing,
    cut_band,
    is_baseline,
    length_of,
    line_spacing,
    measure_along,
    resample,
    usual_size,
)
from ..network.layout import Size
from ..options import Config
from .canvas import WHITE, Canvas, is_surely_line, no_taller, resize, stretch_contrast

_MARGINS = (1, 2)
"""Beside the lines that were found, and above and below them, in line heights."""
_LEAST_COLUMN = 0.5
"""Of the fullest one, by the length of their lines."""
_FULLEST = 5.5
"""An image of two lines is over this many times as high as its writing."""
_DEGREES = (3, 2)
_finder = functools.cache(load_finder)


class Band(NamedTuple):
    """A line in the scaled scan, between two depths below its baseline."""

    baseline: np.ndarray
    top: int
    bottom: int


class Frame(NamedTuple):
    """The part of a scan that is read."""

    scale: float
    corner: np.ndarray
    """Its left and top, in the scaled scan."""
    size: Size
    sag: np.ndarray | None = None
    """How far a level line sinks: a polynomial of x and y, which run from −1 to 1 in the frame.
    None if the scale is not from lines that were found."""
    lines: tuple[Band, ...] = ()
    """Of a page with columns, in reading order. They are cut out, and put below each other."""


def fit_sag(baselines: list[np.ndarray]) -> np.ndarray:
    """The polynomial that leaves each baseline most nearly level, once it is subtracted."""
    each = [polyvander2d(line[:, 0], line[:, 1], _DEGREES) for line in baselines]
    terms = np.concatenate([own - own.mean(0) for own in each])
    drops = np.concatenate([line[:, 1] - line[:, 1].mean() for line in baselines])
    terms[:, : _DEGREES[1] + 1] = 0  # those without x would squash the page
    ridge = 1e-3 * len(terms) * np.eye(terms.shape[1])
    return np.linalg.solve(terms.T @ terms + ridge, terms.T @ drops).reshape(np.add(_DEGREES, 1))


@dataclass(frozen=True)
class PageCanvas(Canvas):
    """For a model that joins rows. `height` is that of a line, and a page may have any."""

    writing_size: float | None = None
    finder: Path | None = None
    """Without one, an image is taken to be level, and at the right scale."""

    def frame(self, pixels: np.ndarray, name: object = "A page") -> Frame:
        with torch.autocast("cpu", enabled=False):  # as in a loader's worker
            found = _finder(self.finder)(pixels) if self.finder else []
        baselines, sides = list(filter(is_baseline, found)), np.array(pixels.shape[1::-1])
        spacing, first, last = line_spacing(baselines, max(pixels.shape)), np.zeros(2), sides
        order = reading_order(baselines, spacing)
        blocks = sorted(sum(np.ptp(baselines[line][:, 0]) for line in block) for block in order)
        has_columns = len(blocks) > 1 and blocks[-2] >= _LEAST_COLUMN * blocks[-1]
        if len(blocks) > 1 and not has_columns:
            log.warning(f"{name} has writing in its margin, which is read with the rows beside it.")
        writings = measure_along(pixels, baselines, spacing)
        usual, scale = usual_size(writings), 1.0
        fills_it = not usual or usual > len(pixels) / _FULLEST
        if self.finder and is_surely_line((len(pixels), pixels.shape[1])) and fills_it:
            usual, scale = None, self.height / len(pixels)  # one line's size is too uncertain
        if usual:
            scale = (self.writing_size or self.height / HEIGHT) / usual
            if has_columns:
                lines = [(baselines[line], writings[line]) for block in order for line in block]
                return self._in_one_column(lines, scale)
            points, margins = np.concatenate(baselines), np.multiply(_MARGINS, self.height / scale)
            first, last = np.clip([points.min(0) - margins, points.max(0) + margins], 0, sides)
        scale = min(scale, *(self.width * np.array([1, 2]) / (last - first)))  # to bound memory
        width, height = np.ceil(scale * (last - first)).astype(int).tolist()
        within = [2 * (resample(line)[::4] - first) / (last - first) - 1 for line in baselines]
        sag = fit_sag(within) * height / 2 if usual else None
        return Frame(scale, np.floor(scale * first), (height, width), sag)

    def _in_one_column(self, lines: list[tuple[np.ndarray, Writing | None]], scale: float) -> Frame:
        bands = [
            Band(scale * baseline, *own._replace(middle=scale * own.middle).rows(self.height))
            for baseline, own in lines
            if own and is_baseline(scale * baseline)
        ]
        width = min(self.width, round(max(length_of(b.baseline) for b in bands)) + self.height)
        return Frame(scale, np.zeros(2), (len(bands) * self.height, width), np.zeros(1), (*bands,))

    def load(self, path: Path, shape: Size | Frame | None = None) -> np.ndarray:
        if not isinstance(shape, Frame):
            return self._cut(pixels := self.read(path), pixels.shape[:2], self.frame(pixels, path))
        stored = StoredImage(path)
        size = stored.size[::-1]
        return self._cut(np.asarray(stored.decode(self.mode, shape.scale)), size, shape)

    def fit(self, pixels: np.ndarray, full_size: Size | None = None) -> np.ndarray:
        return self._cut(pixels, pixels.shape[:2], self.frame(pixels))

    def fit_line(self, pixels: np.ndarray) -> np.ndarray:
        return replace(self, finder=None).fit(no_taller(pixels, self.height))

    def padded(self, image: Size) -> Size:
        """Of a frame. Half a line above and below lets a row lie on the first and the last."""
        multiple = self.pad_multiple or 1
        width = math.ceil(image[1] / multiple) * multiple
        return max(image[0], self.height) + self.height // 2, width

    def _cut(self, pixels: np.ndarray, size: tuple[int, ...], frame: Frame) -> np.ndarray:
        scaled = resize(pixels, *(max(1, round(side * frame.scale)) for side in size))
        height, width = frame.size
        page = _stacked(scaled, frame) if frame.lines else _levelled(scaled, frame)
        if self.stretch_contrast:  # a page has shadows and stains, which a line is too small for
            paper = cv2.medianBlur(page, self.height | 1)
            page = stretch_contrast(cv2.addWeighted(page, 1, paper, -1, float(np.median(paper))))
        fitted = np.full((*self.padded(frame.size), 3 if self.colour else 1), WHITE, np.uint8)
        above = (len(fitted) - height) // 2
        fitted[above : above + height, :width] = np.atleast_3d(page)
        return fitted


def _levelled(scaled: np.ndarray, frame: Frame) -> np.ndarray:
    (height, width), (left, top) = frame.size, frame.corner
    columns, rows = np.meshgrid(left + np.arange(width), top + np.arange(height))
    if frame.sag is not None:
        rows += polygrid2d(np.linspace(-1, 1, width), np.linspace(-1, 1, height), frame.sag).T
    places = np.dstack([columns, rows]).astype(np.float32)
    return cv2.remap(scaled, places, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def _stacked(scaled: np.ndarray, frame: Frame) -> np.ndarray:
    rows = []
    for band in frame.lines:
        line = cut_band(scaled, *band).pixels
        line = resize(line, len(line), min(line.shape[1], frame.size[1]))
        rows.append(np.full((len(line), frame.size[1], *line.shape[2:]), np.median(line), np.uint8))
        rows[-1][:, : line.shape[1]] = line
    return np.concatenate(rows)


def canvas_of(cfg: Config, finder: Path | None = Path("finder")) -> Canvas:
    canvas = Canvas.of(cfg)
    if not cfg.join_rows:
        return canvas
    return PageCanvas(**vars(canvas), writing_size=cfg.writing_size, finder=finder)
