"""Following faces through a video, and cropping them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from common.detection import Detector, overlap
from common.formats.videos import Frame

FindFaces = Callable[[np.ndarray], list[np.ndarray]]
"""From RGB pixels to boxes of left, top, width and height."""

MIN_OVERLAP = 0.2
# A track ends once its face has been missed both for this long and in this many looks.
PATIENCE_SECONDS, PATIENCE_LOOKS = 1.0, 3


def face_finder(weights: Path | None, min_score: float) -> FindFaces:
    detector = Detector(weights, min_score)
    return lambda pixels: [face.box for face in detector(pixels, every_size=True)]


@dataclass(eq=False)
class Track:
    boxes: dict[int, np.ndarray] = field(default_factory=dict)
    """By frame number, wherever the face was found."""
    last_look: int = 0
    last_time: float = 0.0

    @property
    def last_box(self) -> np.ndarray:
        return next(reversed(self.boxes.values()))

    @property
    def prominence(self) -> float:
        """The face's area, summed over time."""
        return float(sum(box[2] * box[3] for box in self.boxes.values()))


class Tracker:
    """Gives each face of a frame to the track that it overlaps most, or to a new one."""

    def __init__(self, find_faces: FindFaces) -> None:
        self._find_faces = find_faces
        self.tracks: list[Track] = []
        self._open: list[Track] = []
        self._looks = 0

    def look(self, frame: Frame) -> list[Track]:
        """The tracks whose face this frame shows."""
        boxes = self._find_faces(frame.pixels)
        self._looks += 1
        self._open = [
            track
            for track in self._open
            if frame.time - track.last_time <= PATIENCE_SECONDS
            or self._looks - track.last_look <= PATIENCE_LOOKS
        ]
        overlaps = np.array([[overlap(box, t.last_box) for t in self._open] for box in boxes])
        overlaps = overlaps.reshape(len(boxes), len(self._open))
        pairs = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
        known = {face: self._open[t] for face, t in pairs if overlaps[face, t] >= MIN_OVERLAP}
        seen = [known.get(face) or Track() for face in range(len(boxes))]
        for track, box in zip(seen, boxes, strict=True):
            if not track.boxes:
                self.tracks.append(track)
                self._open.append(track)
            track.boxes[frame.number] = box
            track.last_look, track.last_time = self._looks, frame.time
        return seen


def mask_coverage(tracks: list[Track], masks: Iterable[Frame], size: tuple[int, int]) -> np.ndarray:
    """For each track, the share of its box that the mask marks, summed over time.

    `size` is the video's width and height, which the mask's may differ from.
    """
    coverage = np.zeros(len(tracks))
    for mask in masks:
        scale = np.tile(np.divide(mask.pixels.shape[1::-1], size), 2)
        for index, track in enumerate(tracks):
            if (box := track.boxes.get(mask.number)) is not None:
                corners = np.concatenate([box[:2], box[:2] + box[2:]]) * scale
                left, top, right, bottom = corners.round().clip(0).astype(int)
                inside = mask.pixels[top:bottom, left:right]
                coverage[index] += (inside > 32).mean() if inside.size else 0.0
    return coverage


def crop_face(pixels: np.ndarray, box: np.ndarray, scale: float, size: int) -> np.ndarray:
    """A square of `scale` times the box's longer side, black where it leaves the picture."""
    side = max(1, round(scale * float(box[2:].max())))
    left, top = (box[:2] + box[2:] / 2 - side / 2).round()
    shift = np.array([[1, 0, -left], [0, 1, -top]], np.float64)
    square = cv2.warpAffine(pixels, shift, (side, side), flags=cv2.INTER_NEAREST)
    interpolation = cv2.INTER_AREA if side > size else cv2.INTER_CUBIC
    return cv2.resize(square, (size, size), interpolation=interpolation)
