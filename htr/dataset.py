"""The training set, and batches of images whose widths may differ."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.data import Draw
from common.distributed import gather_objects, share_of
from common.errors import UnreadableSample
from common.images import StoredImage
from common.progress import progress_bar

from .alphabet import Alphabet
from .augmentation import draw_corner_moves, warp
from .canvas import Canvas
from .layout import Size
from .samples import Sample


class Stack(NamedTuple):
    """The samples of a batch that have one width."""

    places: list[int]
    """Where they stood in the batch."""
    pixels: Tensor
    """uint8 (B, H, W, colours)."""
    targets: Tensor
    """Their classes, joined end to end."""
    lengths: list[int]

    def images(self) -> Tensor:
        return self.pixels.movedim(3, 1) / 255


def stack_by_width(batch: Sequence[tuple[np.ndarray, list[int]]]) -> list[Stack]:
    """Padding to the batch's widest image would make a sample's result depend on the others."""
    stacks = []
    for width in sorted({pixels.shape[1] for pixels, _ in batch}):
        places = [place for place, (pixels, _) in enumerate(batch) if pixels.shape[1] == width]
        images, targets = zip(*(batch[place] for place in places), strict=True)
        joined = torch.tensor([number for target in targets for number in target], dtype=torch.long)
        pixels = torch.from_numpy(np.stack(images))
        stacks.append(Stack(places, pixels, joined, [len(target) for target in targets]))
    return stacks


def measure_images(samples: Sequence[Sample], canvas: Canvas) -> list[Size]:
    """Each image's size, where its width matters; else the canvas's. Every rank must call it."""
    whole = (canvas.height, canvas.width)
    if not canvas.pad_multiple:
        return [whole] * len(samples)
    sizes = []
    for index in progress_bar(share_of(len(samples)), unit="image"):
        try:
            sizes.append(StoredImage(samples[index].image).size[::-1])
        except UnreadableSample:  # the loader names it
            sizes.append(whole)
    return [size for theirs in gather_objects(sizes) for size in theirs]


class TrainingImages:
    """Samples of uint8 pixels (H, W, colours) and their transcript's classes."""

    def __init__(
        self, samples: Sequence[Sample], alphabet: Alphabet, canvas: Canvas, warp: float
    ) -> None:
        self.samples, self.alphabet, self.canvas, self.warp = samples, alphabet, canvas, warp
        checksum = zlib.crc32("\0".join(sample.text for sample in samples).encode())
        self.fingerprint = f"{len(samples):,} samples with text checksum {checksum:08x}"

    def __len__(self) -> int:
        return len(self.samples)

    def load(self, draw: Draw) -> tuple[np.ndarray, list[int]]:
        image, text = self.samples[draw.sample]
        pixels = self.canvas.load(image)
        if self.warp:
            height, width, _ = pixels.shape
            pixels = warp(pixels, draw_corner_moves(draw.rng, height, width, self.warp))
        return pixels, self.alphabet.encode(text)


def order_by_width(widths: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """A random order of batches, each of random samples that have nearly always one width."""
    chosen = rng.permutation(len(widths))
    if len(chosen) < batch_size:
        return chosen
    chosen = chosen[len(chosen) % batch_size :]  # before sorting, or the widest would never train
    batches = chosen[np.argsort(widths[chosen], kind="stable")].reshape(-1, batch_size)
    return rng.permutation(batches).ravel()
