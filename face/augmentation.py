"""Changes to a training face, as uint8 RGB pixels (112, 112, 3). CurricularFace only flips."""

import math

import cv2
import numpy as np

from .model import SIZE

_INTERPOLATIONS = (
    cv2.INTER_NEAREST,
    cv2.INTER_LINEAR,
    cv2.INTER_AREA,
    cv2.INTER_CUBIC,
    cv2.INTER_LANCZOS4,
)
_LUMA = np.array([0.299, 0.587, 0.114])


def move(pixels: np.ndarray, right: float, down: float, zoom: float, angle: float) -> np.ndarray:
    matrix = cv2.getRotationMatrix2D((SIZE / 2, SIZE / 2), np.degrees(angle), 1 + zoom)
    matrix[:, 2] += np.array([right, down]) * SIZE
    return cv2.warpAffine(pixels, matrix, (SIZE, SIZE), borderMode=cv2.BORDER_REPLICATE)


def relight(pixels: np.ndarray, contrast: float, brightness: float) -> np.ndarray:
    levels = (np.arange(256) - 128) * (1 + contrast) + 128 * (1 + brightness)
    return levels.round().clip(0, 255).astype(np.uint8).take(pixels)


def degrade(pixels: np.ndarray, chance: float, rng: np.random.Generator) -> np.ndarray:
    """AdaFace's three augmentations, each with this chance."""
    for change in (_black_out, _lower_resolution, _jitter):
        if rng.random() < chance:
            pixels = change(pixels, rng)
    return pixels


def _black_out(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """All but a random box. The face stays where it is, and so aligned."""
    width = height = SIZE + 1
    while max(width, height) > SIZE:
        area, aspect = rng.uniform(0.2, 1) * SIZE**2, (4 / 3) ** rng.uniform(-1, 1)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
    top, left = rng.integers(SIZE - height + 1), rng.integers(SIZE - width + 1)
    box, result = np.s_[top : top + height, left : left + width], np.zeros_like(pixels)
    result[box] = pixels[box]
    return result


def _lower_resolution(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    for side in (int(rng.uniform(0.2, 1) * SIZE), SIZE):
        pixels = cv2.resize(pixels, (side, side), interpolation=int(rng.choice(_INTERPOLATIONS)))
    return pixels


def _jitter(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    changes = (_brighten, _contrast, _saturate)
    for number in rng.permutation(len(changes)):
        pixels = changes[number](pixels, rng.uniform(0.5, 1.5))
    return pixels


def _brighten(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=factor)


def _contrast(image: np.ndarray, factor: float) -> np.ndarray:
    mean = float(_LUMA @ cv2.mean(image)[:3])
    return cv2.addWeighted(image, factor, image, 0, mean * (1 - factor))


def _saturate(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.transform(image, factor * np.eye(3) + (1 - factor) * _LUMA)
