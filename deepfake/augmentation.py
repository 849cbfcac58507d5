"""Augmenting one crop. The paper flips it, and for DFDC also imitates that set's damage."""

from dataclasses import dataclass

import cv2
import numpy as np


@dataclass(frozen=True)
class Augmentation:
    dfdc: bool = False
    shift: float = 0.0
    colour: bool = False

    def __call__(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if rng.random() < 0.5:
            pixels = cv2.flip(pixels, 1)
        if reach := round(self.shift * len(pixels)):
            # By whole pixels: resampling would blur the very textures that give a fake away.
            top, left = rng.integers(2 * reach + 1, size=2)
            padded = cv2.copyMakeBorder(pixels, reach, reach, reach, reach, cv2.BORDER_REFLECT)
            pixels = padded[top : top + len(pixels), left : left + len(pixels)].copy()
        if self.colour or self.dfdc:
            pixels = jitter_colours(pixels, rng)
        return _damage(pixels, rng) if self.dfdc else pixels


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
