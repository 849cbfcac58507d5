"""The demo's data: pictures of several shapes, with label maps. Run it to print where they are."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from common.config import print_demo_folder
from common.files import cached_folder
from common.formats.images import write_image
from common.script import run_script

SHAPES = ("bars", "cross", "disc", "dots", "frame", "ring", "square", "triangle")
TRAINING_IMAGES, VALIDATION_IMAGES = 240, 40  # of each class
SIDE, GRID = 96, 12


def demo_data() -> dict[str, object]:
    """The options that point at the demo's data, which is written on first use."""
    folder = demo_folder()
    return {"data": folder / "train", "val_data": (folder / "val",), "label_maps": folder / "maps"}


def demo_folder() -> Path:
    # The cache is never checked again: give changed drawings a new name.
    return cached_folder("relabel-v1", _write)


def _write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for split, count in (("train", TRAINING_IMAGES), ("val", VALIDATION_IMAGES)):
        for label, shape in enumerate(SHAPES):
            (folder / "maps" / shape).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                pixels, maps = draw_scene(label, rng)
                write_image(folder / split / shape / f"{number:04d}.jpg", pixels)
                if split == "train":
                    torch.save(maps, folder / "maps" / shape / f"{number:04d}.pt")


def draw_scene(label: int, rng: np.random.Generator) -> tuple[np.ndarray, torch.Tensor]:
    """A large shape of this class and three small ones, with the map of a perfect teacher."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(rng.integers(0, 90, 3).tolist()))
    corners = rng.permutation([(0, 0), (0, 1), (1, 0), (1, 1)])
    logits = np.zeros((len(SHAPES), GRID, GRID), np.float32)
    cells = (np.arange(GRID) + 0.5) * SIDE / GRID
    for number, corner in enumerate(corners):
        shape = int(rng.integers(len(SHAPES))) if number else label
        radius = rng.uniform(10, 14) if number else rng.uniform(22, 26)
        inset = radius + rng.uniform(1, 4) + (0 if number else 8)
        x, y = np.where(corner, SIDE - inset, inset)
        color = tuple(rng.integers(130, 256, 3).tolist())
        _draw_shape(ImageDraw.Draw(image), SHAPES[shape], x, y, radius, color)
        logits[shape][np.ix_(abs(cells - y) < radius + 2, abs(cells - x) < radius + 2)] = 12
    values, classes = torch.from_numpy(logits).topk(5, 0)
    return np.array(image), torch.stack([values, classes.float()])


def _draw_shape(
    pen: ImageDraw.ImageDraw, shape: str, x: float, y: float, radius: float, color: tuple[int, ...]
) -> None:
    def box(left: float, top: float, right: float, bottom: float) -> tuple[float, ...]:
        return x + left * radius, y + top * radius, x + right * radius, y + bottom * radius

    whole, line = box(-1, -1, 1, 1), round(radius / 3)
    match shape:
        case "bars":
            for top in (-1, -0.2, 0.6):
                pen.rectangle(box(-1, top, 1, top + 0.4), color)
        case "cross":
            pen.line(whole, color, line)
            pen.line(box(-1, 1, 1, -1), color, line)
        case "disc":
            pen.ellipse(whole, color)
        case "dots":
            for left, top in ((-1, -1), (-1, 0.2), (0.2, -1), (0.2, 0.2)):
                pen.ellipse(box(left, top, left + 0.8, top + 0.8), color)
        case "frame":
            pen.rectangle(whole, outline=color, width=line)
        case "ring":
            pen.ellipse(whole, outline=color, width=line)
        case "square":
            pen.rectangle(whole, color)
        case "triangle":
            pen.polygon([*box(-1, 1, 1, 1), x, y - radius], color)


if __name__ == "__main__":
    run_script(lambda: print_demo_folder(demo_folder))
