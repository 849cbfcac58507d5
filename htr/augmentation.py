"""The paper's projective augmentation."""

import cv2
import numpy as np

from .canvas import WHITE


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
