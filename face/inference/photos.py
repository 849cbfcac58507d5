"""Finding the faces in photos, and aligning them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from common.errors import UnreadableSample
from common.formats.images import read_square
from common.logs import log
from common.scripts.detection import HUB_FILE, Detection, Detector

from ..formats.faces import SIZE, TEMPLATE, FaceFiles, align, back_to_photo, similarity_transform

Align = Literal["auto", "always", "never"]

_REFINEMENTS, _BORDER = 2, 40
_UPRIGHT = 4
"""Degrees. Three in four of LFW's faces lie within it."""


@dataclass(frozen=True)
class Aligner:
    """What decides a photo's crop. `auto` takes 112 × 112 images for crops that are aligned."""

    when: Align
    detector_file: Path | None
    min_score: float

    @functools.cached_property
    def detector(self) -> Detector:
        return Detector(self.detector_file, self.min_score)

    @property
    def settings(self) -> str:
        file = self.detector_file.name if self.detector_file else HUB_FILE
        return ascii((self.when, self.min_score, file))


class Photos(FaceFiles):
    """The main face of each photo."""

    def __init__(self, paths: Sequence[str], aligner: Aligner, root: Path = Path()) -> None:
        super().__init__(root, paths)
        self.aligner = aligner
        self.detections: dict[int, list[Detection]] = {}
        """The faces in each photo that the detector has seen, the main one first."""

    def __getitem__(self, index: int) -> np.ndarray:
        return self.crops(index)[0]

    def crops(self, index: int, every_face: bool = False) -> list[np.ndarray]:
        """The main face's crop; or with `every_face`, one for each of its `detections`."""
        if self.aligner.when == "never":
            return [read_square(self.source(index), SIZE)]
        pixels = np.asarray(self.open(index))
        if self.aligner.when == "auto" and pixels.shape[:2] == (SIZE, SIZE):
            return [pixels.copy()]
        detect = self.aligner.detector
        found = self.detections[index] = detect(pixels, every_size=every_face)
        if not (found or every_face):
            raise UnreadableSample(
                f"{self.name(index)} shows no face. If it is already a crop, use --align never."
            )
        if not found:
            log.info(f"{self.name(index)} shows no face.")
        wanted = slice(None if every_face else 1)
        found[wanted] = [
            face._replace(landmarks=_refine(detect, pixels, face.landmarks))
            for face in found[wanted]
        ]
        return [align(pixels, face.landmarks, antialias=True) for face in found[wanted]]

    def facts(self, index: int) -> list[dict[str, Any]]:
        """For each face of a photo that was cropped: the file, and what the detector found."""
        found = self.detections.get(index, [])
        boxes = [
            {
                "box": face.box.round(1).tolist(),
                "landmarks": face.landmarks.astype(float).round(2).tolist(),
                "score": round(face.score, 4),
                "faces_in_photo": len(found),
            }
            for face in found
        ]
        return [{"file": self.name(index), **box} for box in boxes or [{}]]


def _refine(detect: Detector, pixels: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """YuNet sees only half of a face's tilt, so it looks again at a tilted one turned upright."""
    seen = landmarks
    for _ in range(_REFINEMENTS):
        cos, sin = similarity_transform(seen, TEMPLATE)[:, 0]
        if abs(np.degrees(np.arctan2(sin, cos))) < _UPRIGHT:
            break
        faces = detect(align(pixels, landmarks, antialias=True, border=_BORDER))
        own = (f for f in faces if np.abs(f.landmarks - _BORDER - TEMPLATE).mean() < SIZE / 6)
        if (face := next(own, None)) is None:  # any other is a neighbour's
            break
        seen, landmarks = face.landmarks, back_to_photo(face.landmarks, landmarks, _BORDER)
    return landmarks
