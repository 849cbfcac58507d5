"""Convolutions with instance norm, on a batch that is folded into the channels.

A batch (B, C, H, W) travels as one `channels_last` image (1, B·C, H, W). Instance norm is then
batch norm, a depthwise convolution stays one, and a 1×1 convolution is one matrix product. All
three have fast kernels in that layout, so nothing is reordered between them.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.precision import is_eager_cpu

EPSILON = 1e-5
_LARGE_MAP = 1 << 15
_VALUES_AT_ONCE = 1 << 18
"""So many stay in the cache from one operation to the next."""


def to_pixels(folded: Tensor, channels: int) -> Tensor:
    """(1, B·C, H, W) as (H, W, B, C), which is its order in memory."""
    # Going through one axis makes the gradient come back in that order too.
    return folded.permute(0, 2, 3, 1).flatten().view(*folded.shape[2:], -1, channels)


def to_folded(pixels: Tensor) -> Tensor:
    """(H, W, B, C) as (1, B·C, H, W)."""
    return pixels.contiguous().view(1, *pixels.shape[:2], -1).permute(0, 3, 1, 2)


def layer_norm(batch: Tensor) -> Tensor:
    """Normalise each sample of (B, ...) over all its other axes."""
    return F.layer_norm(batch, batch.shape[1:], eps=EPSILON)


def layer_norm_pixels(pixels: Tensor) -> Tensor:
    """The same for (H, W, B, C)."""
    return layer_norm(pixels.movedim(2, 0)).movedim(0, 2)


class NormedConv(nn.Module):
    """The weights of a convolution without bias, and of the affine instance norm after it."""

    def __init__(self, *kernel_shape: int) -> None:
        super().__init__()
        self.kernel = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(kernel_shape)))
        self.scale = nn.Parameter(torch.ones(kernel_shape[0]))
        self.shift = nn.Parameter(torch.zeros(kernel_shape[0]))

    def normalize(self, folded: Tensor, offset: float = 0.0) -> Tensor:
        samples = folded.shape[1] // len(self.scale)
        shift = self.shift + offset if offset else self.shift
        return instance_norm(folded, _repeat(self.scale, samples), _repeat(shift, samples))


class Pointwise(NormedConv):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(outputs, inputs, 1, 1)

    def forward(self, folded: Tensor) -> Tensor:
        pixels = to_pixels(folded, self.kernel.shape[1])
        height, width, samples, inputs = pixels.shape
        if height * width * samples > _LARGE_MAP and inputs > 1:
            # On so tall a matrix the convolution is quicker. Each row is an image to it.
            rows = pixels.reshape(height, 1, -1, inputs).permute(0, 3, 1, 2)
            mixed = F.conv2d(rows, self.kernel).permute(0, 2, 3, 1)
        else:
            mixed = F.linear(pixels, self.kernel.flatten(1))
        return self.normalize(to_folded(mixed.reshape(height, width, samples, -1)))


class Depthwise(NormedConv):
    def __init__(self, channels: int, size: int) -> None:
        super().__init__(channels, 1, size, size)

    def forward(self, folded: Tensor, offset: float = 0.0) -> Tensor:
        kernel = _repeat(self.kernel, folded.shape[1] // len(self.kernel))
        if kernel.shape[-1] > 3 and is_eager_cpu(folded):
            return self.normalize(_WideDepthwise.apply(folded, kernel), offset)
        return self.normalize(_depthwise(folded, kernel, kernel.shape[-1] // 2), offset)


def instance_norm(folded: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    if folded.shape[2] * folded.shape[3] > _LARGE_MAP and is_eager_cpu(folded):
        return _LargeInstanceNorm.apply(folded, scale, shift)
    return F.batch_norm(folded, None, None, scale, shift, training=True, eps=EPSILON)


def elu_(x: Tensor) -> Tensor:
    if is_eager_cpu(x) and x.is_contiguous(memory_format=torch.channels_last):
        return _Elu.apply(x)
    return F.elu_(x)


def _repeat(weight: Tensor, samples: int) -> Tensor:
    return weight.expand(samples, *weight.shape).flatten(0, 1)


def _depthwise(folded: Tensor, kernel: Tensor, padding: int = 0) -> Tensor:
    return F.conv2d(folded, kernel, padding=padding, groups=len(kernel))


class _LargeInstanceNorm(torch.autograd.Function):
    """Takes the statistics of each column first.

    The CPU's kernel adds pixel after pixel in float32, which drifts over a page of even white.
    """

    @staticmethod
    def forward(ctx: Any, folded: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        _, channels, height, _ = folded.shape
        rows = folded.permute(0, 2, 3, 1).reshape(height, -1)
        means, variances = torch.batch_norm_update_stats(rows, None, None, 0.0)
        means, variances = means.view(-1, channels), variances.view(-1, channels)
        mean = means.mean(0)
        variance = (variances + (means - mean).square()).mean(0)
        ctx.save_for_backward(folded, scale, mean, (variance + EPSILON).rsqrt())
        return F.batch_norm(folded, mean, variance, scale, shift, eps=EPSILON)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        folded, scale, mean, inverse_std = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        return torch.ops.aten.native_batch_norm_backward(
            gradient, folded, scale, None, None, mean, inverse_std, True, EPSILON, [True] * 3
        )


class _Elu(torch.autograd.Function):
    """max(x, exp(min(x, 0)) − 1), in place. The CPU's own kernel takes nine times as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        for some in x.permute(0, 2, 3, 1).view(-1).split(_VALUES_AT_ONCE):
            negative = some.clamp(-20, 0).mul_(math.log2(math.e)).exp2_().sub_(1)
            torch.maximum(some, negative, out=some)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.elu_backward(gradient, 1, 1, 1, True, ctx.saved_tensors[0])


class _WideDepthwise(torch.autograd.Function):
    """A depthwise convolution with same padding, whose kernel's gradient comes from an FFT.

    The CPU has quick code neither for wide padding nor for the gradient of kernels above 3×3.
    """

    @staticmethod
    def forward(ctx: Any, folded: Tensor, kernel: Tensor) -> Tensor:
        padded = F.pad(folded, [kernel.shape[-1] // 2] * 4)
        ctx.save_for_backward(padded, kernel)
        return _depthwise(padded, kernel)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        padded, kernel = ctx.saved_tensors
        size = kernel.shape[-1]
        lengths = [-(-length // 16) * 16 for length in padded.shape[2:]]  # small prime factors
        spectrum = torch.fft.rfft2(padded[0].contiguous(), lengths)
        spectrum *= torch.fft.rfft2(gradient[0].contiguous(), lengths).conj()
        of_kernel = torch.fft.irfft2(spectrum, lengths)[:, None, :size, :size]
        return _depthwise(F.pad(gradient, [size // 2] * 4), kernel.flip(2, 3)), of_kernel
