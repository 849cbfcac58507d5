"""OrigamiNet on an ordinary batch (B, C, H, W), for export.

Folded into the channels, the batch's size would become part of the graph.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import EPSILON, Depthwise, NormedConv
from .origami import OrigamiNet


class StockNet(nn.Module):
    def __init__(self, model: OrigamiNet) -> None:
        super().__init__()
        self.net = copy.deepcopy(model)
        for path, layer in list(self.net.named_modules()):
            if isinstance(layer, NormedConv):
                self.net.set_submodule(path, _StockConv(layer))

    def forward(self, images: Tensor) -> Tensor:
        net, x = self.net, _layer_norm(images)
        filtered = net.stem.depth(net.stem.point(x).softmax(1))
        x = net.body(torch.cat([_layer_norm(filtered), x], dim=1))
        scores = F.elu(net.output(_layer_norm(x))).mean(3 if net.layout.reads_pages else 2)
        return _layer_norm(scores).transpose(1, 2)


class _StockConv(nn.Module):
    def __init__(self, layer: NormedConv) -> None:
        super().__init__()
        self.kernel, self.scale, self.shift = layer.kernel, layer.scale, layer.shift
        self.groups = len(layer.kernel) if isinstance(layer, Depthwise) else 1

    def forward(self, x: Tensor, offset: float = 0.0) -> Tensor:
        x = F.conv2d(x, self.kernel, padding=self.kernel.shape[-1] // 2, groups=self.groups)
        return _standardise(x, 2) * self.scale[:, None, None] + (self.shift + offset)[:, None, None]


def _layer_norm(x: Tensor) -> Tensor:
    return _standardise(x, 1)


def _standardise(x: Tensor, first_axis: int) -> Tensor:
    """Means are taken an axis at a time. One float32 sum over a whole page drifts."""

    def mean(values: Tensor) -> Tensor:
        for axis in reversed(range(first_axis, values.ndim)):
            values = values.mean(axis, keepdim=True)
        return values

    centred = x - mean(x)
    return centred * (mean(centred * centred) + EPSILON).rsqrt()
