"""The paper's IR network, from a 112 × 112 face to an embedding. backbones.py has the others."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

SIZE = 112
IR_UNITS = {50: (3, 4, 14, 3), 101: (3, 13, 30, 3), 152: (3, 8, 36, 3)}
_VALUES_AT_ONCE = 1 << 18


def improved_resnet(
    units: Sequence[int],
    embedding_size: int,
    widths: Sequence[int] = (64, 128, 256, 512),
    *,
    excite: bool = False,
    stem_stride: int = 1,
    inner_norm: bool = False,
) -> nn.Module:
    """ArcFace's IR network, IR-SE with `excite`, or AdaFace's with `inner_norm`."""
    body, width, side = [], widths[0], SIZE // stem_stride
    for stage_width, count in zip(widths, units, strict=True):
        for unit in range(count):
            body.append(ImprovedUnit(width, stage_width, 1 if unit else 2, excite, inner_norm))
            width = stage_width
        side = (side + 1) // 2
    network = named_layers(
        stem=conv_norm(3, widths[0], 3, stem_stride),
        body=nn.Sequential(*body),
        output=flat_output(width, side, embedding_size, dropout=0.4, affine=False),
    )
    linear: Any = network.get_submodule("output.linear")
    nn.init.kaiming_normal_(linear.weight, mode="fan_out", nonlinearity="relu")
    nn.init.zeros_(linear.bias)
    return network


class ImprovedUnit(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, stride: int, excite: bool, inner_norm: bool
    ) -> None:
        super().__init__()
        self.stride = stride
        self.shortcut = None
        if inputs != outputs:
            self.shortcut = conv_norm(inputs, outputs, 1, stride, activate=False)
        self.branch = named_layers(
            norm1=nn.BatchNorm2d(inputs),
            conv1=nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            **({"inner_norm": nn.BatchNorm2d(outputs)} if inner_norm else {}),
            prelu=PReLU(outputs),
            conv2=nn.Conv2d(outputs, outputs, 3, stride, padding=1, bias=False),
            norm2=nn.BatchNorm2d(outputs),
            excite=SqueezeExcitation(outputs) if excite else nn.Identity(),
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.shortcut is not None:
            return self.branch(x) + self.shortcut(x)
        return self.branch(x) + (x if self.stride == 1 else x[..., :: self.stride, :: self.stride])


class SqueezeExcitation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(width, width // 16, 1, bias=False)
        self.expand = nn.Conv2d(width // 16, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.expand(self.reduce(x.mean((2, 3), keepdim=True)).relu()).sigmoid()


def conv_norm(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, activate: bool = True
) -> nn.Module:
    return named_layers(
        conv=nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        norm=nn.BatchNorm2d(outputs),
        prelu=PReLU(outputs) if activate else nn.Identity(),
    )


def flat_output(
    width: int, side: int, embedding_size: int, dropout: float, affine: bool
) -> nn.Module:
    return named_layers(
        norm=nn.BatchNorm2d(width),
        dropout=nn.Dropout(dropout),
        flatten=nn.Flatten(),
        linear=nn.Linear(width * side * side, embedding_size),
        embedding_norm=nn.BatchNorm1d(embedding_size, affine=affine),
    )


def named_layers(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class PReLU(nn.PReLU):
    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.is_cpu and not torch.compiler.is_compiling():
            return _VectorisedBackward.apply(x, self.weight)
        return super().forward(x)


class _VectorisedBackward(torch.autograd.Function):
    """torch's backward pass branches on every value. These operations are vectorised."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(x, slopes)
        return x.prelu(slopes.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, slopes = ctx.saved_tensors
        of_x = torch.empty_like(x, memory_format=torch.channels_last)
        of_slopes, rows = torch.zeros_like(slopes), _VALUES_AT_ONCE // len(slopes)
        pixels = (each.movedim(1, -1).flatten(0, -2).split(rows) for each in (x, gradient, of_x))
        for inputs, of_outputs, result in zip(*pixels, strict=True):  # each stays in the cache
            of_slopes += torch.clamp_max(inputs, 0, out=result).mul_(of_outputs).sum(0)
            torch.ops.aten.threshold_backward(of_outputs, inputs, 0, grad_input=result)
            result.lerp_(of_outputs, slopes.to(x.dtype))
        return of_x, of_slopes
