"""Attention-guided data augmentation: degrade one map's region, so that the others must work."""

import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import resize
from .options import AgdaMode, Config


class Settings(NamedTuple):
    threshold: tuple[float, float] = Config.agda_threshold
    steepness: tuple[float, float] = Config.agda_steepness
    taps: int = Config.agda_taps
    sigma: float = Config.agda_sigma
    dilation: int = Config.agda_dilation
    noise: float = Config.agda_noise
    resize: float = Config.agda_resize

    @classmethod
    def of(cls, cfg: Config) -> "Settings":
        return cls(*(getattr(cfg, f"agda_{name}") for name in cls._fields))


@torch.no_grad()
def augment(
    images: Tensor, attention: Tensor, mode: AgdaMode, settings: Settings | None = None
) -> tuple[Tensor, Tensor]:
    """The degraded images (B, 3, H, W), and for each the number of the map that was drawn."""
    region, drawn = draw_region(attention, images.shape[2:])
    settings = settings or Settings()
    threshold, steepness = random.uniform(*settings.threshold), random.uniform(*settings.steepness)
    if mode == "mix":
        mode = "soft" if random.random() < 0.5 else "hard"
    if mode == "soft":
        return soft(images, region, threshold, steepness, settings), drawn
    if mode == "hard":
        return hard(images, region, threshold), drawn
    return pointwise(images, region, settings.taps, settings.sigma, settings.dilation), drawn


def draw_region(attention: Tensor, size: torch.Size) -> tuple[Tensor, Tensor]:
    """One map for each image, (B, 1, *size) with a peak of 1. Larger maps are likelier."""
    # A run that has diverged must reach the check of its loss, and not crash here.
    drawn = torch.multinomial((attention.sum((2, 3)) + 1).sqrt().nan_to_num(1.0, 1.0), 1)
    region = resize(attention.take_along_dim(drawn[..., None, None], dim=1), size)
    return region / (region.amax((2, 3), keepdim=True) + 1e-8), drawn[:, 0]


def soft(
    images: Tensor, region: Tensor, threshold: float, steepness: float, settings: Settings
) -> Tensor:
    """Blend in a blurred and noisy copy, by a sigmoid of the region that starts from 0."""
    floor = 1 / (1 + math.exp(steepness * threshold))
    share = ((steepness * (region - threshold)).sigmoid() - floor) / (1 - floor)
    size = images.shape[2:]
    small = resize(images, [int(side * settings.resize) for side in size])
    small = _blur(small, settings.taps, settings.sigma)
    noise = settings.noise * torch.randn(small.shape, device=small.device)
    return images.lerp(resize(small + noise, size), share)


def hard(images: Tensor, region: Tensor, threshold: float) -> Tensor:
    return images * (region < threshold)


def pointwise(images: Tensor, region: Tensor, taps: int, sigma: float, dilation: int) -> Tensor:
    """Blur each pixel by its own amount: a neighbour at distance d weighs exp(−d² / (2·σ·A))."""
    reach = taps // 2 * dilation
    offsets = torch.arange(-reach, reach + 1, dilation, device=images.device)
    # The weights are a product of the two axes', so a row of the window is summed at a time.
    weights = (-offsets.square() / (2 * sigma * region[..., None]).clamp_min(1e-12)).softmax(-1)
    padded = F.pad(images, (reach,) * 4, mode="reflect")
    rows = padded.unfold(3, 2 * reach + 1, 1)[..., ::dilation]
    blurred = torch.zeros_like(images)
    for tap in range(taps):
        row = rows.narrow(2, tap * dilation, images.shape[2])
        blurred += weights[..., tap] * (row * weights).sum(-1)
    return blurred


def match_loss(regional: Tensor, augmented: Tensor, drawn: Tensor) -> Tensor:
    """The mean of ‖V_augmented − V‖ over B × M, in which the degraded map counts as zero."""
    distances = torch.linalg.vector_norm(augmented - regional, dim=2)
    return distances.scatter(1, drawn[:, None], 0.0).mean()


def _blur(images: Tensor, taps: int, sigma: float) -> Tensor:
    offsets = torch.arange(taps, device=images.device) - taps // 2
    kernel = (-offsets.square() / (2 * sigma**2)).softmax(0).expand(3, 1, 1, taps)
    with torch.autocast(images.device.type, enabled=False):
        padded = F.pad(images, (taps // 2,) * 4, mode="reflect")
        return F.conv2d(F.conv2d(padded, kernel, groups=3), kernel.mT, groups=3)
