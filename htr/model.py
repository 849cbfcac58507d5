"""OrigamiNet: gated convolutions that stretch a page into one column, for CTC to read."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.options import Checkpointing
from common.recompute import in_segments

from .network.functional import conv2d, elu, instance_norm, layer_norm
from .network.layout import Layout, Resize


class _NormedConv(nn.Module):
    """A convolution without bias that keeps the size, and an affine instance norm."""

    def __init__(self, inputs: int, outputs: int, size: int = 1, groups: int = 1) -> None:
        super().__init__()
        self.groups = groups
        kernel = torch.empty(outputs, inputs // groups, size, size)
        self.kernel = nn.Parameter(nn.init.kaiming_uniform_(kernel))
        self.scale = nn.Parameter(torch.ones(outputs))
        self.shift = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return instance_norm(conv2d(x, self.kernel, self.groups), self.scale, self.shift)


class Stem(nn.Module):
    """Sorts pixels softly into a few shades, filters those widely, and appends the image."""

    def __init__(self, colours: int, channels: int) -> None:
        super().__init__()
        self.point = _NormedConv(colours, channels)
        self.depth = _NormedConv(channels, channels, 11, groups=channels)

    def forward(self, images: Tensor) -> Tensor:
        x = layer_norm(images)
        return torch.cat([layer_norm(self.depth(self.point(x).softmax(1))), x], dim=1)


class Separable(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.point = _NormedConv(inputs, outputs)
        self.depth = _NormedConv(outputs, outputs, 3, groups=outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.depth(self.point(x))


class GateBlock(nn.Module):
    """x + elu(expand(tanh(signal(h)) · sigmoid(gate(h) − 2))), where h = elu(reduce(x))."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.reduce = Separable(channels, half)
        self.signal, self.gate = Separable(half, half), Separable(half, half)
        self.expand = Separable(half, channels)

    def forward(self, x: Tensor) -> Tensor:
        hidden = elu(self.reduce(x))
        gated = self.signal(hidden).tanh() * (self.gate(hidden) - 2).sigmoid()
        return x + elu(self.expand(gated))


class Transition(nn.Module):
    """A change of width with its ELU, a resize, or both."""

    def __init__(self, inputs: int, outputs: int | None, resize: Resize | None) -> None:
        super().__init__()
        self.point = _NormedConv(inputs, outputs) if outputs else None
        self.resize = resize

    def forward(self, x: Tensor) -> Tensor:
        if self.point:
            x = self.point(x)
        if self.resize == "pool":
            x = F.max_pool2d(x, 2)
        elif self.resize == "narrow":
            x = F.max_pool2d(F.pad(x, (0, 0, 0, 1)), 2, stride=(1, 2))
        if self.point:
            x = elu(x)  # it rises and keeps zero, so it can wait until pooling has left less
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
        self.output = _NormedConv(self.channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        scores = elu(self.output(layer_norm(self._features(images))))
        scores = scores.to(images.dtype).mean(3 if self.layout.reads_pages else 2)
        return F.layer_norm(scores, scores.shape[1:]).transpose(1, 2)

    def _features(self, images: Tensor) -> Tensor:
        parts = [self.stem, *self.body]
        if self.checkpointing == "none":
            return self.body(self.stem(images))
        length = math.ceil(math.sqrt(len(parts))) if self.checkpointing == "segments" else 1
        return in_segments(parts, images, length)
