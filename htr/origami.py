"""OrigamiNet: gated convolutions that stretch a page into one column, for CTC to read."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .layers import Depthwise, Pointwise, elu_, layer_norm, layer_norm_pixels, to_folded, to_pixels
from .layout import Layout, Resize

Checkpointing = Literal["none", "blocks", "segments"]


class Stem(nn.Module):
    """Sorts pixels softly into a few shades, filters those widely, and appends the image."""

    def __init__(self, colours: int, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.point, self.depth = Pointwise(colours, channels), Depthwise(channels, 11)

    def forward(self, images: Tensor) -> Tensor:
        pixels = layer_norm(images).permute(2, 3, 0, 1)
        shades = to_pixels(self.point(to_folded(pixels)), self.channels)
        shades = shades.movedim(3, 0).softmax(0).movedim(0, 3)  # slow along a short last axis
        filtered = to_pixels(self.depth(to_folded(shades)), self.channels)
        return to_folded(torch.cat([layer_norm_pixels(filtered), pixels], -1))


class Separable(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.point, self.depth = Pointwise(inputs, outputs), Depthwise(outputs, 3)

    def forward(self, x: Tensor, offset: float = 0.0) -> Tensor:
        return self.depth(self.point(x), offset)


class GateBlock(nn.Module):
    """x + elu(expand(tanh(signal(h)) · sigmoid(gate(h) − 2))), where h = elu(reduce(x))."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.reduce = Separable(channels, half)
        self.signal, self.gate = Separable(half, half), Separable(half, half)
        self.expand = Separable(half, channels)

    def forward(self, x: Tensor) -> Tensor:
        hidden = elu_(self.reduce(x))
        gated = self.signal(hidden).tanh_() * self.gate(hidden, offset=-2.0).sigmoid_()
        return x + elu_(self.expand(gated))


class Transition(nn.Module):
    """A change of width with its ELU, a resize, or both."""

    def __init__(self, inputs: int, outputs: int | None, resize: Resize | None) -> None:
        super().__init__()
        self.point = Pointwise(inputs, outputs) if outputs else None
        self.resize = resize

    def forward(self, x: Tensor) -> Tensor:
        if self.point:
            x = self.point(x)
        if self.resize == "pool":
            x = F.max_pool2d(x, 2)
        elif self.resize == "narrow":
            x = F.max_pool2d(F.pad(x, (0, 0, 0, 1)), 2, stride=(1, 2))
        if self.point:
            x = elu_(x)  # it rises and keeps zero, so it can wait until pooling has left less
        if isinstance(self.resize, tuple):
            x = F.interpolate(x, self.resize, mode="bilinear", align_corners=True)
        return x


class OrigamiNet(nn.Module):
    """Images (B, colours, H, W) in [0, 1] to logits (B, positions, classes). Class 0 is blank."""

    def __init__(self, layout: Layout, classes: int, checkpointing: Checkpointing = "none") -> None:
        super().__init__()
        self.layout, self.classes, self.checkpointing = layout, classes, checkpointing
        self.stem = Stem(layout.colours, layout.stem_channels)
        self.body = nn.Sequential()
        self.channels = layout.stem_channels + layout.colours
        for layer in range(layout.layers):
            self.body.add_module(f"block{layer}", GateBlock(self.channels))
            outputs, resize = layout.channels_after(layer), layout.resizes.get(layer)
            if outputs or resize:
                transition = Transition(self.channels, outputs, resize)
                self.body.add_module(f"transition{layer}", transition)
            self.channels = outputs or self.channels
        self.output = Pointwise(self.channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = layer_norm_pixels(to_pixels(self._features(images), self.channels))
        scores = to_pixels(elu_(self.output(to_folded(features))), self.classes)
        across = 1 if self.layout.reads_pages else 0
        return layer_norm(scores.float().mean(across).transpose(0, 1))

    def _features(self, images: Tensor) -> Tensor:
        parts = [self.stem, *self.body]
        length = math.ceil(math.sqrt(len(parts))) if self.checkpointing == "segments" else 1
        x = images
        for start in range(0, len(parts), length):
            if self.checkpointing != "none" and torch.is_grad_enabled():
                x = checkpoint(_apply, parts[start : start + length], x, use_reentrant=False)
            else:
                x = _apply(parts[start : start + length], x)
        return x


def _apply(parts: list[nn.Module], x: Tensor) -> Tensor:
    for part in parts:
        x = part(x)
    return x
