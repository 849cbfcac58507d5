"""ReLabel's targets and crops, written the plain way."""

from pathlib import Path

import numpy as np
import torch
import torchvision.transforms.functional as T
from PIL import Image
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


def training_crop(path: Path, rng: np.random.Generator, size: int = 224) -> tuple[Tensor, ...]:
    """uint8 RGB, its light and its box. It draws from `rng` as ours does, to make the same crop."""
    image = Image.open(path).convert("RGB")
    box = random_box(*image.size, 0.08, rng)
    crop = image.crop(box).resize((size, size), Image.Resampling.BILINEAR)
    if rng.random() < 0.5:
        crop = T.hflip(crop)
    for which in rng.permutation(3):
        adjust = (T.adjust_brightness, T.adjust_contrast, T.adjust_saturation)[which]
        crop = adjust(crop, 1 + rng.uniform(-0.4, 0.4))
    light = torch.from_numpy(draw_light(0.1, rng))
    return T.pil_to_tensor(crop), light, torch.tensor(box) / torch.tensor(image.size * 2)
