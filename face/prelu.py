"""A PReLU that trains faster on CPUs. Anywhere else it is torch's own."""

from typing import Any

import torch
from torch import Tensor, nn

from common.precision import is_eager_cpu

_VALUES_AT_ONCE = 1 << 18


class PReLU(nn.PReLU):
    def forward(self, x: Tensor) -> Tensor:
        if self.training and is_eager_cpu(x):
            return _VectorisedBackward.apply(x, self.weight)
        return super().forward(x)


class _VectorisedBackward(torch.autograd.Function):
    """torch's backward pass branches on every value. These operations are vectorised."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(x, slopes)
        return x.prelu(slopes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, slopes = ctx.saved_tensors
        of_x = torch.empty_like(x, memory_format=torch.channels_last)
        of_slopes, rows = torch.zeros_like(slopes), _VALUES_AT_ONCE // len(slopes)
        pixels = (each.movedim(1, -1).flatten(0, -2).split(rows) for each in (x, gradient, of_x))
        for inputs, of_outputs, result in zip(*pixels, strict=True):  # each stays in the cache
            of_slopes += torch.clamp_max(inputs, 0, out=result).mul_(of_outputs).sum(0)
            torch.ops.aten.threshold_backward(of_outputs, inputs, 0, grad_input=result)
            result.lerp_(of_outputs, slopes)
        return of_x, of_slopes
