"""The loss: every clip predicts the assignments of its video's long clips.

Beside it are the term that keeps the prototypes apart, and the queue that joins the assignment.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.distributed import all_gather, share_of

from .options import Mode
from .sinkhorn import log_assign


@dataclass(frozen=True)
class SwappedPrediction:
    mode: Mode = "guided"
    long_clips: int = 2
    temperature: float = 0.1
    epsilon: float = 0.02
    prior_epsilon: float = 0.03
    cycles: int = 1
    iterations: int = 3
    released_sign: bool = False
    scale: float = 1.0

    def __call__(self, scores: Tensor, queued: Tensor | None = None) -> Tensor:
        """The mean of `−Σ q · log_softmax(S / temperature)` over pairs of different clips.

        `scores` is (modality, clip, video, K) with the long clips first, and `queued` is
        (modality, long clip, slot, K). Every rank must call it.
        """
        targets = self.targets(scores[:, : self.long_clips].detach(), queued)
        log_predictions = (scores / self.temperature).log_softmax(-1)
        # The loss is linear in q, so each clip meets the sum of the other clips' targets once.
        total = targets.sum((0, 1) if self.mode == "mixed" else 1, keepdim=True)
        of_others = total - F.pad(targets, (0, 0, 0, 0, 0, scores.shape[1] - self.long_clips))
        pairs = targets.shape[:-1].numel() * (scores.numel() // total.numel() - 1)
        return -(of_others * log_predictions).sum() / (pairs / self.scale)

    def targets(self, scores: Tensor, queued: Tensor | None = None) -> Tensor:
        """The long clips' assignments, in the shape of their scores."""
        videos = scores.shape[2]
        if queued is not None:
            scores = torch.cat([scores, queued], dim=2)
        assigned = log_assign(scores, self.epsilon, iterations=self.iterations)
        for _ in range(self.cycles if self.mode == "guided" else 0):
            assigned = log_assign(
                scores,
                self.epsilon,
                assigned.flip(0),  # each modality's prior is the other's result
                self.prior_epsilon,
                iterations=self.iterations,
                released_sign=self.released_sign,
            )
        return assigned[:, :, :videos].softmax(-1)


def prototype_spread_loss(prototypes: Tensor) -> Tensor:
    """Mean of 1 + cosine to each prototype's nearest neighbour; rows (K, D) are unit length."""
    with torch.no_grad():
        nearest = (prototypes @ prototypes.T).fill_diagonal_(-2).argmax(1)
    return 1 + (prototypes * prototypes.index_select(0, nearest)).sum(1).mean()


class EmbeddingQueue:
    """The long clips' embeddings from recent steps, which make a small batch look larger.

    It holds (modality, long clip, slot, D), newest first. Every rank keeps all of it.
    """

    def __init__(self, embeddings: Tensor) -> None:
        self.embeddings, self.filled = embeddings, 0
        self.length = embeddings.shape[2]

    def share(self) -> Tensor | None:
        """The slots that this rank adds to the assignment; None until the queue is full."""
        if not self.length or self.filled < self.length:
            return None
        mine = share_of(self.length)
        return self.embeddings[:, :, mine.start : mine.stop]

    def push(self, embeddings: Tensor) -> None:
        """Add every rank's (modality, long clip, video, D). Every rank must call it."""
        if self.length:
            newest = all_gather(embeddings.detach().movedim(2, 0)).movedim(0, 2)
            self.embeddings = torch.cat([newest, self.embeddings], dim=2)[:, :, : self.length]
            self.filled = min(self.length, self.filled + newest.shape[2])

    def state_dict(self) -> dict[str, Any]:
        return {"embeddings": self.embeddings.contiguous(), "filled": self.filled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.embeddings.copy_(state["embeddings"])
        self.filled = state["filled"]
