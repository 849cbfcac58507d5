"""Fake, real or unsure. A score counts only for a face like those that the network learnt from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor

from common.errors import require

VERDICTS = ("fake", "real", "unsure")
ONE_IN = 20
"""One real video of so many may lie above the threshold."""
NO_VERDICTS = (
    f"There are no verdicts, since these weights were not validated on {ONE_IN - 1} real videos "
    "or more."
)
_AXES = 64
"""Further ones vary too little to matter, and would only swell an export's metadata."""


@dataclass(frozen=True)
class KnownFaces:
    """How the training crops' features are distributed."""

    mean: np.ndarray
    deviation: np.ndarray
    axes: np.ndarray
    """Those along which the standardised features vary most, each scaled by √(λ / (1 + λ))."""

    @classmethod
    def of(cls, appearances: Tensor) -> Self:
        rows = appearances.double().numpy()
        mean, deviation = rows.mean(0), rows.std(0)
        deviation = deviation + 1e-3 * deviation.mean() + 1e-9  # a dead channel may wake
        scaled = (rows - mean) / deviation / len(rows) ** 0.5
        _, lengths, axes = np.linalg.svd(scaled, full_matrices=False)
        return cls(mean, deviation, (axes * (lengths / np.hypot(1, lengths))[:, None])[:_AXES])


def distances_from(known: KnownFaces | None, appearances: Tensor) -> np.ndarray:
    """Squared Mahalanobis distances, with the correlation shrunk halfway to none. 0 from none."""
    if not known:
        return np.zeros(len(appearances))
    require(
        appearances.shape[1] == len(known.mean),
        "The verdicts in --checkpoint rest on other features of a face than model.py now gives. "
        "Use the code that trained it, or train on from it with --init and --val-data.",
    )
    scaled = (appearances.cpu().double().numpy() - known.mean) / known.deviation
    return np.square(scaled).sum(1) - np.square(scaled @ known.axes.T).sum(1)


@dataclass(frozen=True)
class Grounds:
    """What a verdict rests on."""

    threshold: float
    known: KnownFaces | None = None
    """None where a user's own threshold is all there is."""
    limit: float = np.inf
    """The distance beyond which a face is unlike the known ones."""

    @classmethod
    def fit(cls, known: KnownFaces, real: np.ndarray, distances: Sequence[np.ndarray]) -> Self:
        """From validation: the real videos' scores, and each set's videos' distances."""
        return cls(rarely_passed(real), known, max(map(_fence, distances)))

    def verdict(self, score: float, distance: float) -> str:
        return "unsure" if distance > self.limit else "fake" if score > self.threshold else "real"

    def stored(self) -> dict[str, Any]:
        """Plain values, for a checkpoint or an export."""
        arrays = {name: values.tolist() for name, values in vars(self.known).items()}
        return {"threshold": self.threshold, "limit": self.limit, "known": arrays}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        known = KnownFaces(**{name: np.array(each) for name, each in stored["known"].items()})
        return cls(stored["threshold"], known, stored["limit"])


def can_fit(real_videos: int) -> bool:
    """A new video passes the highest of n with a chance of 1 in n + 1."""
    return real_videos + 1 >= ONE_IN


def rarely_passed(values: np.ndarray) -> float:
    """The lowest of them that at most one in twenty new values will exceed."""
    return float(np.sort(values)[-((len(values) + 1) // ONE_IN)])


def _fence(distances: np.ndarray) -> float:
    """Tukey's, so that one odd video cannot make every face familiar. It leaves a tenth at most."""
    low, high, least = np.quantile(distances, (0.25, 0.75, 0.9))
    return float(max(least, high + 1.5 * (high - low)))


def gravest(verdicts: Iterable[str]) -> str:
    """A video's verdict, from its faces'."""
    return min(verdicts, key=("fake", "unsure", "real").index)
