"""The paper's projective augmentation, and a slant, blur, erasing and other hands."""

from dataclasses import dataclass

import cv2
import numpy as np

from .pages.canvas import WHITE

_ERASED_SIDES = (3, 11)  # less than a letter, in a line of 32 pixels


@dataclass(frozen=True)
class Augmentation:
    warp: float = 0.0
    shear: float = 0.0
    blur: float = 0.0
    erase: float = 0.0
    distort: float = 0.0
    line_height: int | None = None
    """Of the lines, if the images are pages."""

    def __call__(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.distort:
            if self.line_height:
                pixels = distort_page(pixels, self.distort, self.line_height, rng)
            else:
                pixels = distort(pixels, self.distort, rng)
            pixels = _vary_strokes(pixels, self.distort, rng)
        height, width, _ = shape = pixels.shape
        if self.warp or self.shear:
            moves = draw_corner_moves(rng, height, width, self.warp)
            if self.shear:
                moves[:2, 0] += height * rng.uniform(-self.shear, self.shear)
            pixels = warp(pixels, moves)
        if self.blur and rng.random() < 0.5:
            deviation = self.blur * (1 - rng.random())
            pixels = cv2.GaussianBlur(pixels, (0, 0), deviation).reshape(shape)
        if self.erase:
            count = rng.uniform(0, self.erase) * height * width / np.mean(_ERASED_SIDES) ** 2
            for _ in range(round(count)):
                top, left = rng.integers((height, width))
                down, across = rng.integers(*_ERASED_SIDES, 2, endpoint=True)
                pixels[top : top + down, left : left + across] = WHITE
        return pixels


def distort(pixels: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Another size, slant and wobble for a line. It never gets narrower, so its text still fits."""
    height, width, _ = pixels.shape
    wide, high, slant, rise = strength * rng.uniform(-1, 1, 4) * (0.2, 0.22, 0.45, 0.07)
    wide, high, margin = np.exp(wide - 0.08 * strength), np.exp(high), abs(slant) * height / 2
    margin += rng.uniform(0, height / 8)
    new_width = max(width, round(wide * width + 2 * margin))
    # Each letter gets a move of its own.
    coarse = rng.standard_normal((3, 2 + 3 * new_width // height, 2), np.float32)
    moves = cv2.resize(coarse, (new_width, height), interpolation=cv2.INTER_CUBIC)
    moves *= strength * height / 28
    rows, columns = np.arange(height)[:, None] - (height - 1) / 2, np.arange(new_width)
    moves[..., 0] += (columns - margin + slant * rows) / wide
    moves[..., 1] += rows / high + (height - 1) / 2 + rise * height
    moved = cv2.remap(pixels, moves, None, cv2.INTER_LINEAR, borderValue=(WHITE,) * 3)
    return moved.reshape(height, new_width, -1)


def distort_page(
    pixels: np.ndarray, strength: float, line_height: int, rng: np.random.Generator
) -> np.ndarray:
    """`distort` for a page: one size for all of it, and a slant that changes from line to line."""
    scales = np.exp(strength * rng.uniform(-0.15, 0.15, 2))
    width, height = size = np.ceil(pixels.shape[1::-1] * scales).astype(int).tolist()
    height = size[1] = max(height, line_height)

    def noise(across: float, down: float) -> np.ndarray:
        cells = (2 + int(down * height / line_height), 2 + int(across * width / line_height), 2)
        coarse = rng.standard_normal(cells, np.float32)
        return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)

    of_letters, of_lines = noise(3, 2) / 28, noise(0.1, 0.7) * np.array([0.2, 0.04], np.float32)
    moves = strength * line_height * (of_letters + of_lines)
    moves += np.dstack(np.meshgrid(np.arange(width), np.arange(height))) / scales
    moved = cv2.remap(pixels, moves, None, cv2.INTER_LINEAR, borderValue=(WHITE,) * 3)
    return moved.reshape(height, width, -1)


def _vary_strokes(pixels: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Bolder or finer, and darker or fainter."""
    bolder, darker = strength * rng.uniform(-1, 1, 2) * (0.7, 0.5)
    other = (cv2.erode if bolder > 0 else cv2.dilate)(pixels, np.ones((2, 2), np.uint8))
    mixed = cv2.addWeighted(pixels, 1 - abs(bolder), other.reshape(pixels.shape), abs(bolder), 0)
    levels = WHITE * np.linspace(0, 1, 256) ** np.exp(darker)
    return levels.round().astype(np.uint8).take(mixed).reshape(pixels.shape)


def draw_corner_moves(rng: np.random.Generator, height: int, width: int, most: float) -> np.ndarray:
    """(4, 2) moves in x and y, clockwise from the top left: all sideways, or all up and down."""
    axis = int(rng.integers(2))
    most = min(most, (width, height)[axis] / 2)  # so that no corner passes its neighbour
    moves = np.zeros((4, 2))
    moves[:, axis] = rng.uniform(-most, most, 4)
    return moves


def warp(pixels: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Move the corners of (H, W, colours), and fit all of the result back into H × W, on white."""
    height, width, _ = pixels.shape
    corners = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)
    moved = corners + moves
    fitted = (moved - moved.min(0)) / np.ptp(moved, axis=0) * (width, height)
    # Warp and fit are one matrix, so the pixels are sampled once. OpenCV counts from their centres.
    matrix = cv2.getPerspectiveTransform(corners - 0.5, fitted.astype(np.float32) - 0.5)
    warped = cv2.warpPerspective(pixels, matrix, (width, height), borderValue=(WHITE,) * 3)
    return warped.reshape(pixels.shape)
