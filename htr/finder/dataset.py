"""Pages with marked baselines, and random pieces of them to train on."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from common.data import Draw
from common.errors import require

from ..formats.cropping import Source, map_pages
from ..formats.documents import Document
from ..formats.scans import read_as_marked
from ..formats.strips import is_baseline, line_spacing
from .model import SPACING, STRIDE, ink_of

_PIECE = (256, 384)
_SHORT = 3 * SPACING
_ROW = SPACING / STRIDE


class Page(NamedTuple):
    image: Path
    document: Document
    baselines: list[np.ndarray]
    """In the scan's pixels."""
    ink: np.ndarray
    scale: np.ndarray
    """From the scan's pixels to those of `ink`."""


def open_pages(data: Path, image_root: Path | None, skip_unreadable: bool) -> list[Page]:
    """They stay in memory, at a megabyte each. Every rank must call it."""
    opened, _ = map_pages(_open_page, data, image_root, skip_unreadable)
    pages = [page for page in opened if page]
    require(pages, f"No page of {data} has baselines. Export PAGE or ALTO files that mark them.")
    return pages


def _open_page(source: Source, document: Document) -> Page | None:
    grey = read_as_marked(document, source.image, "L")
    size = np.array(grey.shape[::-1])
    scale = size / (document.size or size)
    marked = [line.baseline * scale for line in document.lines if line.baseline is not None]
    if not (baselines := [each for each in marked if is_baseline(each)]):
        return None
    ink, scales = ink_of(grey, SPACING / line_spacing(baselines, max(size)))
    return Page(source.image, document, baselines, ink, scales)


class TrainingPieces:
    """Ink (1, H, W) and its baselines (H / 2, W / 2), both in [0, 1]; and what is stressed."""

    def __init__(self, pages: Sequence[Page]) -> None:
        self.pages = pages
        checksum = zlib.crc32(np.concatenate([b for p in pages for b in p.baselines]).tobytes())
        self.fingerprint = f"{len(pages):,} pages with baseline checksum {checksum:08x}"

    def __len__(self) -> int:
        return 64 * len(self.pages)  # so that a single page fills a batch

    def load(self, draw: Draw) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        page, rng, (height, width) = self.pages[draw.sample % len(self.pages)], draw.rng, _PIECE
        lines = [line * page.scale for line in page.baselines]
        line = lines[rng.integers(len(lines))]
        centre = line[rng.integers(len(line))] + rng.uniform(-0.4, 0.4, 2) * (width, height)
        if rng.random() < 0.2:  # margins, seals and a book's edges have no lines
            centre = rng.random(2) * page.ink.shape[::-1]
        turn, zoom = rng.normal(0, 2.5), 2 ** rng.normal(0, 0.33)
        move = cv2.getRotationMatrix2D((0, 0), turn, zoom)[:, :2]
        move = np.array([[2 ** rng.normal(0, 0.2), rng.normal(0, 0.12)], [0, 1]]) @ move
        shift = np.array([width, height]) / 2 - move @ centre

        ink = cv2.warpAffine(page.ink, np.c_[move, shift], (width, height)) / np.float32(255)
        ink = (ink ** (2 ** rng.uniform(-0.5, 0.5)) * 2 ** rng.uniform(-0.9, 0.5)).clip(0, 1)
        target = np.zeros((height // STRIDE, width // STRIDE), np.uint8)
        level = [each for each in lines if np.ptp(each[:, 0]) > np.ptp(each[:, 1])]
        drawn = [(16 * (each @ move.T + shift) / STRIDE).astype(np.int32) for each in level]
        cv2.polylines(target, drawn, False, (255,), 2, cv2.LINE_AA, shift=4)
        stressed = np.zeros_like(target)
        short = [d for d, each in zip(drawn, level, strict=True) if np.ptp(each[:, 0]) < _SHORT]
        cv2.polylines(stressed, short, False, (1,), 5, shift=4)
        for middle in _narrow_gaps(level, move, shift):
            cv2.circle(target, middle, round(0.25 * _ROW), (0,), cv2.FILLED)
            cv2.circle(stressed, middle, round(0.4 * _ROW), (1,), cv2.FILLED)
        if rng.random() < 0.3:
            _punch_hole(ink, rng)
        if rng.random() < 0.4:
            _cut_gutter(ink, target, stressed, rng)
        return ink[None].astype(np.float32), target / np.float32(255), stressed


def _narrow_gaps(lines: list[np.ndarray], move: np.ndarray, shift: np.ndarray) -> list[list[int]]:
    """Where a line begins just after another ends, as a table's cells do."""
    if not lines:
        return []
    starts, ends = (np.array([line[at] for line in lines]) @ move.T + shift for at in (0, -1))
    is_near = (np.abs(starts[:, None] - ends) < (SPACING, SPACING / 3)).all(2)
    after, before = np.nonzero(is_near & ~np.eye(len(lines), dtype=bool))
    return ((starts[after] + ends[before]) / (2 * STRIDE)).round().astype(int).tolist()


def _punch_hole(ink: np.ndarray, rng: np.random.Generator) -> None:
    """The lines go on behind it."""
    middle = rng.integers(ink.shape[::-1]).tolist()
    radii = (SPACING * rng.uniform(0.4, 1.2) * rng.uniform(0.8, 1.2, 2)).astype(int).tolist()
    cv2.ellipse(ink, middle, radii, 0, 0, 360, (rng.choice([0, 0, 0.6]),), cv2.FILLED)
    cv2.ellipse(ink, middle, radii, 0, 0, 360, (rng.uniform(0, 0.6),), 2)


def _cut_gutter(
    ink: np.ndarray, target: np.ndarray, stressed: np.ndarray, rng: np.random.Generator
) -> None:
    """Make two columns, which few real pages have. One blank through three lines is no word gap."""
    start = int(rng.uniform(0.2, 0.7) * target.shape[1])
    if np.count_nonzero(np.diff(target[:, start] > 127)) < 2 * 3:
        return
    is_ruled = rng.random() < 0.5  # a fold or a table's rule needs less room
    end = start + int(rng.uniform(*(0.45, 1.2) if is_ruled else (0.7, 2.5)) * _ROW)
    drop = rng.choice([0, 0, 3, 6, -4])
    for image, unit in ((target, 1), (stressed, 1), (ink, STRIDE)):
        image[:, unit * start : unit * end] = 0
        image[:, unit * end :] = np.roll(image[:, unit * end :], unit * drop, axis=0)
    stressed[:, start:end] = 1
    if is_ruled:
        away = np.arange(ink.shape[1]) - STRIDE * (start + end) / 2 + rng.uniform(-2, 2)
        ink[:] = np.maximum(ink, rng.uniform(0.2, 0.9) * np.exp(-(away**2) / rng.uniform(1, 20)))
