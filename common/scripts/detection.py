"""Finding faces and their five landmarks, with OpenCV's YuNet."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from ..checkpoint import download_from_hub
from ..errors import UserError, require
from ..files import refuse_empty, utf8_path

HUB_REPOSITORY = "opencv/face_detection_yunet"
HUB_FILE = "face_detection_yunet_2023mar.onnx"
_SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"

# YuNet knows faces of about 10 to 300 pixels. A photo is tried at these lengths of its long side
# until a face is found: a portrait's at the first, a close-up's or a distant one's at the others.
_LONG_SIDES = (480, 192, 1280)
_LARGEST_FACE = 400
SAME_FACE = 0.3
"""The overlap from which two boxes show one face."""


class Detection(NamedTuple):
    box: np.ndarray
    """Left, top, width and height."""
    landmarks: np.ndarray
    """(5, 2): the eyes, the nose's tip and the mouth's corners, left to right in the picture."""
    score: float


def overlap(first: np.ndarray, second: np.ndarray) -> float:
    """The intersection of two boxes over their union."""
    ends = np.minimum(first[:2] + first[2:], second[:2] + second[2:])
    shared = (ends - np.maximum(first[:2], second[:2])).clip(0).prod()
    return float(shared / max(first[2:].prod() + second[2:].prod() - shared, 1e-9))


class Detector:
    def __init__(self, weights: Path | None = None, min_score: float = 0.7) -> None:
        require(0 <= min_score <= 1, f"--min-score lies from 0 to 1, such as 0.7, not {min_score}.")
        weights = weights or _download()
        require(weights.is_file(), f"--detector: no file {weights}. Give YuNet's {HUB_FILE}.")
        refuse_empty(weights)
        getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # silent; 4.11 has it in cv2 itself
        self._settings = weights, min_score
        self._idle = [self._open()]
        """A network has state, so each thread takes one of its own."""

    def _open(self) -> Any:
        weights, min_score = self._settings
        try:
            with utf8_path(weights) as name:
                network = cv2.FaceDetectorYN.create(str(name), "", (64, 64), min_score)
            network.detect(np.zeros((64, 64, 3), np.uint8))
        except cv2.error:
            raise UserError(f"--detector: {weights} is damaged or not {HUB_FILE}.") from None
        return network

    def __call__(self, pixels: np.ndarray, every_size: bool = False) -> list[Detection]:
        """The faces in an RGB photo.

        `every_size` goes on after the first face, to find far smaller or larger ones beside it.
        """
        faces: list[Detection] = []
        for _, found in self.search(pixels):
            faces += found
            if faces and not every_size:
                break
        return faces

    def search(
        self, pixels: np.ndarray, scales: Sequence[float] = ()
    ) -> Iterator[tuple[float, list[Detection]]]:
        """For each scale, by default all, the faces that those before it have not found."""
        known: list[Detection] = []
        usual = (min(1.0, side / max(pixels.shape[:2])) for side in _LONG_SIDES)
        for scale in dict.fromkeys(scales or usual):
            found = [
                face
                for face in self._detect(pixels, scale)
                if all(overlap(face.box, other.box) < SAME_FACE for other in known)
            ]
            known += found
            yield scale, found

    def _detect(self, pixels: np.ndarray, scale: float) -> list[Detection]:
        full = np.array(pixels.shape[1::-1])
        size = (full * scale).round().astype(int).clip(1)
        if scale < 0.5:  # averaging is quick only over whole blocks
            pixels = cv2.resize(pixels, (2 * size).tolist())
        small = cv2.resize(pixels, size.tolist())
        # A border lets it find a face that fills the picture, unless that is too large anyway.
        border = max(16, int(size.max()) // 8) if size.max() <= _LARGEST_FACE else 16
        bgr = cv2.cvtColor(small, cv2.COLOR_RGB2BGR)
        padded = cv2.copyMakeBorder(bgr, border, border, border, border, cv2.BORDER_CONSTANT)
        try:
            network = self._idle.pop()
        except IndexError:
            network = self._open()
        network.setInputSize(padded.shape[1::-1])
        _, rows = network.detect(padded)
        self._idle.append(network)
        back = full / size
        return [
            Detection(
                np.concatenate([(row[:2] - border) * back, row[2:4] * back]),
                (row[4:14].reshape(5, 2) - border) * back,
                float(row[14]),
            )
            for row in ([] if rows is None else rows)
        ]


def _download() -> Path:
    address = Path("hf:", HUB_REPOSITORY, HUB_FILE)
    return download_from_hub(address, _SHA256, "Or fetch it elsewhere, and pass it as --detector.")
