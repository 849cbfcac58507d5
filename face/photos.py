"""Ordinary photos as a collection of aligned faces."""

from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from common.detection import Detection, Detector
from common.errors import UnreadableSample

from .alignment import TEMPLATE, align, back_to_photo
from .faces import SIZE, Faces

Align = Literal["auto", "always", "never"]

_REFINEMENTS, _BORDER = 2, 40


class Photos(Faces):
    """The main face of each photo. `auto` takes 112 × 112 images for crops that are aligned."""

    def __init__(
        self, faces: Faces, when: Align, detector: Path | None, min_score: float = 0.7
    ) -> None:
        self.faces, self.when = faces, when
        self._detector_options = (detector, min_score)
        self.detections: dict[int, list[Detection]] = {}
        """The faces in each photo that the detector has seen, the main one first."""

    def __len__(self) -> int:
        return len(self.faces)

    def name(self, index: int) -> str:
        return self.faces.name(index)

    def source(self, index: int) -> Path | bytes:
        return self.faces.source(index)

    def __getitem__(self, index: int) -> np.ndarray:
        if self.when == "never":
            return self.faces[index]
        pixels = np.array(self.open(index))
        if self.when == "auto" and pixels.shape[:2] == (SIZE, SIZE):
            return pixels
        found = self.detections[index] = self._detector(pixels)
        if not found:
            raise UnreadableSample(
                f"{self.name(index)} shows no face. If it is already a crop, use --align never."
            )
        return align(pixels, self._refine(pixels, found[0].landmarks), antialias=True)

    def _refine(self, pixels: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        """YuNet underrates a face's tilt, so it looks again at the face turned upright."""
        for _ in range(_REFINEMENTS):
            for face in self._detector(align(pixels, landmarks, antialias=True, border=_BORDER)):
                if np.abs(face.landmarks - _BORDER - TEMPLATE).mean() < SIZE / 6:  # no neighbour
                    landmarks = back_to_photo(face.landmarks, landmarks, _BORDER)
                    break
        return landmarks

    @cached_property
    def _detector(self) -> Detector:
        return Detector(*self._detector_options)
