"""CutMix and Mixup: mix each image with another of its batch, and their targets alike."""

import math

import numpy as np
import torch
from torch import Tensor


def cutmix(images: Tensor, targets: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Paste a box: images (B, C, H, W), probabilities (B, classes). It uses global generators."""
    height, width = images.shape[2:]
    side = math.sqrt(1 - np.random.beta(beta, beta))
    rows, columns = _span(height, side), _span(width, side)
    partners = torch.randperm(len(images), device=images.device)
    mixed = images.clone()
    mixed[:, :, rows, columns] = images[:, :, rows, columns][partners]
    pasted = (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width)
    return mixed, targets.lerp(targets[partners], pasted)


def mixup(images: Tensor, targets: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Blend whole images, by a share from Beta(beta, beta)."""
    share, partners = np.random.beta(beta, beta), torch.randperm(len(images), device=images.device)
    return images.lerp(images[partners], share), targets.lerp(targets[partners], share)


def _span(size: int, share: float) -> slice:
    """That share of an axis, around a uniform centre, clipped at the ends."""
    centre, half = np.random.uniform(0, size), share * size / 2
    return slice(max(0, round(centre - half)), min(size, round(centre + half)))
