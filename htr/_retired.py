"""What a release offered and nothing here uses any more. `__init__.py` keeps it importable."""

import copy
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import functional, model, predict
from .formats import cropping
from .functional import layer_norm

EPSILON = functional.EPSILON

# The layers once took a batch (B, C, H, W) that was folded into the channels, as (1, B·C, H, W).


def to_pixels(folded: Tensor, channels: int) -> Tensor:
    return folded.permute(0, 2, 3, 1).reshape(*folded.shape[2:], -1, channels)


def to_folded(pixels: Tensor) -> Tensor:
    return pixels.reshape(1, *pixels.shape[:2], -1).permute(0, 3, 1, 2)


def layer_norm_pixels(pixels: Tensor) -> Tensor:
    return layer_norm(pixels.movedim(2, 0)).movedim(0, 2)


def instance_norm(folded: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.instance_norm(folded, scale, shift)


def elu_(x: Tensor) -> Tensor:
    return F.elu_(x)


def _unfold(x: Tensor, channels: int) -> Tensor:
    return x.reshape(-1, channels, *x.shape[2:])


def _fold_as(y: Tensor, x: Tensor) -> Tensor:
    return y.reshape(len(x), -1, *y.shape[2:])


class NormedConv(nn.Module):
    def __init__(self, *kernel_shape: int) -> None:
        super().__init__()
        self.kernel = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(kernel_shape)))
        self.scale = nn.Parameter(torch.ones(kernel_shape[0]))
        self.shift = nn.Parameter(torch.zeros(kernel_shape[0]))

    def normalize(self, folded: Tensor, offset: float = 0.0) -> Tensor:
        normed = instance_norm(_unfold(folded, len(self.scale)), self.scale, self.shift + offset)
        return _fold_as(normed, folded)


class Pointwise(NormedConv):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(outputs, inputs, 1, 1)

    def forward(self, folded: Tensor) -> Tensor:
        mixed = F.conv2d(_unfold(folded, self.kernel.shape[1]), self.kernel)
        return self.normalize(_fold_as(mixed, folded))


class Depthwise(NormedConv):
    def __init__(self, channels: int, size: int) -> None:
        super().__init__(channels, 1, size, size)

    def forward(self, folded: Tensor, offset: float = 0.0) -> Tensor:
        x = _unfold(folded, channels := len(self.kernel))
        filtered = F.conv2d(x, self.kernel, padding="same", groups=channels)
        return self.normalize(_fold_as(filtered, folded), offset)


class Stem(model.Stem):
    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).flatten(0, 1)[None]


class Separable(model.Separable):
    def forward(self, x: Tensor, offset: float = 0.0) -> Tensor:
        return _fold_as(super().forward(_unfold(x, self.point.kernel.shape[1])), x) + offset


class GateBlock(model.GateBlock):
    def forward(self, x: Tensor) -> Tensor:
        return _fold_as(super().forward(_unfold(x, len(self.expand.depth.kernel))), x)


class Transition(model.Transition):
    def forward(self, x: Tensor) -> Tensor:
        channels = self.point.kernel.shape[1] if self.point else x.shape[1]
        return _fold_as(super().forward(_unfold(x, channels)), x)


class StockNet(nn.Module):
    def __init__(self, model: model.OrigamiNet) -> None:
        super().__init__()
        self.net = copy.deepcopy(model)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)


# A PAGE or ALTO file was once called a layout, as the network's plan is.


class Source(NamedTuple):
    layout: Path
    image: Path
    name: str


def match_images(
    layouts: list[Path], image_root: Path | None, skip_unreadable: bool, skipped: list[str]
) -> list[Source]:
    return [
        Source(*s) for s in cropping.match_images(layouts, image_root, skip_unreadable, skipped)
    ]


class Job(predict.Job):
    is_layout = predict.Job.is_xml


def find_jobs(paths: list[Path]) -> list[Job]:
    return [Job(*job) for job in predict.find_jobs(paths)]
