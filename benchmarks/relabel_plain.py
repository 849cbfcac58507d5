"""ReLabel's targets and crops, written the plain way."""

from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torchvision.ops import roi_align

from relabel.augmentation import draw_light, random_box


def pool_densely(maps: Tensor, boxes: Tensor, classes: int) -> Tensor:
    batch, _, _, height, width = maps.shape
    dense = maps.new_zeros(batch, classes, height, width)
    dense.scatter_(1, maps[:, 1].long(), maps[:, 0])
    cells = torch.stack([boxes[:, ::2] * width, boxes[:, 1::2] * height], dim=2).flatten(1) - 0.5
    regions = torch.cat([torch.arange(batch, device=maps.device)[:, None], cells], 1)
    return roi_align(dense, regions, output_size=1).flatten(1).softmax(1)


def cropped(file: str, rng: np.random.Generator, size: int = 224) -> tuple[np.ndarray, Any]:
    """uint8 RGB and its box. It draws from `rng` as ours does, to make the same crop."""
    image: Any = cv2.imread(file, cv2.IMREAD_COLOR_RGB)
    left, top, right, bottom = box = random_box(image.shape[1], len(image), 0.08, rng)
    # Shrinking needs a filter, or fine detail turns into false patterns.
    way = cv2.INTER_AREA if min(right - left, bottom - top) > size else cv2.INTER_LINEAR
    crop = cv2.resize(image[top:bottom, left:right], (size, size), interpolation=way)
    return crop, np.array(box, np.float32) / (image.shape[1::-1] * 2)


def training_crop(file: str, rng: np.random.Generator) -> tuple[Any, ...]:
    """The crop, its light, its box, and the kinds and factors of its jitter, for the device."""
    crop, box = cropped(file, rng)
    crop = cv2.flip(crop, 1) if rng.random() < 0.5 else crop
    kinds, factors = rng.permutation(3), 1 + rng.uniform(-0.4, 0.4, 3)
    return crop, draw_light(0.1, rng), box, kinds, factors
