"""Embedding a set of faces, and scoring its pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.colors import Normalize
from common.errors import require
from common.inference import Inference, Samples
from common.metrics import Metrics, Roc
from common.weights import identity_of

from .formats.faces import Faces
from .formats.onnx_files import OnnxNetwork
from .weights import Trained

THRESHOLDS = np.arange(0, 4, 0.01)
FOLDS = 10
_PAIRS_AT_ONCE = 4096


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

    def roc_metrics(self) -> Metrics:
        """AUC, and the true accept rate at false accept rates from 1e-6 to 0.1."""
        if self.roc is None:
            return {}
        finest = min(6, finest_rate(int((~self.same).sum())))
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


def pair_cosines(directions: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The cosine of each pair (N, 2) of unit vectors, without holding N of them at once."""
    cosines = np.empty(len(pairs), directions.dtype)
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        some = slice(start, start + _PAIRS_AT_ONCE)
        first, second = directions[pairs[some].T]
        cosines[some] = np.einsum("nd,nd->n", first, second)
    return cosines


class Embeddings(NamedTuple):
    vectors: np.ndarray
    """(N, D): for each face the sum of its embedding and its mirror's, not yet normalised."""
    readable: np.ndarray
    """(N,): False for a face that was skipped. Its vector is zero."""

    def directions(self) -> np.ndarray:
        require(
            np.isfinite(self.vectors).all(), "The network gives NaN. Use an earlier checkpoint."
        )
        return unit_length(self.vectors)


class Embedder:
    """Embeds a set of faces, sharing the work among the ranks."""

    def __init__(
        self, model: nn.Module, normalize: Normalize, inference: Inference, flip: bool = True
    ) -> None:
        self.model, self.normalize, self.inference, self.flip = model, normalize, inference, flip

    @classmethod
    def of(cls, trained: Trained, inference: Inference, flip: bool = True) -> "Embedder":
        normalize = Normalize(*trained.cfg.scaling).to(inference.device)
        has_mirror = isinstance(trained.model, OnnxNetwork) and trained.model.has_mirror
        require(flip or not has_mirror, "This export adds the mirror image itself. Drop --no-flip.")
        return cls(
            trained.model.to(inference.device), normalize, inference, flip and not has_mirror
        )

    def identity(self) -> str:
        """Of all that decides an embedding, so the same for a checkpoint and its safetensors."""
        scaling = torch.cat([self.normalize.scale, self.normalize.shift])
        return identity_of(self.model, scaling, settings="" if self.flip else "no mirror")

    def __call__(self, faces: Samples) -> Embeddings:
        batches, skipped = self.inference.map(self._embed, faces)
        readable = np.ones(len(faces), bool)
        readable[skipped] = False
        vectors = np.zeros((len(faces), batches[0].shape[1]), np.float32)
        vectors[readable] = torch.cat(batches).numpy()
        return Embeddings(vectors, readable)

    @torch.no_grad()
    def of_crops(self, crops: Sequence[np.ndarray]) -> np.ndarray:
        """Of one batch, on this rank alone: the mean of each embedding and its mirror's."""
        pixels = torch.from_numpy(np.stack(crops)).to(self.inference.device)
        return self._embed(pixels).cpu().numpy() / (2 if self.flip else 1)

    def _embed(self, pixels: Tensor) -> Tensor:
        images = self.normalize(pixels)
        if not self.flip:
            return self.model(images).float()
        return self.model(torch.cat([images, images.flip(3)])).float().unflatten(0, (2, -1)).sum(0)


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
