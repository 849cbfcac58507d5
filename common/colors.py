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
        of_pixel, of_mean, of_grey = (_for_each(each, images) for each in step.unbind(1))
        red, green, blue = images.split(1, dim=-1)
        grey = (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
        mean = grey.mean(list(range(1, grey.ndim)), keepdim=True)
        other = torch.addcmul(of_mean * mean, of_grey, grey)
        images = torch.addcmul(other, of_pixel, images).clamp_(0, 255)
    return images


def turn_hues(images: Tensor, turns: Tensor) -> Tensor:
    """By (B,) shares of the colour circle."""
    red, green, blue = images.unbind(-1)
    most = red.maximum(green).maximum(blue)
    chroma = most - red.minimum(green).minimum(blue)
    others = torch.where(most == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(most == red, green - blue, others) / chroma.clamp_min(1e-6)
    sixths += 6 * _for_each(turns, sixths)
    places = ((sixths + offset) % 6 for offset in (5, 3, 1))
    return torch.stack([most - chroma * k.minimum(4 - k).clamp_(0, 1) for k in places], dim=-1)


def blur_squares(images: Tensor, sigmas: Tensor, reach: int) -> Tensor:
    """Gaussian, out to `reach` pixels at most, mirrored at the borders. A sigma of 0 is none."""
    side = images.shape[-2]
    offsets, places = (
        torch.arange(*span, device=images.device) for span in ((-reach, reach + 1), (side,))
    )
    sigmas = sigmas[:, None].clamp_min(1e-3)
    taps = (-0.5 * (offsets / sigmas).square()).exp() * (offsets.abs() <= (3 * sigmas).ceil())
    sources = side - 1 - (side - 1 - (places[:, None] + offsets).abs()).abs()
    takes = (sources[..., None] == places).to(taps.dtype)
    matrices = torch.einsum("bk,iks->bis", taps / taps.sum(1, keepdim=True), takes)
    rows = torch.einsum("bih,b...hwc->b...iwc", matrices, images)
    return torch.einsum("bjw,b...iwc->b...ijc", matrices, rows).contiguous()


def _for_each(values: Tensor, images: Tensor) -> Tensor:
    return values.view(-1, *[1] * (images.ndim - 1))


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
