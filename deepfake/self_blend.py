"""Self-blended images (Shiohara and Yamasaki, 2022): fakes made from real crops while loading.

A crop is blended with a slightly changed copy of itself, so the network learns the marks that any
blending leaves, and not those of one method.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from torch import Tensor

from common.data import Draw, collate_samples

from .augmentation import as_bytes, compress, jitter_colours
from .dataset import TrainingFrames

_SIDE = 224
"""The lengths in pixels below are for crops of this side."""
_STRENGTHS = (0.25, 0.5, 0.75, 1.0, 1.0, 1.0)


@dataclass(frozen=True)
class BlendedPairs:
    """Samples of a real crop and a fake: its own blend, or one of the data's fakes."""

    frames: TrainingFrames
    scale: float = 1.3
    """The side of a crop, in lengths of the face's box."""

    @property
    def fingerprint(self) -> str:
        return self.frames.fingerprint

    def __len__(self) -> int:
        return len(self.frames)

    def load(self, draw: Draw) -> list[tuple[np.ndarray, int]]:
        frames, rng = self.frames, draw.rng
        file, label = frames.locate(draw.sample, draw.epoch)
        if label:  # the real samples come first
            real = frames.locate(int(rng.integers(len(frames) // 2)), draw.epoch)[0]
            pair = frames.read(real), frames.read(file)
        else:
            pair = self_blend(frames.read(file), self.scale, rng)[:2]
        # Both get the same draws, so that nothing but the blend tells them apart.
        seed = rng.integers(2**63)
        return [(self._augment(one, np.random.default_rng(seed)), n) for n, one in enumerate(pair)]

    def _augment(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        pixels = jitter_colours(pixels, rng)
        if rng.random() < 0.5:
            pixels = compress(pixels, int(rng.integers(40, 101)))
        return self.frames.augmentation(pixels, rng) if self.frames.augmentation else pixels


def collate_pairs(pairs: list[list[tuple[np.ndarray, int]]]) -> list[Tensor]:
    return collate_samples([sample for pair in pairs for sample in pair])


def self_blend(
    pixels: np.ndarray, scale: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From an RGB crop (S, S, 3): the base, which counts as real; the blend; and its mask."""
    changed = _change(pixels, rng)
    base, copy = (pixels, changed) if rng.random() < 0.5 else (changed, pixels)
    side = len(pixels)
    move = cv2.getRotationMatrix2D((side / 2, side / 2), 0, rng.uniform(0.95, 1.05))
    move[:, 2] = move[:, 2] + side * rng.uniform(-1, 1, 2) * (0.03, 0.015)
    copy = cv2.warpAffine(copy, move, (side, side), borderMode=cv2.BORDER_REFLECT)
    mask = cv2.warpAffine(_draw_hull(side, scale, rng), move, (side, side))
    mask = _soften(_deform(mask, rng), rng) * np.float32(rng.choice(_STRENGTHS))
    return base, cv2.blendLinear(copy, base, mask, 1 - mask), mask


def _change(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    shift = rng.uniform(-20, 20, 3) * (rng.random() < 0.3)
    contrast, brightness = rng.uniform(-0.1, 0.1, 2)
    levels = (np.arange(256)[:, None] + shift) * (1 + contrast) + 255 * brightness
    pixels = cv2.LUT(pixels, as_bytes(levels)[None])
    if rng.random() < 0.5:
        side = len(pixels)
        small = max(1, side // int(rng.choice([2, 4])))
        shrunk = cv2.resize(pixels, (small, small), interpolation=cv2.INTER_AREA)
        return cv2.resize(shrunk, (side, side))
    amount = rng.uniform(0.5, 2)
    return cv2.addWeighted(pixels, 1 + amount, cv2.blur(pixels, (3, 3)), -amount, 0)


def _draw_hull(side: int, scale: float, rng: np.random.Generator) -> np.ndarray:
    """Only the face's box is known, not its landmarks, so the hull is a varied oval in it."""
    # In heights of the box, from its centre. The top lies between the hairline and the eyes.
    top, bottom = rng.uniform(-0.45, -0.15), rng.uniform(0.35, 0.5)
    half_width = rng.uniform(0.27, 0.4)
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    reach = rng.uniform(0.9, 1.1, len(angles))
    x = half_width * reach * np.cos(angles) * (1 - 0.15 * np.sin(angles))  # narrower at the chin
    y = (top + bottom) / 2 + (bottom - top) / 2 * reach * np.sin(angles)
    points = side * (0.5 + np.stack([x, y], axis=1) / scale)
    hull = cv2.convexHull(points.round().astype(np.int32))
    return cv2.fillConvexPoly(np.zeros((side, side), np.float32), hull, (1.0,))


def _deform(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    side = len(mask)
    coarse = rng.normal(0, 3 * side / _SIDE, (8, 8, 2)).astype(np.float32)
    moves = cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)
    rows, columns = np.indices((side, side), np.float32)
    return cv2.remap(mask, columns + moves[..., 0], rows + moves[..., 1], cv2.INTER_LINEAR)


def _soften(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    eroded, blurred = (round(taps * len(mask) / _SIDE) | 1 for taps in rng.uniform(5, 25, 2))
    mask = cv2.erode(mask, np.ones((eroded, eroded), np.uint8))
    return cv2.GaussianBlur(mask, (blurred, blurred), blurred / 3)
