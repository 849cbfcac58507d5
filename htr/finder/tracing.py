"""From the network's map of probabilities to baselines."""

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from .model import SPACING, STRIDE

FAINTEST, SURE = 0.15, 0.55
"""A baseline is followed down to the first, and kept if its mean reaches the second."""
WIDEST_GAP, SHORTEST = 0.6, 0.4
"""In line spacings."""


def trace_baselines(probabilities: np.ndarray) -> list[np.ndarray]:
    """Each is (N, 2) points of x and y, from left to right, in the input's pixels."""
    heat, spacing = cv2.GaussianBlur(probabilities, (0, 0), 1.2, sigmaY=0.7), SPACING / STRIDE
    is_ridge = (heat > FAINTEST) & (heat >= cv2.dilate(heat, np.ones((7, 1))))
    baselines = []
    for track in _follow(is_ridge, WIDEST_GAP * spacing):
        xs, ys = np.array(track).T
        if np.ptp(xs) >= SHORTEST * spacing and heat[ys, xs].mean() >= SURE:
            columns = np.arange(xs[0], xs[-1] + 1)
            rows = gaussian_filter1d(np.interp(columns, xs, ys), spacing / 2, mode="nearest")
            points = STRIDE * np.stack([columns, rows], 1, dtype=np.float32)
            baselines.append(cv2.approxPolyDP(points, 0.7, closed=False)[:, 0].astype(float))
    return baselines


def _follow(is_ridge: np.ndarray, widest_gap: float) -> list[list[tuple[int, int]]]:
    """Each column's peaks go on with the nearest tracks. Unlike components, tracks never fork."""
    tracks: list[list[tuple[int, int]]] = []
    running: list[list[tuple[int, int]]] = []
    for x, column in enumerate(is_ridge.T):
        running = [track for track in running if x - track[-1][0] <= widest_gap]
        peaks = set(np.flatnonzero(column).tolist())
        for track in running:  # the older, and so the longer, choose first
            last_x, last_y = track[-1]
            reach = int(2.5 + (x - last_x) / 6)
            near = peaks.intersection(range(last_y - reach, last_y + reach + 1))
            if near:
                track.append((x, min(near, key=lambda y: abs(y - last_y))))
                peaks -= near
        started = [[(x, y)] for y in sorted(peaks)]
        running += started
        tracks += started
    return tracks
