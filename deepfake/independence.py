"""The regional independence loss, which gives each attention map a region of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.distributed import sum_in_place, world_size

from .attention import pool


def standardise(features: Tensor) -> Tensor:
    """Zero mean and unit deviation over space, for each channel of (B, N, H, W)."""
    deviation, mean = torch.std_mean(features.float(), dim=(2, 3), keepdim=True)
    return (features - mean) / (deviation + 1e-8)


def regional_features(features: Tensor, attention: Tensor) -> Tensor:
    """The paper's V: a unit vector for each image and map, B × M × N."""
    return F.normalize(pool(features, attention), dim=2)


class IndependenceLoss(nn.Module):
    """Pulls real faces to each map's centre, pushes fakes away, and keeps the centres apart.

    The centres are stored only in training mode; the loss uses the moved ones in both modes.
    """

    centres: Tensor
    alpha: Tensor
    track_running_stats = True  # as BN says it: freezing this layer stops its centres

    def __init__(
        self,
        maps: int,
        channels: int,
        alpha: float = 0.05,
        class_margins: tuple[float, float] = (0.2, -0.8),
        centre_margin: float = 0.8,
    ) -> None:
        super().__init__()
        self.class_margins, self.centre_margin = class_margins, centre_margin
        self.register_buffer("centres", torch.zeros(maps, channels))
        self.register_buffer("alpha", torch.tensor(alpha))

    def forward(self, regional: Tensor, labels: Tensor) -> Tensor:
        """`regional` is B × M × N. Label 0 is real, and every other label is a fake."""
        centres = self.move_centres(regional, labels)
        margins = torch.where(labels == 0, *self.class_margins)
        distances = torch.linalg.vector_norm(regional - centres, dim=(1, 2))
        intra = (distances * margins.sign() - margins).relu().mean()
        # The norm's gradient is zero, and not NaN, where two centres coincide.
        gaps = torch.linalg.vector_norm(centres[:, None] - centres, dim=2)
        inter = (self.centre_margin - gaps).relu().triu(1).sum() / (len(centres) * self.alpha)
        return intra + inter

    def move_centres(self, regional: Tensor, labels: Tensor) -> Tensor:
        """c' = c + α · mean((V − c) · [real]), with gradients. Every rank must call it."""
        pull = ((regional - self.centres) * (labels == 0)[:, None, None]).mean(0)
        moved = self.centres + self.alpha * pull
        if self.training:
            self.centres.copy_(sum_in_place(moved.detach().contiguous().clone()) / world_size())
            # The value is the ranks' mean. Their gradients are averaged later, with all the others.
            moved = self.centres.clone() + (moved - moved.detach())
        return moved
