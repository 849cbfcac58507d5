"""A stock 3 × 3 convolution with a quarter of the products, for inference on a CPU in float32.

This is F(4 × 4, 3 × 3) of Lavin and Gray (2016). cuDNN has it, and torch's CPU kernels do not.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..precision import is_eager_cpu

# A tile's convolution is a product of polynomials: evaluate both, multiply, and interpolate.
_POWERS = torch.tensor([0, 1, -1, 2, -0.5], dtype=torch.float64)[:, None] ** torch.arange(6)
_LEAST_WIDTH, _FEWEST_TILES = 60, 128
"""With fewer channels the transforms cost what is saved, and with fewer tiles the weights do."""


def _values(terms: int) -> Tensor:
    """From a polynomial's coefficients to its values at those five points and at infinity."""
    return torch.cat([_POWERS[:, :terms], torch.eye(terms)[-1:]])


_OF_INPUT, _OF_KERNEL, _TO_OUTPUT = (
    torch.kron(each.contiguous(), each.contiguous()).float()
    for each in (_values(6).inverse().T, _values(3), _values(4).T)
)


def pays_on(device: torch.device) -> bool:
    """With AVX-512 the stock kernel is twice as wide, and we have not measured a gain."""
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"


def suits(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d:
        return False
    is_plain = {*layer.stride, *layer.dilation, layer.groups} == {1}
    is_3_by_3 = (layer.kernel_size, layer.padding, layer.padding_mode) == ((3, 3), (1, 1), "zeros")
    width = 1 / (1 / layer.in_channels + 1 / layer.out_channels)
    return is_plain and is_3_by_3 and width >= _LEAST_WIDTH


def use_winograd(layer: Any) -> None:
    """The layer's weights must not change afterwards. Their transform takes four times the room."""

    @functools.cache
    def kernels() -> Tensor:
        by_place = layer.weight.permute(2, 3, 1, 0).reshape(9, -1)
        return (_OF_KERNEL @ by_place).view(36, layer.in_channels, -1)

    def forward(x: Tensor) -> Tensor:
        *batch, channels, height, width = x.shape
        down, across = -(-height // 4), -(-width // 4)
        if not is_eager_cpu(x) or sum(batch) * down * across < _FEWEST_TILES:
            return nn.Conv2d.forward(layer, x)
        edges = (0, 0, 1, 4 * across - width + 1, 1, 4 * down - height + 1)
        tiles = functional.pad(x.movedim(1, 3), edges).unfold(1, 6, 4).unfold(2, 6, 4)
        values = _OF_INPUT @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
        products = values.view(36, -1, channels) @ kernels()
        tiles = (_TO_OUTPUT @ products.flatten(1)).view(4, 4, len(x), down, across, -1)
        whole = tiles.permute(2, 3, 0, 4, 1, 5).reshape(len(x), 4 * down, 4 * across, -1)
        return (whole[:, :height, :width] + (0 if layer.bias is None else layer.bias)).movedim(3, 1)

    layer.forward = forward
