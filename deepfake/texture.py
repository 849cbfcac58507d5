"""Texture enhancement: what is left of shallow features once their local mean is taken away."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import resize


class TextureEnhancement(nn.Module):
    """A dense block with a group of N channels for each attention map."""

    def __init__(self, channels: int, groups: int, inputs: int, window: int = 0) -> None:
        """`inputs` is the feature layer's number of channels. `window` is --texture-window."""
        super().__init__()
        self.window = window
        self.groups, width = groups, groups * channels
        self.extract = nn.Conv2d(inputs, channels, 3, padding=1)
        self.first = nn.Conv2d(width, width, 5, padding=2, groups=groups)

        def layer(inputs: int, kernel: int) -> nn.Module:
            conv = nn.Conv2d(inputs, width, kernel, padding=kernel // 2, groups=groups)
            return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), conv)

        self.dense = nn.ModuleList(layer(pieces * width, 3) for pieces in (1, 2, 3))
        self.merge = layer(4 * width, 1)
        self.norm = nn.BatchNorm2d(width)

    def forward(
        self, features: Tensor, size: Sequence[int], attention: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The textures (B, M·N, H, W), and the local means (B, N, *size) that were taken away."""
        features = self.extract(features)
        means = F.adaptive_avg_pool2d(features, (size[0], size[1]))
        if features.shape[2] > size[0]:
            features = features - F.interpolate(means, features.shape[2:])
        elif self.window:  # no finer than the attention, so a cell's mean would be the cell
            features = features - F.avg_pool2d(
                features, self.window, 1, self.window // 2, count_include_pad=False
            )
        if attention is not None:
            gates = resize(attention.detach(), features.shape[2:]).tanh().to(features.dtype)
            features = _ungroup(_group(features, 1) * _group(gates, self.groups))

        features = self.first(features)
        for layer in self.dense:
            pieces = [_group(each, self.groups) for each in (features, layer(features))]
            features = _ungroup(torch.cat(pieces, dim=-1))
        return self.norm(self.merge(features)).relu_(), means


# Joining along the last axis keeps the channels_last layout, so no convolution has to reorder.


def _group(features: Tensor, groups: int) -> Tensor:
    """(B, M·N, H, W) to (B, H, W, M, N)."""
    return features.movedim(1, -1).unflatten(-1, (groups, -1))


def _ungroup(features: Tensor) -> Tensor:
    return features.flatten(-2).movedim(-1, 1)
