"""Cutting out the lines that are found on a page, whichever way up it is."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from common.options import PrecisionName
from common.scripts.fast import speed_up

from ..formats.scans import Cut, strips_along
from ..formats.strips import Strip, is_baseline, line_spacing
from ..network.layout import Size
from ..pages.canvas import is_surely_line, is_surely_page
from ..pages.pose import Pose
from .finding import Finder, load_finder, reading_order
from .judging import FEW, MANY, ROUND, Judge

_SPARSE = 8
"""With less writing than this many times its side, a page may lie sideways."""
_CLEAR_LEADS = {FEW: 0.08, MANY: 0.04}
"""In confidence, over the same lines turned round. With less, the page is searched that way too."""
_FAVOUR = 0.01
"""In confidence, for the page as it lies."""


class FoundLine(NamedTuple):
    block: int
    baseline: np.ndarray
    strip: Strip


class FoundPage(NamedTuple):
    lines: list[FoundLine]
    """In reading order. Their pixels are upright, and their coordinates are the scan's."""
    pose: Pose

    @property
    def strips(self) -> list[np.ndarray]:
        return [line.strip.pixels for line in self.lines]

    @property
    def length(self) -> int:
        return sum(strip.shape[1] for strip in self.strips)


@dataclass(frozen=True)
class LineCutter:
    checkpoint: Path
    device: torch.device
    precision: PrecisionName
    always: bool
    """Whether every image is a page."""
    cut: Cut
    right_to_left: bool
    judge: Judge

    @cached_property
    def finder(self) -> Finder:
        finder = load_finder(self.checkpoint, self.device)
        speed_up(finder.model, self.precision, self.device)
        return finder

    def looks_at(self, size: Size) -> bool:
        return self.always or not is_surely_line(size)

    def __call__(self, scan: np.ndarray) -> FoundPage | None:
        """None for an image that is one line itself."""
        if not (page := self._search(scan)):
            return None
        lines = list(itertools.compress(page.lines, self.judge.written(page.strips)))
        return FoundPage(lines, page.pose if lines else Pose())

    def pose_of(self, scan: np.ndarray) -> Pose | None:
        """None where all that looks like writing is none."""
        page = self._search(scan)
        if not (page and page.lines):
            return Pose()
        return page.pose if self.judge.written(page.strips).any() else None

    def _search(self, scan: np.ndarray) -> FoundPage | None:
        size = (scan.shape[0], scan.shape[1])
        if not self.looks_at(size):
            return None
        page = self.as_turned(scan, 0)
        rows = [line.baseline[:, 1].mean() for line in page.lines]
        has_rows = len(rows) > 1 and np.ptp(rows) > size[0] / 4
        if not (self.always or has_rows or is_surely_page(size)):
            return None
        if page.length < _SPARSE * np.sqrt(np.prod(size)):
            sideways = self.as_turned(scan, 90)
            if sideways.length > page.length:
                return max((self._right_way_up(scan, p) for p in (page, sideways)), key=self._worth)
        return self._right_way_up(scan, page)

    def as_turned(self, scan: np.ndarray, turned: int) -> FoundPage:
        pixels = Pose(turned).upright(scan)
        baselines = list(filter(is_baseline, self.finder(pixels)))
        strips = strips_along(pixels, baselines, self.cut)
        negative = self.judge.is_negative([strip.pixels for strip in strips])
        turn, shift = Pose(turned).way_back(pixels)

        def on_scan(block: int, line: int) -> FoundLine:
            own, inside, origins, steps = strips[line]
            strip = Strip(~own if negative else own, inside, origins @ turn + shift, steps @ turn)
            return FoundLine(block, baselines[line] @ turn + shift, strip)

        spacing = line_spacing(baselines, max(pixels.shape))
        blocks = enumerate(reading_order(baselines, spacing, self.right_to_left))
        lines = [on_scan(block, line) for block, own in blocks for line in own]
        return FoundPage(lines, Pose(turned, negative))

    def _right_way_up(self, scan: np.ndarray, page: FoundPage) -> FoundPage:
        sureness, strips = self.judge.sureness, page.strips
        for count, lead in _CLEAR_LEADS.items():
            if not strips or sureness(strips, count) > sureness(strips, count, ROUND) + lead:
                return page
        other = self.as_turned(scan, page.pose.turned + 180)
        is_better = sureness(other.strips, 2 * MANY) > sureness(strips, 2 * MANY) + _FAVOUR
        return other if is_better else page

    def _worth(self, page: FoundPage) -> float:
        """About how much of it is read rightly: a rule or an edge is long, but reads badly."""
        return page.length * self.judge.sureness(page.strips, MANY) ** 4
