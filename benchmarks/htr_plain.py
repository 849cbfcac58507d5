"""The htr task's formulas, written the plain way: baselines here, and oracles in the tests."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from htr.network.layout import Layout, Resize


def point(inputs: int, outputs: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 1, bias=False)
    return nn.Sequential(conv, nn.InstanceNorm2d(outputs, affine=True))


def depth(channels: int, size: int) -> nn.Module:
    conv = nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels, bias=False)
    return nn.Sequential(conv, nn.InstanceNorm2d(channels, affine=True))


def layer_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[1:])


class Gate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        signal, gate = x.chunk(2, dim=1)
        return signal.tanh() * (gate - 2).sigmoid()


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.sq = nn.Sequential(
            *(point(channels, half), depth(half, 3), nn.ELU()),
            *(point(half, 2 * half), depth(2 * half, 3), Gate()),
            *(point(half, channels), depth(channels, 3), nn.ELU()),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.sq(x)


def resizer(resize: Resize) -> nn.Module:
    if isinstance(resize, tuple):
        return nn.Upsample(resize, mode="bilinear", align_corners=True)
    if resize == "pool":
        return nn.MaxPool2d(2)
    return nn.Sequential(nn.ZeroPad2d((0, 0, 0, 1)), nn.MaxPool2d(2, stride=(1, 2)))


class PlainNet(nn.Module):
    """OrigamiNet in torch's stock layers. Its state dict has the published key names."""

    def __init__(self, layout: Layout, classes: int) -> None:
        super().__init__()
        self.reads_pages, width = layout.reads_pages, layout.stem_channels
        stem = nn.Sequential(point(layout.colours, width), nn.Softmax(1), depth(width, 11))
        self.Initsq = nn.ModuleDict({"Initsq": stem})
        self.Gatesq, width = nn.Sequential(), width + layout.colours
        for layer in range(layout.layers):
            self.Gatesq.append(Block(width))
            if wider := layout.channels_after(layer):
                self.Gatesq.append(point(width, wider)).append(nn.ELU())
                width = wider
            if layer in layout.resizes:
                self.Gatesq.append(resizer(layout.resizes[layer]))
        self.Finsq = nn.Sequential(point(width, classes), nn.ELU())

    def forward(self, images: Tensor) -> Tensor:
        x = layer_norm(images)
        x = torch.cat([layer_norm(self.Initsq["Initsq"](x)), x], dim=1)
        x = self.Finsq(layer_norm(self.Gatesq(x))).mean(3 if self.reads_pages else 2)
        return layer_norm(x).transpose(1, 2)


def plain_warp(page: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Warp a grey page into the box around its moved corners, and resize that. Gives [0, 1]."""
    from skimage import transform

    height, width = page.shape
    corners = np.array([(0, 0), (width, 0), (width, height), (0, height)], float)
    moved = corners + moves
    moved -= moved.min(0)
    back = transform.ProjectiveTransform.from_estimate(moved - 0.5, corners - 0.5)
    box = moved.max(0).round().astype(int)[::-1]
    return transform.resize(transform.warp(page, back, output_shape=box, cval=1.0), page.shape)
