"""Embedding faces with a network."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.errors import require
from common.inference import Inference, Samples
from common.normalize import Normalize
from common.precision import use_channels_last
from common.weights import identity_of

from .weights import Trained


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
        use_channels_last(trained.model.to(inference.device))
        normalize = Normalize(*trained.cfg.scaling).to(inference.device)
        has_mirror = getattr(trained.model, "has_mirror", False)
        require(flip or not has_mirror, "This export adds the mirror image itself. Drop --no-flip.")
        return cls(trained.model, normalize, inference, flip and not has_mirror)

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
        return self._embed(pixels).cpu().numpy() / (1 + self.flip)

    def directions(self, crops: Sequence[np.ndarray]) -> np.ndarray:
        return unit_length(self.of_crops(crops))

    def _embed(self, pixels: Tensor) -> Tensor:
        embeddings = self.model(images := self.normalize(pixels)).float()
        return embeddings + self.model(images.flip(3)).float() if self.flip else embeddings


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
