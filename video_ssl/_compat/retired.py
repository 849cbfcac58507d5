"""What a release offered, and nothing here uses any more."""

import math

import cv2
import numpy as np

MODALITY_PREFIXES = ("", "flow_", "both_")


def blur(clip: np.ndarray, sigma: float) -> None:
    taps = 2 * math.ceil(3 * sigma) + 1
    for frame in clip:
        cv2.GaussianBlur(frame, (taps, taps), sigma, frame)
