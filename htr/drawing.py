"""Drawing lines of text as a slightly untidy scan."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from .layout import Size


def bundled_fonts() -> list[Path]:
    """Two fonts that every installation has, since matplotlib brings them."""
    import matplotlib

    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    return [folder / "DejaVuSans.ttf", folder / "DejaVuSerif.ttf"]


@functools.lru_cache(maxsize=256)
def load_font(path: Path, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


def draw_text(
    lines: Sequence[str],
    font: ImageFont.FreeTypeFont,
    rng: np.random.Generator,
    size: Size | None = None,
) -> np.ndarray:
    """Grey pixels, of `size` or else just large enough. Indents, spacing and shades vary."""
    boxes = [font.getbbox(line) for line in lines]
    top, bottom = min(box[1] for box in boxes), max(box[3] for box in boxes)
    pitch = max(bottom - top, font.size) + font.size * rng.uniform(0.2, 0.5)
    snug = (pitch * len(lines), max(box[2] - box[0] for box in boxes) + font.size)
    height, width = size or (math.ceil(snug[0]), math.ceil(snug[1]))
    pitch = height / len(lines)

    image = Image.new("L", (width, height), int(rng.integers(225, 256)))
    pen, ink = ImageDraw.Draw(image), int(rng.integers(0, 70))
    for row, (line, box) in enumerate(zip(lines, boxes, strict=True)):
        x = rng.uniform(0.1, 0.6) * font.size - box[0]
        y = row * pitch + rng.uniform(0.3, 0.7) * (pitch - (bottom - top)) - top
        pen.text((x, y), line, ink, font)
    image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0, font.size / 40)))
    noise = rng.normal(0, rng.uniform(0, 5), (height, width))
    return (np.asarray(image) + noise).round().clip(0, 255).astype(np.uint8)
