"""Embedding faces with a network."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.inference import Inference, Samples
from common.normalize import Normalize
from common.precision import use_channels_last

from .weights import Trained


class Embeddings(NamedTuple):
    vectors: np.ndarray
    """(N, D): for each face the sum of its embedding and its mirror's, not yet normalised."""
    readable: np.ndarray
    """(N,): False for a face that was skipped. Its vector is zero."""


class Embedder:
    """Embeds a set of faces, sharing the work among the ranks."""

    def __init__(self, model: nn.Module, normalize: Normalize, inference: Inference) -> None:
        self.model, self.normalize, self.inference = model, normalize, inference

    @classmethod
    def of(cls, trained: Trained, inference: Inference) -> "Embedder":
        use_channels_last(trained.model.to(inference.device))
        normalize = Normalize(*trained.cfg.scaling).to(inference.device)
        return cls(trained.model, normalize, inference)

    def __call__(self, faces: Samples) -> Embeddings:
        batches, skipped = self.inference.map(self._embed, faces)
        readable = np.ones(len(faces), bool)
        readable[skipped] = False
        vectors = np.zeros((len(faces), batches[0].shape[1]), np.float32)
        vectors[readable] = torch.cat(batches).numpy()
        return Embeddings(vectors, readable)

    @torch.no_grad()
    def directions(self, crops: Sequence[np.ndarray]) -> np.ndarray:
        """Unit embeddings of one batch of aligned crops, on this rank alone."""
        pixels = torch.from_numpy(np.stack(crops)).to(self.inference.device)
        return unit_length(self._embed(pixels).cpu().numpy())

    def _embed(self, pixels: Tensor) -> Tensor:
        images = self.normalize(pixels)
        return self.model(images).float() + self.model(images.flip(3)).float()


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
