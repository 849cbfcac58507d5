"""From a photo to a crop whose five landmarks lie where ArcFace's training crops have them."""

import numpy as np

from ..model import SIZE

# The eyes, the nose's tip and the mouth's corners, left to right in the picture, as (x, y).
TEMPLATE = np.array(
    [
        (38.2946, 51.6963),
        (73.5318, 51.5014),
        (56.0252, 71.7366),
        (41.5493, 92.3655),
        (70.7299, 92.2041),
    ]
)


def similarity_transform(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The 2 × 3 rotation, scale and shift that takes points (N, 2) closest to others."""
    # With points as complex numbers, that is the least-squares line: target = a·source + b.
    points = source[:, 0] + 1j * source[:, 1]
    design = np.stack([points, np.ones_like(points)], 1)
    a, b = np.linalg.lstsq(design, target[:, 0] + 1j * target[:, 1], rcond=None)[0]
    return np.array([[a.real, -a.imag, b.real], [a.imag, a.real, b.imag]])


def align(
    pixels: np.ndarray, landmarks: np.ndarray, antialias: bool = False, border: int = 0
) -> np.ndarray:
    """The 112 × 112 crop, with `border` more on each side. It is black outside the photo.

    `antialias` first shrinks a photo whose face is far larger than the crop. The IJB protocol does
    not, so its figures are made without.
    """
    import cv2

    matrix = similarity_transform(landmarks, TEMPLATE + border)
    shrink = 1.5 * np.hypot(*matrix[0, :2])
    if antialias and shrink < 0.75 and shrink * min(pixels.shape[:2]) >= 1:
        pixels = cv2.resize(pixels, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
        matrix = similarity_transform((landmarks + 0.5) * shrink - 0.5, TEMPLATE + border)
    return cv2.warpAffine(pixels, matrix, (SIZE + 2 * border,) * 2)


def back_to_photo(points: np.ndarray, landmarks: np.ndarray, border: int = 0) -> np.ndarray:
    """Where points (N, 2) of the crop that `align` made from these landmarks lie in the photo."""
    matrix = similarity_transform(landmarks, TEMPLATE + border)
    return np.linalg.solve(matrix[:, :2], (points - matrix[:, 2]).T).T
