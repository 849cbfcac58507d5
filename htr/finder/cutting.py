"""Cutting out the lines that are found on a page."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import torch

from common.options import PrecisionName
from common.scripts.fast import speed_up

from ..formats.documents import Document, Part
from ..formats.scans import Cut, Scan
from ..formats.strips import Strip, is_baseline
from ..network.layout import Size
from ..pages.canvas import is_surely_line, is_surely_page
from .finding import Finder, load_finder, reading_order


class FoundLine(NamedTuple):
    block: int
    baseline: np.ndarray
    strip: Strip


@dataclass(frozen=True)
class LineCutter:
    checkpoint: Path
    device: torch.device
    precision: PrecisionName
    always: bool
    """Whether every image is a page."""
    cut: Cut
    right_to_left: bool

    @cached_property
    def finder(self) -> Finder:
        finder = load_finder(self.checkpoint, self.device)
        speed_up(finder.model, self.precision, self.device)
        return finder

    def looks_at(self, size: Size) -> bool:
        return self.always or not is_surely_line(size)

    def __call__(self, pixels: np.ndarray) -> list[FoundLine] | None:
        """A page's lines in reading order. None for an image that is one line itself."""
        size = (pixels.shape[0], pixels.shape[1])
        if not self.looks_at(size):
            return None
        baselines, nothing = list(filter(is_baseline, self.finder(pixels))), np.empty((0, 2))
        parts = [Part("", nothing, "", Element("line"), [], each) for each in baselines]
        region = Part("", nothing, "", root := Element("page"), parts)
        scan = Scan.of(Document(Path(), "page", root, "", None, [region]), pixels, self.cut)
        rows = [line[:, 1].mean() for line in baselines]
        has_rows = len(rows) > 1 and np.ptp(rows) > size[0] / 4
        if not (self.always or has_rows or is_surely_page(size)):
            return None
        blocks = reading_order(baselines, scan.spacing, self.right_to_left)
        return [
            FoundLine(block, baselines[line], scan.strip(parts[line]))
            for block, lines in enumerate(blocks)
            for line in lines
        ]
