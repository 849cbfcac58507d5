"""Verification metrics: how well a threshold on the distance tells same from different."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from common.results import Metrics
from common.roc import Roc

from .embedding import Embedder
from .formats.faces import Faces

THRESHOLDS = np.arange(0, 4, 0.01)
FOLDS = 10


@dataclass(frozen=True)
class Comparisons:
    """Pairs of faces, with the truth and the model's opinion."""

    faces: Faces
    pairs: np.ndarray
    """(N, 2) positions in `faces`."""
    same: np.ndarray
    cosines: np.ndarray

    @cached_property
    def roc(self) -> Roc | None:
        """None unless there are pairs of both kinds."""
        return Roc.of(self.cosines, self.same) if 0 < self.same.sum() < len(self.same) else None

    def roc_metrics(self, finest: int) -> Metrics:
        """AUC, and the true accept rate at false accept rates from 10^-finest to 0.1."""
        if self.roc is None:
            return {}
        finest = min(finest, finest_rate(int((~self.same).sum())))
        return {"auc": self.roc.auc()} | {
            f"tar_at_far_1e-{digits}": self.roc.true_rate_at(float(f"1e-{digits}"))
            for digits in range(finest, 0, -1)
        }

    def loss(self) -> float:
        """The cosine embedding loss. Unseen people have no centres for the training loss."""
        return float(np.where(self.same, 1 - self.cosines, self.cosines.clip(0)).mean())


def finest_rate(negatives: int) -> int:
    """N for the lowest false rate of 10^-N at which one error may be made. No lower is measured."""
    return len(str(negatives)) - 1


class EvaluationSet(Protocol):
    @property
    def same(self) -> np.ndarray: ...

    def evaluate(self, embed: Embedder) -> tuple[Metrics, Comparisons]: ...


def cross_validate(distances: np.ndarray, same: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each consecutive fold's accuracy, and its threshold: the first best on the other folds.

    `distances` are squared, between unit vectors. Below the threshold means the same person.
    """
    folds = np.array_split(np.arange(len(same)), min(FOLDS, len(same)))
    correct = np.stack(
        [((distances[fold, None] < THRESHOLDS) == same[fold, None]).sum(0) for fold in folds]
    )
    best = (correct.sum(0) - correct).argmax(1)
    return correct[np.arange(len(folds)), best] / [len(fold) for fold in folds], THRESHOLDS[best]


def fold_order(same: np.ndarray) -> np.ndarray:
    """The pairs' own order. But if all of one kind come first, one that mixes the kinds evenly."""
    if np.count_nonzero(np.diff(same)) > 1:
        return np.arange(len(same))
    places = np.where(same, np.cumsum(same), np.cumsum(~same)) - 0.5
    return np.argsort(places / np.where(same, same.sum(), (~same).sum()), kind="stable")


def pair_cosines(directions: np.ndarray, pairs: np.ndarray, chunk: int = 4096) -> np.ndarray:
    """The cosine of each pair (N, 2) of unit vectors, without holding N of them at once."""
    cosines = np.empty(len(pairs), directions.dtype)
    for start in range(0, len(pairs), chunk):
        first, second = directions[pairs[start : start + chunk].T]
        cosines[start : start + chunk] = np.einsum("nd,nd->n", first, second)
    return cosines
