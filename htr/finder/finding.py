"""A trained finder: from a scan to its baselines."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch

from common.errors import require
from common.weights import load_exactly, open_weights

from ..formats.scans import line_spacing
from ..options import FinderConfig
from .model import SPACING, BaselineNet, ink_of
from .tracing import trace_baselines

_FIRST_GUESS = 900
"""The geometric mean of a page's sides, in pixels, before its spacing is known."""


@dataclass(frozen=True)
class Finder:
    model: BaselineNet
    device: torch.device

    def __call__(self, scan: np.ndarray) -> list[np.ndarray]:
        """Baselines in the scan's pixels. Each pass tells the next one the size of the writing."""
        grey = scan if scan.ndim == 2 else cv2.cvtColor(scan, cv2.COLOR_RGB2GRAY)
        scale = min(1.0, _FIRST_GUESS / grey.size**0.5)
        for _ in range(3):
            baselines = self._at_scale(grey, scale)
            if len(baselines) < 6:  # the spacing of a title page says nothing of its letters
                break
            better = np.clip(SPACING / line_spacing(baselines, max(grey.shape)) / scale, 0.5, 2)
            if 0.9 < better < 1.1:
                break
            scale *= better
        return [line for line in baselines if not _is_stub(line, grey.shape[1])]

    @torch.no_grad()
    def _at_scale(self, grey: np.ndarray, scale: float) -> list[np.ndarray]:
        ink, scales = ink_of(grey, scale)
        logits = self.model(torch.from_numpy(ink).to(self.device)[None, None] / 255)
        found = trace_baselines(logits[0].float().sigmoid().cpu().numpy())
        return [(line / scales).clip(0, np.array(grey.shape[::-1]) - 1) for line in found]


def _is_stub(line: np.ndarray, width: int) -> bool:
    """What a book's scan shows of the facing page."""
    left, right = line[[0, -1], 0] / width
    return bool((left < 0.01 and right < 0.1) or (left > 0.9 and right > 0.99))


def load_finder(checkpoint: Path | str, device: torch.device | str = "cpu") -> Finder:
    file = open_weights(path := Path(checkpoint), FinderConfig.TASK)
    require(file.is_ours, f"{path} is no line finder. Give a checkpoint of train_finder.py.")
    cfg = file.options(FinderConfig, None)
    assert cfg
    load_exactly(model := BaselineNet(cfg.channels), file.state(), path)
    file.check_code(model)
    return Finder(model.eval().to(device), torch.device(device))
