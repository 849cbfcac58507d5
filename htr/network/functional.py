"""The network's norms, convolution and ELU. Each takes and gives what torch's function does.

They differ where a page's millions of values trouble a kernel, or where torch's is slow on a CPU.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.precision import is_eager_cpu

EPSILON = 1e-5


def instance_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Normalise each channel of each sample of (B, C, H, W), then scale and shift it."""
    if torch.compiler.is_exporting():
        return _standardise(x, first_axis=2) * scale[:, None, None] + shift[:, None, None]
    if len(x) > 1:
        return F.instance_norm(x, weight=scale, bias=shift, eps=EPSILON)
    # The same for the one page that a GPU takes, without two launches to repeat the weights.
    return F.batch_norm(x.contiguous(), None, None, scale, shift, training=True, eps=EPSILON)


def layer_norm(batch: Tensor) -> Tensor:
    """Normalise each sample of (B, ...) over all its other axes."""
    if torch.compiler.is_exporting():
        return _standardise(batch, first_axis=1)
    if is_eager_cpu(batch):
        return F.layer_norm(batch, batch.shape[1:], eps=EPSILON)
    # By a reduction: CUDA's layer norm would leave each page to one block of threads.
    batch = batch.to(torch.promote_types(batch.dtype, torch.float32))
    variance, mean = torch.var_mean(batch, tuple(range(1, batch.ndim)), correction=0, keepdim=True)
    return (batch - mean) * (variance + EPSILON).rsqrt()


def _standardise(x: Tensor, first_axis: int) -> Tensor:
    """Means are taken an axis at a time. In onnxruntime, one sum over a whole page drifts."""

    def mean(values: Tensor) -> Tensor:
        for axis in reversed(range(first_axis, values.ndim)):
            values = values.mean(axis, keepdim=True)
        return values

    centred = x - mean(x)
    return centred * (mean(centred * centred) + EPSILON).rsqrt()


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
