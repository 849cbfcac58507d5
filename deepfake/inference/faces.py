"""What the network found on one face, frame by frame."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..verdicts import Grounds


class Sighting(NamedTuple):
    frame: int
    time: float
    box: list[float]
    classes: np.ndarray
    """The probability of each class."""
    distance: float
    """From the faces that the network knows, or 0."""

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

    def verdict(self, grounds: Grounds) -> str:
        return grounds.verdict(self.score, float(np.mean([s.distance for s in self.sightings])))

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
