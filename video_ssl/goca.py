"""The loss: every clip predicts the assignments of its video's long clips."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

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
