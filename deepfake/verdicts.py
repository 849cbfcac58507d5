"""From a video or an image to a probability for every face in it, with the evidence."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image

from common.errors import UnreadableSample
from common.images import IMAGE_SUFFIXES, read_image, to_square
from common.precision import use_channels_last
from common.videos import Frame, Video

from .manifest import CropSettings
from .model import Trained, build_normalize
from .networks import MultiAttentionNetwork
from .scoring import probabilities
from .tracking import FindFaces, Track, Tracker, crop_face


class Sighting(NamedTuple):
    frame: int
    time: float
    box: list[float]
    classes: np.ndarray
    """The probability of each class."""

    @property
    def score(self) -> float:
        return float(1 - self.classes[0])


class Evidence(NamedTuple):
    sighting: Sighting
    crop: np.ndarray
    attention: np.ndarray | None
    """M × H × W; None for a network that has no attention."""


@dataclass
class Face:
    evidence: Evidence
    """Of the most suspicious frame."""
    sightings: list[Sighting] = field(default_factory=list)

    @property
    def score(self) -> float:
        return float(np.mean([sighting.score for sighting in self.sightings]))

    def record(self, class_names: list[str] | None) -> dict[str, Any]:
        result: dict[str, Any] = {"probability": self.score}
        if class_names and len(class_names) > 2:
            means = np.mean([sighting.classes for sighting in self.sightings], axis=0)
            result["classes"] = dict(zip(class_names, means.tolist(), strict=True))
        frames = [
            {"frame": s.frame, "time": round(s.time, 4), "box": s.box, "probability": s.score}
            for s in self.sightings
        ]
        return result | {"frames": frames}


class _Crop(NamedTuple):
    track: Track
    frame: int
    time: float
    pixels: np.ndarray


@dataclass
class Examiner:
    trained: Trained
    device: torch.device
    finder: Callable[[], FindFaces]
    """Makes the detector, which crops that are given as such do not need."""
    crop: Literal["auto", "always", "never"] = "auto"
    every: int = 1
    batch_size: int = 64

    def __post_init__(self) -> None:
        use_channels_last(self.trained.model.to(self.device))
        self._normalize = build_normalize().to(self.device)
        self._size = self.trained.cfg.input_size
        self._settings = CropSettings(**self.trained.crops or {"size": self._size})

    def __call__(self, path: Path) -> list[Face]:
        """The faces, in the order of their first appearance."""
        faces: dict[Track, Face] = {}
        for batch in _batches(self._crops(path), self.batch_size):
            for crop, classes, attention in zip(batch, *self._judge(batch), strict=True):
                box = crop.track.boxes[crop.frame].astype(float).round(1).tolist()
                sighting = Sighting(crop.frame, crop.time, box, classes)
                evidence = Evidence(sighting, crop.pixels, attention)
                face = faces.setdefault(crop.track, Face(evidence))
                face.sightings.append(sighting)
                if sighting.score > face.evidence.sighting.score:
                    face.evidence = evidence
        if not faces:
            raise UnreadableSample(f"{path} shows no face. If it is a crop, use --crop never.")
        return list(faces.values())

    def _crops(self, path: Path) -> Iterator[_Crop]:
        is_crop, settings = self.crop == "never", self._settings
        frames: Iterable[Frame]
        if path.suffix.lower() in IMAGE_SUFFIXES:
            frames = [Frame(0, 0.0, pixels := read_image(path))]
            is_crop |= self.crop == "auto" and pixels.shape[:2] == (settings.size, settings.size)
        else:
            frames = Video(path).frames(self.every)
        tracker = Tracker(_whole_picture if is_crop else self.finder())
        for frame in frames:
            for track in tracker.look(frame):
                pixels = frame.pixels
                if not is_crop:  # by way of the stored size, as in training
                    pixels = crop_face(pixels, track.last_box, settings.scale, settings.size)
                pixels = to_square(Image.fromarray(pixels), self._size)
                yield _Crop(track, frame.number, frame.time, pixels)

    @torch.no_grad()
    def _judge(self, crops: list[_Crop]) -> tuple[np.ndarray, Any]:
        pixels = torch.from_numpy(np.stack([crop.pixels for crop in crops]))
        model, images = self.trained.model, self._normalize(pixels.to(self.device))
        if not isinstance(model, MultiAttentionNetwork):
            return probabilities(model(images)), [None] * len(crops)
        details = model(images, details=True)
        return probabilities(details.logits), details.attention.cpu().numpy()


def _whole_picture(pixels: np.ndarray) -> list[np.ndarray]:
    return [np.array([0, 0, *pixels.shape[1::-1]], float)]


def _batches(crops: Iterator[_Crop], size: int) -> Iterator[list[_Crop]]:
    while batch := [crop for _, crop in zip(range(size), crops, strict=False)]:
        yield batch
