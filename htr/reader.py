"""Reading images with a network, and scoring the readings against transcripts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from common.inference import Inference
from common.logs import log

from .alphabet import Alphabet, describe_characters
from .canvas import Canvas
from .ctc import ctc_losses, decode
from .dataset import Stack, stack_by_width
from .formats.samples import Sample
from .metrics import score_texts

if TYPE_CHECKING:
    from .model import OrigamiNet

_PIXELS_IN_A_PASS = 1 << 20  # whatever the batch size: a large page alone takes a gigabyte


class Reading(NamedTuple):
    text: str
    confidence: float
    loss: float
    """For the true text, if one was given. Infinite if the network has no room for it."""


@dataclass(frozen=True)
class Reader:
    model: "OrigamiNet"
    alphabet: Alphabet
    canvas: Canvas
    inference: Inference

    def read_samples(self, samples: Sequence[Sample]) -> list[tuple[Sample, Reading]]:
        targets = [self.alphabet.encode(sample.text) for sample in samples]
        readings = self._read([sample.image for sample in samples], targets)
        return [(samples[index], reading) for index, reading in readings.items()]

    def read_files(self, images: Sequence[Path]) -> dict[int, Reading]:
        """Each file's reading, by its index. Those that were skipped are absent."""
        return self._read(images, [[]] * len(images))

    def read_pixels(self, images: Sequence[np.ndarray]) -> list[Reading]:
        return list(self._read(images, [[]] * len(images)).values()) if images else []

    def _read(
        self, images: Sequence[Path | np.ndarray], targets: list[list[int]]
    ) -> dict[int, Reading]:
        inputs = _Inputs(images, targets, self.canvas)
        batches, skipped = self.inference.map(self._read_batch, inputs, stack_by_width)
        indices = sorted(set(range(len(images))) - set(skipped))
        return dict(zip(indices, (one for batch in batches for one in batch), strict=True))

    def _read_batch(self, stacks: list[Stack]) -> list[Reading]:
        readings = {}
        for stack in stacks:
            at_once = max(1, _PIXELS_IN_A_PASS // math.prod(stack.pixels.shape[1:3]))
            logits = torch.cat([self.model(images) for images in stack.images().split(at_once)])
            losses = ctc_losses(logits, stack.targets, stack.lengths).tolist()
            for place, scores, loss in zip(stack.places, logits.cpu(), losses, strict=True):
                decoded = decode(scores)
                text = self.alphabet.decode(decoded.classes)
                readings[place] = Reading(text, decoded.confidence, loss)
        return [readings[place] for place in sorted(readings)]


@dataclass(frozen=True)
class _Inputs:
    images: Sequence[Path | np.ndarray]
    targets: list[list[int]]
    canvas: Canvas

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[np.ndarray, list[int]]:
        image = self.images[index]
        pixels = self.canvas.load(image) if isinstance(image, Path) else self.canvas.fit(image)
        return pixels, self.targets[index]


def score_readings(results: Sequence[tuple[Sample, Reading]]) -> dict[str, float]:
    truths, texts = [sample.text for sample, _ in results], [one.text for _, one in results]
    losses = [reading.loss for _, reading in results if math.isfinite(reading.loss)]
    loss = {"loss": fmean(losses)} if losses else {}
    return {**score_texts(truths, texts), **loss, "count": len(results)}


def warn_of_unknown_characters(name: str, samples: Sequence[Sample], alphabet: Alphabet) -> None:
    if unknown := alphabet.unknown(sample.text for sample in samples):
        log.warning(
            f"{name} has characters that the alphabet lacks. They count as errors: "
            f"{describe_characters(unknown)}."
        )
