"""From a scan of any size to the network's input."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from common.formats.images import Mode, StoredImage, read_image

from ..network.layout import Size
from ..options import Config

WHITE = 255
_LEAST_CONTRAST = 32


@dataclass(frozen=True)
class Canvas:
    height: int
    width: int
    pad_multiple: int | None = None
    colour: bool = False
    stretch_contrast: bool = False

    @classmethod
    def of(cls, cfg: Config) -> "Canvas":
        return cls(cfg.height, cfg.width, cfg.pad_multiple, cfg.colour, cfg.stretch_contrast)

    @property
    def mode(self) -> Mode:
        return "RGB" if self.colour else "L"

    def read(self, path: Path) -> np.ndarray:
        return read_image(path, self.mode)

    def load(self, path: Path, shape: Size | None = None) -> np.ndarray:
        """`fit` of a file, stretched to `shape`. A large JPEG is decoded at a reduced size."""
        stored = StoredImage(path)
        size = shape or stored.size[::-1]
        return self.fit(
            np.asarray(stored.decode_for(self.scaled_width(size), self.height, self.mode)), size
        )

    def scaled_width(self, image: Size) -> int:
        return min(self.width, max(1, round(image[1] * self.height / image[0])))

    def padded_width(self, image: Size) -> int:
        """A function of the image alone: the padding counts in the net's norms."""
        multiple = self.pad_multiple or self.width
        return min(self.width, -(-self.scaled_width(image) // multiple) * multiple)

    def padded(self, image: Size) -> Size:
        return self.height, self.padded_width(image)

    def fit(self, pixels: np.ndarray, full_size: Size | None = None) -> np.ndarray:
        """Scale to the height, squeeze if too wide, and pad with white: uint8 (H, W, colours)."""
        size = full_size or (pixels.shape[0], pixels.shape[1])
        scaled = resize(pixels, self.height, self.scaled_width(size))
        if self.stretch_contrast:
            scaled = stretch_contrast(scaled)
        shape = (*self.padded(size), 3 if self.colour else 1)
        fitted = np.full(shape, WHITE, np.uint8)
        fitted[:, : scaled.shape[1]] = np.atleast_3d(scaled)
        return fitted

    def fit_line(self, pixels: np.ndarray) -> np.ndarray:
        return self.fit(pixels)


def is_surely_page(size: Size) -> bool:
    return size[0] > max(400, size[1] / 2)


def is_surely_line(size: Size) -> bool:
    return size[0] <= max(128, size[1] / 6)


def resize(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    while len(pixels) >= 2 * height and pixels.shape[1] >= 2 * width:  # halving is far quicker
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    # A side at a time: OpenCV averages areas only if neither side grows.
    for size in ((height, pixels.shape[1]), (height, width)):
        if size != pixels.shape[:2]:
            shrinks = size[0] * size[1] < pixels.shape[0] * pixels.shape[1]
            method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
            pixels = cv2.resize(pixels, size[::-1], interpolation=method)
    return pixels


def no_taller(pixels: np.ndarray, most: int | None) -> np.ndarray:
    height, width = pixels.shape[:2]
    if not most or height <= most:
        return pixels
    return resize(pixels, most, max(1, round(width * most / height)))


def stretch_contrast(pixels: np.ndarray) -> np.ndarray:
    """Make the median shade white and the darkest black, unless the writing is light on dark."""
    ink, paper, lightest = np.percentile(pixels, [0.2, 50, 99.8])
    if lightest - paper > 2 * (paper - ink):
        return pixels
    levels = WHITE * (1 - (paper - np.arange(256)) / max(paper - ink, _LEAST_CONTRAST))
    return levels.round().clip(0, WHITE).astype(np.uint8).take(pixels)
