"""Two of torch's functions, which are slow on a CPU. Anywhere else these are torch's own."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.precision import is_eager_cpu

_VALUES_AT_ONCE = 1 << 18
"""So many stay in the cache from one operation to the next."""


def conv2d(x: Tensor, kernel: Tensor, groups: int) -> Tensor:
    """`F.conv2d` with same padding, stride 1 and no bias."""
    size = kernel.shape[-1]
    if is_eager_cpu(x) and kernel.shape[2:] == (1, 1) and groups == 1:
        mixed = torch.bmm(kernel.flatten(1).expand(len(x), -1, -1), x.flatten(2))
        return mixed.unflatten(2, x.shape[2:])
    is_wide = kernel.shape[-2] == size > 3 and size % 2 == 1
    if is_eager_cpu(x) and is_wide and groups == len(kernel) == x.shape[1]:
        return _WideDepthwise.apply(x, kernel)
    return F.conv2d(x, kernel, padding="same", groups=groups)


def elu(x: Tensor) -> Tensor:
    return _Elu.apply(x.contiguous()) if is_eager_cpu(x) else F.elu(x)


class _Elu(torch.autograd.Function):
    """max(x, exp(min(x, 0)) − 1). The CPU's own kernel takes nine times as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = torch.empty_like(x)
        parts = (each.view(-1).split(_VALUES_AT_ONCE) for each in (x, result))
        for some, out in zip(*parts, strict=True):
            torch.clamp(some, -20, 0, out=out).mul_(math.log2(math.e)).exp2_().sub_(1)
            torch.maximum(some, out, out=out)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.addcmul(gradient, ctx.saved_tensors[0].clamp_max(0))


class _WideDepthwise(torch.autograd.Function):
    """A depthwise convolution whose kernel's gradient comes from an FFT.

    The CPU has quick code neither for wide padding nor for the gradient of kernels above 3×3.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor) -> Tensor:
        padded = F.pad(x, [kernel.shape[-1] // 2] * 4)
        ctx.save_for_backward(padded, kernel)
        return F.conv2d(padded, kernel, groups=len(kernel))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        padded, kernel = ctx.saved_tensors
        size = kernel.shape[-1]
        lengths = [-(-length // 16) * 16 for length in padded.shape[2:]]  # small prime factors
        spectrum = torch.fft.rfft2(padded, lengths) * torch.fft.rfft2(gradient, lengths).conj()
        of_kernel = torch.fft.irfft2(spectrum.sum(0), lengths)[:, None, :size, :size]
        around = F.pad(gradient, [size // 2] * 4)
        return F.conv2d(around, kernel.flip(2, 3), groups=len(kernel)), of_kernel
