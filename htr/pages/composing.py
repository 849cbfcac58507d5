"""New pages from real lines, so that a page model can train on a set of lines."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import cv2
import numpy as np

from common.errors import UnreadableSample, UserError
from common.formats.images import StoredImage
from common.inference import skip_or_refuse

from ..augmentation import Augmentation
from ..ctc import positions_needed
from ..formats.samples import Sample, find_images, find_transcript
from ..formats.strips import HEIGHT, Strip, measure_writing
from ..formats.transcripts import read_transcript
from ..network.layout import Size
from ..options import Config
from .canvas import WHITE, Canvas, is_surely_page

PITCHES = (0.7, 1.5)
"""From one line to the next, in line heights."""
_STEEPEST, _MEASURED = 0.01, 200


def compose(lines: Sequence[np.ndarray], rng: np.random.Generator, room: int) -> np.ndarray:
    """Lines (H, W, colours) at a random spacing, indent and slope, on a page for `room` or more."""
    (height, _, colours), count = lines[0].shape, max(room, len(lines))
    if count == 1:
        return lines[0]
    pitches = height * (rng.uniform(*PITCHES) + rng.uniform(-0.06, 0.06, count))
    pitches += height * rng.random(count) * (rng.random(count) < 0.1)  # as between paragraphs
    tops = rng.uniform(0, height / 2) + np.cumsum(pitches) - pitches[0]
    width = max(line.shape[1] for line in lines) + height
    page = np.full((round(tops[-1] + height * rng.uniform(1, 1.25)), width, colours), WHITE, "u1")
    for line, top in zip(lines, tops[rng.integers(count - len(lines) + 1) :], strict=False):
        left, slope = (width - line.shape[1]) * rng.random() ** 2, rng.uniform(-1, 1) * _STEEPEST
        move = np.array([[1, 0, round(left)], [slope, 1, top - slope * line.shape[1] / 2]])
        moved = cv2.warpAffine(
            line, move, page.shape[1::-1], flags=cv2.INTER_CUBIC, borderValue=(WHITE,) * 3
        )
        np.minimum(page, moved.reshape(page.shape), out=page)
    return page


def line_canvas(cfg: Config) -> Canvas:
    return Canvas(cfg.row_height, cfg.width, 1, cfg.colour, cfg.stretch_contrast)


def is_line(size: Size, text: str, cfg: Config) -> bool:
    """Whether its text fits into one row. That of n lines is n² times as dense."""
    room = line_canvas(cfg).scaled_width(size) // cfg.line_stride
    return "\n" not in text and positions_needed(text) <= room and not is_surely_page(size)


@dataclass(frozen=True)
class Composer:
    lines: Sequence[Sample]
    cfg: Config

    def count_at(self, step: int) -> int:
        return min(self.cfg.page_lines, 1 + step // self.cfg.grow_every)

    def draw(
        self, first: Sample, step: int, augment: Augmentation, rng: np.random.Generator
    ) -> tuple[np.ndarray, str]:
        """A training page: that line, among random others."""
        canvas = line_canvas(self.cfg)
        chosen = [(canvas.load(first.image), first.text)]
        for index in rng.integers(len(self.lines), size=self.count_at(step) - 1):
            with contextlib.suppress(UnreadableSample):  # it is named when it comes first
                chosen.append((canvas.load(self.lines[index].image), self.lines[index].text))
        return self._page([(augment(line, rng), text) for line, text in chosen], rng)

    def passages(self) -> list[tuple[np.ndarray, str]]:
        """Each line once, in the same pages at every call: for validation."""
        lines, rng, most = [], np.random.default_rng(0), self.cfg.page_lines
        for image, text in self.lines:
            try:
                lines.append((line_canvas(self.cfg).load(image), text))
            except UnreadableSample as error:
                skip_or_refuse(error, self.cfg.skip_unreadable)
        pages = (self._page(lines[at : at + most], rng) for at in range(0, len(lines), most))
        return [(page if self.cfg.colour else page[..., 0], text) for page, text in pages]

    def _page(
        self, lines: list[tuple[np.ndarray, str]], rng: np.random.Generator
    ) -> tuple[np.ndarray, str]:
        # The paper's unfolding scales a page to one height, so a short one keeps its blank paper.
        room = self.cfg.page_lines if self.cfg.unfold else 0
        page = compose([line for line, _ in lines], rng, room)
        return page, self.cfg.line_end.join(text for _, text in lines if text)


def writing_size(cfg: Config, of_init: float | None) -> float:
    """That of the training lines; or else of --init, or of the even cut."""
    return round(_size_in_lines(cfg) or of_init or cfg.height / HEIGHT, 2)


def _size_in_lines(cfg: Config) -> float | None:
    assert cfg.data
    images, sizes, nowhere = find_images(cfg.data, cfg.image_root), [], np.empty((0, 2))
    for image in images[:: 1 + len(images) // _MEASURED]:
        with contextlib.suppress(UserError):  # it is named when the data is opened
            if is_line(StoredImage(image).size[::-1], read_transcript(find_transcript(image)), cfg):
                pixels = line_canvas(cfg).load(image)
                strip = Strip(pixels, np.ones(pixels.shape[:2], bool), nowhere, nowhere)
                if found := measure_writing(strip):
                    sizes.append(float(found.size))
    return median(sizes) if sizes else None
