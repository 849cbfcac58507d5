"""Finding the faces in photos, and aligning them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from common.doubts import anyway
from common.errors import UnreadableSample, UserError
from common.formats.images import read_square
from common.logs import log, warn_once
from common.scripts.detection import HUB_FILE, Detection, Detector

from ..formats.faces import SIZE, FaceFiles, align
from .finding import find_faces, flaw_of, off_template

Align = Literal["auto", "always", "never"]

_ALIGNED = 7
"""Pixels from the template. The detector's own error stays below it in nearly all frontal crops."""


@dataclass(frozen=True)
class Aligner:
    """What decides a photo's crop. `auto` keeps a 112 × 112 image whose face is in its place."""

    when: Align
    detector_file: Path | None
    min_score: float
    trusts_size: bool = False
    """Whether `auto` asks no detector about 112 × 112 images."""

    @functools.cached_property
    def detector(self) -> Detector:
        return Detector(self.detector_file, self.min_score)

    @functools.cached_property
    def has_detector(self) -> bool:
        try:
            return bool(self.detector_file or self.detector)
        except UserError as error:
            warn_once(f"{error} Until then 112 × 112 images stay as they are, and get no verdict.")
            return False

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
        aligner = self.aligner
        if aligner.when == "never":
            return [read_square(self.source(index), SIZE)]
        pixels = np.asarray(self.open(index))
        may_be_crop = aligner.when == "auto" and pixels.shape[:2] == (SIZE, SIZE)
        if may_be_crop and (aligner.trusts_size or not aligner.has_detector):
            return [pixels.copy()]
        found = self.detections[index] = find_faces(aligner.detector, pixels, every_face)
        if may_be_crop and (not found or off_template(found[0].landmarks) < _ALIGNED):
            return [pixels.copy()]
        if not (found or every_face):
            raise UnreadableSample(
                f"{self.name(index)} shows no face. If it is already a crop, use --align never."
            )
        if not found:
            log.info(f"{self.name(index)} shows no face.")
        wanted = found[: None if every_face else 1]
        return [align(pixels, face.landmarks, antialias=True) for face in wanted]

    def facts(self, index: int, crops: list[np.ndarray]) -> list[dict[str, Any]]:
        """For each of a photo's crops: the file, what the detector found, and any `flaw`."""
        found, rows = self.detections.get(index, []), []
        is_trusted = self.aligner.when == "never" or self.aligner.trusts_size
        for crop, face in zip(crops, [*found, None], strict=False):
            row: dict[str, Any] = {"file": self.name(index)}
            flaw = flaw_of(crop, face)
            if face:
                row["box"] = face.box.round(1).tolist()
                row["landmarks"] = face.landmarks.astype(float).round(2).tolist()
                row |= {"score": round(face.score, 4), "faces_in_photo": len(found)}
            elif not is_trusted:
                why = "no face was found" if index in self.detections else "there is no --detector"
                flaw = flaw or f"{why}; if it is an aligned crop, use --align never"
            rows.append(row | ({"flaw": flaw} if flaw and not anyway.get() else {}))
        return rows
