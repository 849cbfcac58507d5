"""Noticing that a run has collapsed, which the loss alone can look content with."""

import math

import torch
from torch import Tensor

from common.distributed import sum_in_place, world_size

from .options import Config

_NEAR_UNIFORM, _LEAST_RANK, _SMOOTHING = 0.02, 1.2, 0.2
_LAST_STEPS = 20


class CollapseWatch:
    """Counts the steps in a row whose loss is that of uniform predictions, or whose embeddings
    span one direction. A healthy run may pass through either, so it is given some time."""

    def __init__(self, cfg: Config, total: int, device: torch.device) -> None:
        self._cfg, self._total, self._patience = cfg, total, min(max(50, total // 5), 2000)
        self._excess = torch.ones((), device=device)
        self._streaks = torch.zeros(2, device=device)

    @torch.no_grad()
    def observe(self, loss: Tensor, embeddings: Tensor) -> None:
        """A micro-batch's swapped loss and unit (modality, clip, video, D). Every rank calls it."""
        rows = embeddings[:, : self._cfg.long_clips].flatten(1, 2)
        moments = rows.mT @ rows
        totals = sum_in_place(torch.cat([loss.view(1), moments.flatten()])) / world_size()
        moments = totals[1:].view_as(moments)
        ranks = rows.shape[1] ** 2 / moments.square().sum((1, 2))  # the participation ratio
        excess = totals[0] / self._cfg.loss_scale - math.log(self._cfg.prototypes)
        self._excess.lerp_(excess, _SMOOTHING)
        signs = torch.stack([self._excess.abs() < _NEAR_UNIFORM, ranks.min() < _LEAST_RANK])
        self._streaks = (self._streaks + 1 / self._cfg.accumulate) * signs

    def verdict(self, done: int) -> str | None:
        """The message, if it has collapsed. It waits for the device only when the log does."""
        cfg, is_last = self._cfg, done == self._total
        if cfg.anyway or (done % cfg.log_every and not is_last):
            return None
        uniform, flat = self._streaks.tolist()
        if (steps := round(max(uniform, flat))) < (_LAST_STEPS if is_last else self._patience):
            return None
        sign = "all videos have had nearly one embedding"
        if uniform >= flat:
            sign = f"the loss has been that of uniform predictions, ln {cfg.prototypes}"
        cause = "The likely cause is too high a learning rate, or videos that hardly differ. "
        cause += "Lower --lr or --epsilon, or narrow --short-side"
        if cfg.color_jitter or cfg.grey:
            cause = "The likely cause is colour jitter on footage from one camera. "
            cause += "Pass --color-jitter 0 --grey 0 --blur 0"
        return (
            f"The run has collapsed: for {steps:,} steps, {sign}. Step {done:,} is saved. "
            f"{cause}, with a new --out. A small batch does it too: raise --batch-size from "
            f"{cfg.batch_size:,}. To go on as it is, pass --anyway."
        )
