"""A small U-Net that draws a page's baselines, and the input that it takes."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..pages.canvas import resize
from ..residual import Residual, conv_norm

SPACING = 24
"""Pixels from one line to the next, at the scale that the network works best at."""
STRIDE = 2
_LONGEST = 3000


class BaselineNet(nn.Module):
    """Ink (B, 1, H, W) in [0, 1] to the logits (B, H / 2, W / 2) of lying on a baseline."""

    def __init__(self, width: int) -> None:
        super().__init__()
        a, b, c = width, width * 3 // 2, 2 * width
        self.quarter = nn.Sequential(*conv_norm(16, a), _block(a))
        self.eighth = nn.Sequential(*conv_norm(a, b, 3, 2), _block(b))
        # Whether a gap parts two words or two columns shows only far around it.
        self.sixteenth = nn.Sequential(
            *conv_norm(b, c, 3, 2), _block(c, 2), _block(c, 4), *conv_norm(c, b, 1)
        )
        self.eighth_again = nn.Sequential(_block(b, (1, 2)), *conv_norm(b, a, 1))
        self.output = nn.Sequential(_block(a), nn.Conv2d(a, 4, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, ink: Tensor) -> Tensor:
        patches = F.pixel_unshuffle(F.pad(ink, (0, -ink.shape[3] % 4, 0, -ink.shape[2] % 4)), 4)
        quarter = self.quarter(patches.contiguous(memory_format=torch.channels_last))
        eighth = self.eighth(quarter)
        eighth = self.eighth_again(eighth + _enlarged(self.sixteenth(eighth), eighth))
        return self.output(quarter + _enlarged(eighth, quarter))[:, 0] - 3  # baselines are rare


def _block(width: int, dilation: int | tuple[int, int] = 1) -> nn.Module:
    return Residual(*conv_norm(width, width, dilation=dilation))


def _enlarged(coarse: Tensor, fine: Tensor) -> Tensor:
    return F.interpolate(coarse, scale_factor=2)[..., : fine.shape[2], : fine.shape[3]]


def ink_of(grey: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """How much darker than the paper around it each pixel is, as uint8; and the exact scales."""
    scale = min(scale, _LONGEST / max(grey.shape))
    height, width = (max(16, round(side * scale)) for side in grey.shape)
    small = resize(grey, height, width)
    paper = cv2.medianBlur(small, 31)
    lighter, darker = np.percentile(small[::2, ::2] - paper[::2, ::2].astype(float), [99, 1])
    if lighter > -2 * darker + 8 and np.median(paper) < 150:  # a negative, such as a microfilm
        small, paper = 255 - small, 255 - paper
    ink = (1 - (small + 16.0) / (paper + 16.0)).clip(0)
    ink *= 200 / max(0.15, np.percentile(ink[::2, ::2], 99.5))
    return ink.clip(0, 255).astype(np.uint8), np.array([width, height]) / grey.shape[::-1]
