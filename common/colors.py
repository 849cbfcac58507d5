"""Colours on the device: changing them with each sample's own amounts, and normalising them.

Images are (B, ..., H, W, 3), from 0 to 255. The loader only draws the amounts.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

BRIGHTNESS, CONTRAST, SATURATION = range(3)
UNCHANGED = (1.0, 0.0, 0.0)


def blend_weights(kind: int, factor: float) -> tuple[float, float, float]:
    """Each kind blends a pixel with another: black, the sample's mean grey, or its own grey."""
    return factor, (1 - factor) * (kind == CONTRAST), (1 - factor) * (kind == SATURATION)


def blend(images: Tensor, weights: Tensor) -> Tensor:
    """Apply the (B, N, 3) `blend_weights`, one after the other."""
    for step in weights.unbind(1):
        of_pixel, of_mean, of_grey = step.view(-1, *[1] * (images.ndim - 1), 3).unbind(-1)
        red, green, blue = images.split(1, dim=-1)
        grey = (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
        mean = grey.mean(list(range(1, grey.ndim)), keepdim=True)
        other = torch.addcmul(of_mean * mean, of_grey, grey)
        images = torch.addcmul(other, of_pixel, images).clamp_(0, 255)
    return images


class Normalize(nn.Module):
    """uint8 (B, H, W, C) to float32 (B, C, H, W): `(pixel / 255 − mean) / std`.

    The result has the `channels_last` layout, at no cost.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)), persistent=False)
        self.register_buffer("shift", -torch.tensor(mean) / torch.tensor(std), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self.shift, pixels.float(), self.scale).movedim(-1, 1)
