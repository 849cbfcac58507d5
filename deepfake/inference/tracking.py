"""Following faces through a video, and cropping them."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from common.formats.videos import Frame
from common.scripts.detection import Detector, overlap

FindFaces = Callable[[np.ndarray], list[np.ndarray]]
"""From RGB pixels to boxes of left, top, width and height."""

MIN_OVERLAP = 0.2
# A track ends once its face has been missed both for this long and in this many looks.
PATIENCE_SECONDS, PATIENCE_LOOKS = 1.0, 3
_LOOKS_BETWEEN_FULL_SEARCHES = 8
# At a cut, a face's surroundings change by this share of the range, and so many times their usual.
_CUT_CHANGE, _CUT_RATIO = 0.045, 3


def face_finder(weights: Path | None, min_score: float) -> FindFaces:
    return _Search(Detector(weights, min_score))


@dataclass
class _Search:
    """Searches a frame at every size. `again` takes only those at which the last search found."""

    detector: Detector
    scales: list[float] = field(default_factory=list)

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        found = dict(self.detector.search(pixels))
        self.scales = [scale for scale, faces in found.items() if faces]
        return [face.box for faces in found.values() for face in faces]

    def again(self, pixels: np.ndarray) -> list[np.ndarray]:
        found = self.detector.search(pixels, self.scales)
        return [face.box for _, faces in found for face in faces]


@dataclass(eq=False)
class Track:
    boxes: dict[int, np.ndarray] = field(default_factory=dict)
    """By frame number, wherever the face was found."""
    last_look: int = 0
    last_time: float = 0.0
    surroundings: np.ndarray | None = None
    changes: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    """Of the surroundings, from each of the latest looks to the next."""

    @property
    def last_box(self) -> np.ndarray:
        return next(reversed(self.boxes.values()))

    @property
    def prominence(self) -> float:
        """The face's area, summed over time."""
        return float(sum(box[2] * box[3] for box in self.boxes.values()))


class Tracker:
    """Gives each face of a frame to the track that it overlaps most. After a cut it starts anew."""

    def __init__(self, find_faces: FindFaces) -> None:
        # A search remembers its video's sizes, so each tracker has its own.
        self._find_faces = replace(find_faces) if isinstance(find_faces, _Search) else find_faces
        self.tracks: list[Track] = []
        self._open: list[Track] = []
        self._looks = self._last_count = 0

    def look(self, frame: Frame) -> list[Track]:
        """The tracks whose face this frame shows."""
        boxes = self._find(frame.pixels)
        self._looks += 1
        self._open = [
            track
            for track in self._open
            if frame.time - track.last_time <= PATIENCE_SECONDS
            or self._looks - track.last_look <= PATIENCE_LOOKS
        ]
        overlaps = np.array([[_fit(t, box, frame.time) for t in self._open] for box in boxes])
        overlaps = overlaps.reshape(len(boxes), len(self._open))
        known = {
            face: self._open[t]
            for face, t in _best_pairs(overlaps)
            if overlaps[face, t] >= MIN_OVERLAP
        }
        seen = [known.get(face) or Track() for face in range(len(boxes))]
        for face, track in known.items():
            if _is_cut(track, frame):
                self._open.remove(track)
                seen[face] = Track(changes=track.changes)
        for track, box in zip(seen, boxes, strict=True):
            if not track.boxes:
                self.tracks.append(track)
                self._open.append(track)
            track.boxes[frame.number], track.surroundings = box, _surroundings(frame.pixels, box)
            track.last_look, track.last_time = self._looks, frame.time
        return seen

    def _find(self, pixels: np.ndarray) -> list[np.ndarray]:
        """The quick search is enough while it finds as many faces as before."""
        boxes = []
        may_be_quick = self._last_count and self._looks % _LOOKS_BETWEEN_FULL_SEARCHES
        if may_be_quick and isinstance(self._find_faces, _Search):
            boxes = self._find_faces.again(pixels)
        if len(boxes) < max(1, self._last_count):
            boxes = self._find_faces(pixels)
        self._last_count = len(boxes)
        return boxes


def _best_pairs(overlaps: np.ndarray) -> list[tuple[int, int]]:
    if overlaps.size < 2:  # which spares most videos SciPy's start
        return [(0, 0)] * overlaps.size
    from scipy.optimize import linear_sum_assignment

    return list(zip(*linear_sum_assignment(overlaps, maximize=True), strict=True))


def _surroundings(pixels: np.ndarray, box: np.ndarray) -> np.ndarray:
    """A thumbnail of the face and of what lies around it, from 0 to 1."""
    left, top = (box[:2] - box[2:] / 2).clip(0).astype(int)
    right, bottom = np.ceil(box[:2] + 1.5 * box[2:]).clip(1).astype(int)
    near = pixels[min(top, len(pixels) - 1) : bottom, min(left, pixels.shape[1] - 1) : right]
    step = max(1, min(near.shape[:2]) // 128)  # 64 pixels for each cell are enough
    return cv2.resize(near[::step, ::step], (16, 16), interpolation=cv2.INTER_AREA) / 255


def _is_cut(track: Track, frame: Frame) -> bool:
    """Whether the face's last place has changed far more than it used to. It notes the change."""
    change = float(np.abs(_surroundings(frame.pixels, track.last_box) - track.surroundings).mean())
    # A new track is allowed what a lively face does in that time.
    usual = np.median(track.changes) if track.changes else frame.time - track.last_time
    track.changes.append(change)
    return bool(change > max(_CUT_CHANGE, _CUT_RATIO * usual))


def _fit(track: Track, box: np.ndarray, time: float) -> float:
    """The overlap of the boxes, which grow with the time that the face had to move."""
    gap = min(time - track.last_time, 2.0)

    def grown(one: np.ndarray) -> np.ndarray:
        return np.concatenate([one[:2] - one[2:] * gap / 2, one[2:] * (1 + gap)])

    return overlap(grown(box), grown(track.last_box))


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
