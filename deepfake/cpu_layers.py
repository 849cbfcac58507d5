"""Convolutions that train faster on CPUs. Anywhere else they are torch's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import grad

from common.precision import is_eager_cpu

_CHANNELS_AT_ONCE = 32


class GroupedConv(nn.Conv2d):
    """Keeps the size of its input."""

    def __init__(self, inputs: int, outputs: int, kernel: int, groups: int) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2, groups=groups)

    def forward(self, features: Tensor) -> Tensor:
        if _is_plain_case(self, features) and self.bias is not None:
            return _SlicedBackward.apply(features, self.weight, self.bias, self.groups)
        return super().forward(features)


class DepthwiseConv(nn.Conv2d):
    """It pays from 5 × 5 on."""

    def forward(self, features: Tensor) -> Tensor:
        is_depthwise = self.groups == self.in_channels == self.out_channels
        if _is_plain_case(self, features) and is_depthwise and self.bias is None:
            return _ConvolvedBackward.apply(features, self.weight)
        return super().forward(features)


def _is_plain_case(conv: nn.Conv2d, features: Tensor) -> bool:
    """The gradients below are written for an odd, square kernel that keeps the size."""
    reach = conv.kernel_size[0] // 2
    geometry = (conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.padding_mode)
    is_plain = geometry == ((2 * reach + 1,) * 2, (reach, reach), (1, 1), (1, 1), "zeros")
    return is_plain and conv.training and features.ndim == 4 and is_eager_cpu(features)


class _ConvolvedBackward(torch.autograd.Function):
    """Both gradients of a depthwise convolution are such convolutions, whose kernels are quick."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.geometry = {"padding": weight.shape[2] // 2, "groups": len(weight)}
        return F.conv2d(features, weight, **ctx.geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        features, weight = ctx.saved_tensors
        of_each_image = [
            F.conv2d(image, its_gradient[:, None], **ctx.geometry)
            for image, its_gradient in zip(features.split(1), gradient, strict=True)
        ]
        of_weight = torch.cat(of_each_image).sum(0)[:, None]
        return F.conv2d(gradient, weight.flip(2, 3), **ctx.geometry), of_weight


class _SlicedBackward(torch.autograd.Function):
    """Finds the weights' gradient from a few channels at a time, which then stay in the cache."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.groups, ctx.padding = groups, weight.shape[2] // 2
        return F.conv2d(features, weight, bias, padding=ctx.padding, groups=groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        gradient = _packed(gradient)
        of_features = of_weight = None
        if ctx.needs_input_grad[0]:
            geometry = ([1, 1], [ctx.padding] * 2, [1, 1], False, [0, 0], ctx.groups)
            of_features, _, _ = torch.ops.aten.convolution_backward(
                gradient, features, weight, None, *geometry, [True, False, False]
            )
        if ctx.needs_input_grad[1]:
            of_weight = torch.empty_like(weight)
            groups = (features.chunk(ctx.groups, 1), gradient.chunk(ctx.groups, 1))
            for inputs, outputs, rows in zip(*groups, of_weight.chunk(ctx.groups), strict=True):
                outputs = _packed(outputs)
                slices = (inputs.split(_CHANNELS_AT_ONCE, 1), rows.split(_CHANNELS_AT_ONCE, 1))
                for some, part in zip(*slices, strict=True):
                    part[:] = grad.conv2d_weight(_packed(some), part.shape, outputs, 1, ctx.padding)
        return of_features, of_weight, gradient.sum((0, 2, 3)), None


def _packed(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)
