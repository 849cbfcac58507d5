"""The loss: every clip predicts the assignments of its video's long clips."""

from dataclasses import dataclass
from typing import Any

import torch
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

    def __call__(self, scores: Tensor, queued: Tensor | None = None) -> Tensor:
        """The mean of `−Σ q · log_softmax(S / temperature)` over pairs of different clips.

        `scores` is (modality, clip, video, K) with the long clips first, and `queued` is
        (modality, long clip, slot, K). Every rank must call it.
        """
        targets = self.targets(scores[:, : self.long_clips].detach(), queued)
        together = (0, 1) if self.mode == "mixed" else (1,)
        return _CrossEntropyOfPairs.apply(scores, targets, together, self.temperature)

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


class _CrossEntropyOfPairs(torch.autograd.Function):
    """The loss is linear in q, so each clip meets the sum of the other clips' targets once.

    The gradient is written into one buffer on the way, where autograd would fill several.
    """

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, targets: Tensor, together: tuple[int, ...], temperature: float
    ) -> Tensor:
        total, long_clips = targets.sum(together, keepdim=True), targets.shape[1]
        others = scores.numel() // total.numel() - 1
        pairs = targets.shape[:-1].numel() * others
        gradient, terms = torch.empty_like(scores), []
        for clip in range(scores.shape[1]):
            wanted = total[:, 0] - targets[:, clip] if clip < long_clips else total[:, 0]
            logits = scores[:, clip] / temperature
            terms.append(logits.log_softmax(-1).mul_(wanted).sum())
            predicted = logits.softmax(-1).mul_(wanted.sum(-1, keepdim=True))
            gradient[:, clip] = predicted.sub_(wanted)
        ctx.save_for_backward(gradient)
        ctx.divisor = pairs * temperature
        return -torch.stack(terms).sum() / pairs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * (upstream / ctx.divisor), None, None, None
