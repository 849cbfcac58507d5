"""Colour changes in a loader, for uint8 RGB pixels (H, W, 3). jitter.py has the device's."""

import cv2
import numpy as np

_LUMA = np.array([0.299, 0.587, 0.114])


def brighten(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=factor)


def contrast(image: np.ndarray, factor: float) -> np.ndarray:
    mean = float(_LUMA @ cv2.mean(image)[:3])
    return cv2.addWeighted(image, factor, image, 0, mean * (1 - factor))


def saturate(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.transform(image, factor * np.eye(3) + (1 - factor) * _LUMA)
