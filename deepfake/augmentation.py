"""Augmenting one crop, and making a fake from it by self-blending.

The paper flips a crop, and for DFDC also imitates that set's damage.
"""

from dataclasses import dataclass

import cv2
import numpy as np


@dataclass(frozen=True)
class Augmentation:
    kind: str
    """flip, colour or dfdc. Each includes those before it."""
    shift: float
    zoom: float = 0.0
    degrade: float = 0.0

    def __call__(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if rng.random() < 0.5:
            pixels = cv2.flip(pixels, 1)
        if reach := round(self.shift * len(pixels)):
            # By whole pixels: resampling would blur the very textures that give a fake away.
            top, left = rng.integers(2 * reach + 1, size=2)
            padded = cv2.copyMakeBorder(pixels, reach, reach, reach, reach, cv2.BORDER_REFLECT)
            pixels = padded[top : top + len(pixels), left : left + len(pixels)].copy()
        if self.kind in ("colour", "dfdc"):
            pixels = jitter_colours(pixels, rng)
        if self.zoom:
            pixels = _reframe(pixels, (1 + self.zoom) ** rng.uniform(-1, 1))
        if self.degrade:
            pixels = _degrade(pixels, self.degrade, rng)
        return _damage(pixels, rng) if self.kind == "dfdc" else pixels


def _reframe(pixels: np.ndarray, scale: float) -> np.ndarray:
    side = len(pixels)
    move = cv2.getRotationMatrix2D(((side - 1) / 2,) * 2, 0, scale)
    return cv2.warpAffine(
        pixels, move, (side, side), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
    )


def _degrade(pixels: np.ndarray, chance: float, rng: np.random.Generator) -> np.ndarray:
    """So that neither a set's sharpness nor its compression can stand for a label."""
    if rng.random() < chance:
        pixels = _soft_copy(pixels, round(len(pixels) * rng.uniform(0.5, 1)))
    return compress(pixels, int(rng.integers(50, 101))) if rng.random() < chance else pixels


def _soft_copy(pixels: np.ndarray, side: int) -> np.ndarray:
    """By way of a smaller one."""
    shrunk = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA)
    return cv2.resize(shrunk, pixels.shape[:2])


def jitter_colours(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.5:
        hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV).astype(np.int16)
        hsv[..., 0] = (hsv[..., 0] + rng.integers(-20, 21)) % 180
        hsv[..., 1] += rng.integers(-30, 31)
        pixels = cv2.cvtColor(as_bytes(hsv), cv2.COLOR_HSV2RGB)
    if rng.random() < 0.5:
        contrast, brightness = rng.uniform(-0.2, 0.2, 2)
        pixels = as_bytes(np.arange(256) * (1 + contrast) + 255 * brightness).take(pixels)
    return pixels


def _damage(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.3:
        noise = rng.uniform(3, 7) * rng.standard_normal(pixels.shape, np.float32)
        pixels = as_bytes(pixels + noise)
    if rng.random() < 0.3:
        if rng.random() < 0.5:
            taps = int(rng.choice([3, 5, 7]))
            pixels = cv2.GaussianBlur(pixels, (taps, taps), 0)
        else:
            pixels = compress(pixels, int(rng.integers(65, 81)))
    if rng.random() < 0.1:
        pixels = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return pixels


def compress(pixels: np.ndarray, quality: int) -> np.ndarray:
    _, jpeg = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    decoded = cv2.imdecode(jpeg, cv2.IMREAD_COLOR)
    assert decoded is not None
    return decoded[..., ::-1].copy()


def as_bytes(values: np.ndarray) -> np.ndarray:
    return values.round().clip(0, 255).astype(np.uint8)


# Self-blended images

_SIDE = 224
"""The lengths in pixels below are for crops of this side."""


_STRENGTHS = (0.25, 0.5, 0.75, 1.0, 1.0, 1.0)


def self_blend(
    pixels: np.ndarray, scale: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From an RGB crop (S, S, 3): the base, which counts as real; the blend; and its mask.

    The crop is blended with a slightly changed copy of itself, so the network learns the marks that
    any blending leaves, and not those of one method (Shiohara and Yamasaki, 2022).
    """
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
        return _soft_copy(pixels, max(1, len(pixels) // int(rng.choice([2, 4]))))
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
