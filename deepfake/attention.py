"""The attention maps, and pooling features with them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class AttentionMaps(nn.Module):
    """Deep features (B, C, H, W) to M non-negative float32 maps that are zero at the border."""

    border_mask: Tensor

    def __init__(self, channels: int, maps: int, width: int | None) -> None:
        super().__init__()
        width = width or channels
        self.conv1 = nn.Conv2d(channels, width, 3, padding=1)
        self.norm1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, maps, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(maps)
        mask = F.pad(torch.ones(1, 1, 20, 20), (2, 2, 2, 2))
        self.register_buffer("border_mask", mask, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        logits = self.norm2(self.conv2(self.norm1(self.conv1(features)).relu()))
        return (F.elu(logits.float()) + 1) * F.interpolate(self.border_mask, logits.shape[2:])


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(maps.shape[2:]) == tuple(size):
        return maps
    return F.interpolate(maps, tuple(size), mode="bilinear", align_corners=True)


def pool(features: Tensor, maps: Tensor) -> Tensor:
    """Sum features (B, N, H, W) over space, weighted by each map of (B, M, H, W): B × M × N."""
    # float32 here: in half precision, a sum over thousands of positions overflows.
    with torch.autocast(features.device.type, enabled=False):
        return maps.flatten(2) @ features.float().flatten(2).mT


def pool_groups(features: Tensor, maps: Tensor) -> Tensor:
    """Sum each group of (B, M·N, H, W) over space, weighted by its own map: B × M × N."""
    # Pooling every group with every map is one small product, and copies no features.
    count = maps.shape[1]
    return pool(features, maps).unflatten(2, (count, -1)).diagonal(dim1=1, dim2=2).mT
