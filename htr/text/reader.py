"""Reading images with a network, and scoring the readings against transcripts."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.errors import UnreadableSample
from common.formats.images import StoredImage
from common.inference import Inference
from common.workers import to_device

from ..ctc import Decoded, certainties, ctc_losses, decode
from ..dataset import Stack, stack_by_width
from ..formats.samples import Sample
from ..metrics import score_texts
from ..model import OrigamiNet
from ..pages.canvas import Canvas
from ..pages.pose import Pose
from ..weights import Network
from .alphabet import Alphabet, to_logical

_PIXELS_IN_A_PASS = 1 << 20  # whatever the batch size: a large page alone takes a gigabyte
DOUBTFUL = 0.9
"""With less confidence, a page is probably read badly."""


class Reading(NamedTuple):
    text: str
    confidence: float
    loss: float
    """For the true text, if one was given. Infinite if the network has no room for it."""
    pose: Pose = Pose()


class Word(NamedTuple):
    text: str
    confidence: float
    left: float
    right: float
    """As shares of the line's width."""


Located = tuple[Reading, list[Word]]
"""A page model's reading has no words, since it does not know where its lines lie."""


@dataclass(frozen=True)
class Reader:
    model: Network
    alphabet: Alphabet
    canvas: Canvas
    inference: Inference
    search: Callable[[Tensor], Decoded] | None = None
    """Without one, decoding is greedy."""
    pose_of: Callable[[np.ndarray], Pose | None] | None = None
    """For a page model: how to set a scan upright, or None if it has no writing."""

    def read_samples(self, samples: Sequence[Sample]) -> list[tuple[Sample, Reading]]:
        readings = self.read_against([one.image for one in samples], [one.text for one in samples])
        return [(samples[index], reading) for index, reading in readings.items()]

    def read_against(
        self, images: Sequence[Path | np.ndarray], texts: Sequence[str]
    ) -> dict[int, Reading]:
        """With the loss for each text. A reading has line breaks only if the alphabet has."""
        line_end = "\n" if "\n" in self.alphabet.class_of else " "
        return {
            index: reading._replace(text=reading.text.replace("\n", line_end))
            for index, (reading, _) in self.locate(images, texts).items()
        }

    def locate(
        self, images: Sequence[Path | np.ndarray], texts: Sequence[str] = ()
    ) -> dict[int, Located]:
        """Each image's reading with its words, by its index. Those that were skipped are absent."""
        if not images:
            return {}
        targets = [self.alphabet.target(text) for text in texts or [""] * len(images)]
        # Only lines of one width share a pass, so those are brought together.
        order = sorted(range(len(images)), key=lambda index: self._width_of(images[index]))
        inputs = _Inputs([images[i] for i in order], [targets[i] for i in order], self.canvas)
        batches, skipped = self.inference.map(self._read_batch, inputs, _collate)
        indices = np.delete(order, skipped).tolist()
        read = dict(sorted(zip(indices, (one for batch in batches for one in batch), strict=True)))
        for index, (reading, _) in read.items() if self.pose_of else ():
            if reading.confidence < DOUBTFUL or not reading.text:
                read[index] = self._again(reading, images[index], texts[index : index + 1]), []
        return read

    def _again(self, first: Reading, image: Path | np.ndarray, text: Sequence[str]) -> Reading:
        assert self.pose_of
        scan = self.canvas.read(image) if isinstance(image, Path) else image
        if (pose := self.pose_of(scan)) is None:
            return first._replace(text="", confidence=0.0)
        if pose == Pose():
            return first
        reading, _ = replace(self, pose_of=None).locate([pose.upright(scan)], text)[0]
        return reading._replace(pose=pose)

    @torch.no_grad()
    def glance(self, lines: Sequence[np.ndarray]) -> list[Reading]:
        """Greedy readings of single lines, on this rank alone."""
        batch = _collate([(self.canvas.fit_line(line), [], 1) for line in lines])
        read = replace(self, search=None)._read_batch(to_device(batch, self.inference.device))
        return [reading for reading, _ in read]

    def _width_of(self, image: Path | np.ndarray) -> int:
        if not self.canvas.pad_multiple or self.model.layout.reads_pages:
            return 0
        with contextlib.suppress(UnreadableSample):  # it is named when it is read
            size = StoredImage(image).size[::-1] if isinstance(image, Path) else image.shape[:2]
            return self.canvas.scaled_width(size)
        return 0

    def _read_batch(self, batch: tuple[list[Stack], list[int]]) -> list[Located]:
        (stacks, widths), readings = batch, {}
        for stack in stacks:
            at_once = max(1, _PIXELS_IN_A_PASS // math.prod(stack.pixels.shape[1:3]))
            logits = torch.cat([self.model(images) for images in stack.images().split(at_once)])
            losses = ctc_losses(logits, stack.targets, stack.lengths).tolist()
            for place, scores, loss in zip(stack.places, logits.cpu(), losses, strict=True):
                readings[place] = self._decode(scores, loss, widths[place], stack.pixels.shape[1:3])
        return [readings[place] for place in sorted(readings)]

    def _decode(self, logits: Tensor, loss: float, width: int, size: Any) -> Located:
        classes, positions, confidence = (self.search or decode)(logits)
        kept = without_spare_spaces(self.alphabet.decode(classes))
        classes, positions = [classes[at] for at in kept], [positions[at] for at in kept]
        shown, layout = self.alphabet.decode(classes), self.model.layout
        if layout.joins_rows:
            shown = with_line_breaks(shown, [at // layout.rows(size)[1] for at in positions])
        text, places = to_logical(shown, self.alphabet.right_to_left)
        if not classes:
            return Reading(text, confidence, loss), []
        shares = certainties(logits, bounded=isinstance(self.model, OrigamiNet))
        confidences, words = shares[positions, classes].tolist(), []
        if not layout.reads_pages:
            centres = [(position + 0.5) * layout.stride / width for position in positions]
            words = find_words(text, places, centres, confidences)
        return Reading(text, fmean(confidences), loss), words


def mean_confidence(lines: Sequence[tuple[str, float]]) -> float:
    """Over the characters of several texts, each with its own confidence."""
    return sum(len(text) * sure for text, sure in lines) / max(1, sum(len(t) for t, _ in lines))


def with_line_breaks(text: str, rows: Sequence[int]) -> str:
    """A space between characters of different rows becomes a line break."""
    return re.sub(" ", lambda at: " " if rows[at.start() - 1] == rows[at.end()] else "\n", text)


def without_spare_spaces(text: str) -> list[int]:
    """The places of the characters that stay. Between two words it is one break, or one space."""
    kept: list[int] = []
    for word in re.finditer(r"(\s*)(\S+)", text):
        if kept:
            kept.append(word.start() + max(0, word[1].find("\n")))
        kept += range(*word.span(2))
    return kept


def _collate(batch: list[tuple[np.ndarray, list[int], int]]) -> tuple[list[Stack], list[int]]:
    return stack_by_width([one[:2] for one in batch]), [one[2] for one in batch]


@dataclass(frozen=True)
class _Inputs:
    images: Sequence[Path | np.ndarray]
    targets: list[list[int]]
    canvas: Canvas

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[np.ndarray, list[int], int]:
        """The input, its classes, and its width without the padding."""
        image = self.images[index]
        if isinstance(image, Path):
            size = StoredImage(image).size[::-1]
            pixels = self.canvas.load(image)
        else:
            size, pixels = image.shape[:2], self.canvas.fit(image)
        return pixels, self.targets[index], self.canvas.scaled_width(size)


def score_readings(results: Sequence[tuple[Sample, Reading]]) -> dict[str, float]:
    truths, texts = [sample.text for sample, _ in results], [one.text for _, one in results]
    losses = [reading.loss for _, reading in results if math.isfinite(reading.loss)]
    loss = {"loss": fmean(losses)} if losses else {}
    return {**score_texts(truths, texts), **loss, "count": len(results)}


def find_words(
    text: str, places: Sequence[int], centres: Sequence[float], confidences: Sequence[float]
) -> list[Word]:
    """The words of a text in logical order, whose characters have `places` in display order.

    `centres` and `confidences` are in display order. A word reaches about a letter past its outer
    characters' centres, and never past the centre of a neighbouring character or space.
    """
    pitch = float(np.median(np.diff(centres))) if len(centres) > 1 else 1.0
    bounds, words = [0.0, *centres, 1.0], []
    for match in re.finditer(r"\S+", text):
        own = places[match.start() : match.end()]
        first, last = min(own), max(own)
        left = max(bounds[first], centres[first] - 1.5 * pitch)
        right = min(bounds[last + 2], centres[last] + pitch, 1.0)
        confidence = fmean(confidences[place] for place in own)
        words.append(Word(match[0], confidence, min(left, right), right))
    return words
