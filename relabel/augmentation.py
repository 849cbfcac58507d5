"""Crops and colour changes. A training crop keeps its box, which label pooling needs."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from common.colors import blend, blend_weights
from common.formats.images import StoredImage

from .options import Config

# The principal components of ImageNet's colours, as columns, and their eigenvalues.
_COLOR_AXES = np.array(
    [(-0.5675, 0.7192, 0.4009), (-0.5808, -0.0045, -0.8140), (-0.5836, -0.6948, 0.4203)]
)
_COLOR_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])
_WIDEST = 4 / 3


class Crop(NamedTuple):
    pixels: np.ndarray
    """uint8 (size, size, 3)."""
    box: np.ndarray
    """(x1, y1, x2, y2), as fractions of the image."""
    jitter: np.ndarray
    """(N, 3): the `blend_weights` of its colour jitter. `recolor` applies them on the device."""
    light: np.ndarray
    """For `recolor` to add to every pixel's RGB in [0, 1]. There nothing clips."""


@dataclass(frozen=True)
class Augmentation:
    size: int
    min_area: float
    flip: bool
    color_jitter: float
    lighting: float
    rand_augment: int
    """The magnitude. 0 is off."""
    rand_augment_ops: int
    erase: float
    keeps_geometry: bool
    """Nothing turns, shears or shifts the crop, so that its box says what it shows."""

    def __call__(self, stored: StoredImage, rng: np.random.Generator) -> Crop:
        size = stored.size
        left, top, right, bottom = box = random_box(*size, self.min_area, rng)
        image = stored.rgb_pixels(scale=self.size / min(right - left, bottom - top))
        reduction = round(size[0] / image.shape[1])
        left, top, right, bottom = (round(edge / reduction) for edge in box)
        pixels = _resize(image[top:bottom, left:right], self.size)
        if self.flip and rng.random() < 0.5:
            pixels = cv2.flip(pixels, 1)
        jitter = [
            blend_weights(kind, 1 + rng.uniform(-self.color_jitter, self.color_jitter))
            for kind in (rng.permutation(3).tolist() if self.color_jitter else ())
        ]
        if self.rand_augment:
            change = _rand_augment(self.rand_augment, self.rand_augment_ops, self.keeps_geometry)
            pixels = np.array(change(Image.fromarray(pixels)))
        if self.erase and rng.random() < self.erase:
            _erase(pixels, rng)
        fractions = (np.array(box) / (size * 2)).astype(np.float32)
        weights = np.array(jitter, np.float32).reshape(-1, 3)
        return Crop(pixels, fractions, weights, draw_light(self.lighting, rng))


def augmentation_of(cfg: Config, has_maps: bool) -> Augmentation:
    return Augmentation(
        size=cfg.input_size,
        min_area=cfg.min_area,
        flip=cfg.flip,
        color_jitter=cfg.color_jitter,
        lighting=cfg.lighting,
        rand_augment=cfg.rand_augment,
        rand_augment_ops=cfg.rand_augment_ops,
        erase=cfg.erase,
        keeps_geometry=has_maps,
    )


def recolor(pixels: Tensor, jitter: Tensor, light: Tensor) -> Tensor:
    """A batch of crops, uint8 (B, S, S, 3), to floats of about 0 to 255."""
    return blend(pixels.float(), jitter) + 255 * light[:, None, None]


@functools.cache
def _rand_augment(
    magnitude: int, operations: int, keeps_geometry: bool
) -> Callable[[Image.Image], Image.Image]:
    """timm's, which draws from the global generators. The loader seeds those."""
    from timm.data.auto_augment import rand_augment_choices, rand_augment_transform

    names = rand_augment_choices("all", increasing=True)
    if keeps_geometry:
        names = [name for name in names if not name.startswith(("Rotate", "Shear", "Translate"))]
    return rand_augment_transform(f"rand-m{magnitude}-n{operations}-mstd0.5", {}, names)


def _erase(pixels: np.ndarray, rng: np.random.Generator) -> None:
    """Fill one of torchvision's boxes, up to a third of the crop, with noise."""
    from torchvision.transforms import RandomErasing

    image = torch.from_numpy(pixels).movedim(2, 0)
    top, left, height, width, _ = RandomErasing.get_params(image, (0.02, 0.33), (0.3, 3.3), [0])
    if (height, width) != pixels.shape[:2]:  # which means that no box fitted
        noise = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
        pixels[top : top + height, left : left + width] = noise


def _resize(pixels: np.ndarray, size: int) -> np.ndarray:
    """Pillow's bilinear filter, in torch's vectorised kernel for bytes."""
    # NumPy's new axis would have a stride of 0, which hides the layout from torch.
    batch = torch.from_numpy(np.ascontiguousarray(pixels)).unsqueeze(0).movedim(3, 1)
    resized = F.interpolate(batch, (size, size), mode="bilinear", antialias=True)
    return resized.movedim(1, 3).contiguous()[0].numpy()


def draw_light(deviation: float, rng: np.random.Generator) -> np.ndarray:
    return (_COLOR_AXES @ (rng.normal(0, deviation, 3) * _COLOR_EIGENVALUES)).astype(np.float32)


def random_box(
    width: int, height: int, min_area: float, rng: np.random.Generator
) -> tuple[int, int, int, int]:
    """A box of uniform area and log-uniform shape; after ten misses, the largest central one."""
    for _ in range(10):
        area, shape = width * height * rng.uniform(min_area, 1), _WIDEST ** rng.uniform(-1, 1)
        across, down = round(math.sqrt(area * shape)), round(math.sqrt(area / shape))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1))
            return left, top, left + across, top + down
    across, down = min(width, round(height * _WIDEST)), min(height, round(width * _WIDEST))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


class Preprocessing(NamedTuple):
    """How a model is shown a whole image."""

    size: int
    crop_fraction: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_mode: str | None = None
    """timm's. None for the paper's own crop."""
    interpolation: str = "bilinear"

    def crop(self, image: Image.Image) -> np.ndarray:
        is_sliver = max(image.size) > 20 * min(image.size)  # resized, it takes gigabytes
        if is_sliver and self.crop_mode in (None, "center"):
            image = ImageOps.fit(image, (min(image.size),) * 2)
        if self.crop_mode:
            return np.array(_timm_transform(self)(image))
        return centre_crop(image, self.size, self.crop_fraction)


@functools.cache
def _timm_transform(how: Preprocessing) -> Callable[[Image.Image], Image.Image]:
    from timm.data import create_transform

    settings: Any = {
        "crop_mode": how.crop_mode,
        "interpolation": how.interpolation,
        "mean": how.mean,
    }
    steps = create_transform(how.size, crop_pct=how.crop_fraction, normalize=False, **settings)
    del steps.transforms[-1]  # which would make a tensor
    return steps


def centre_crop(image: Image.Image, size: int, fraction: float) -> np.ndarray:
    """Resize the short side to `ceil(size / fraction)`, and take the middle."""
    short = math.ceil(size / fraction)
    width, height = (int(short * side / min(image.size)) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.array(resized.crop((left, top, left + size, top + size)))
