"""Pages and lines drawn from a text and fonts, as slightly untidy scans."""

import functools
import math
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, features

from common.errors import UserError, require
from common.formats.folders import expand_paths
from common.logs import log
from common.seeds import Stream, generator

from ..network.layout import Size
from ..text.alphabet import describe_characters, has_right_to_left, runs_right_to_left, to_display
from .transcripts import read_transcript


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
    right_to_left: bool = False,
) -> np.ndarray:
    """Grey pixels, of `size` or else just large enough. Indents, spacing and shades vary."""
    laid_out = [_lay_out(line, font, right_to_left) for line in lines]
    boxes = [font.getbbox(line, direction=direction) for line, direction in laid_out]
    top, bottom = min(box[1] for box in boxes), max(box[3] for box in boxes)
    pitch = max(bottom - top, font.size) + font.size * rng.uniform(0.2, 0.5)
    snug = (pitch * len(lines), max(box[2] - box[0] for box in boxes) + font.size)
    height, width = size or (math.ceil(snug[0]), math.ceil(snug[1]))
    pitch = height / len(lines)

    image = Image.new("L", (width, height), int(rng.integers(225, 256)))
    pen, ink = ImageDraw.Draw(image), int(rng.integers(0, 70))
    for row, ((line, direction), box) in enumerate(zip(laid_out, boxes, strict=True)):
        indent = rng.uniform(0.1, 0.6) * font.size
        x = width - indent - box[2] if right_to_left else indent - box[0]
        y = row * pitch + rng.uniform(0.3, 0.7) * (pitch - (bottom - top)) - top
        pen.text((x, y), line, ink, font, direction=direction)
    image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0, font.size / 40)))
    noise = rng.normal(0, rng.uniform(0, 5), (height, width))
    return (np.asarray(image) + noise).round().clip(0, 255).astype(np.uint8)


def _lay_out(line: str, font: ImageFont.FreeTypeFont, right_to_left: bool) -> tuple[str, Any]:
    """The text and direction to hand to Pillow, which reorders and joins letters only with Raqm."""
    if font.layout_engine == ImageFont.Layout.RAQM and has_right_to_left(line):
        return line, "rtl" if right_to_left else "ltr"
    return to_display(line, right_to_left), None


FONT_SUFFIXES = (".ttf", ".otf", ".ttc")


class Renderer:
    """Draws passages of a text. A sample is a function of the seed and its number."""

    def __init__(
        self, text_file: Path, fonts: Sequence[Path], lines: int, line_length: int, seed: int
    ) -> None:
        self.lines, self.line_length, self.seed = lines, line_length, seed
        text = read_transcript(text_file)
        require(text, f"{text_file} is empty. Give a text to render.")
        self.right_to_left = runs_right_to_left([text])
        require(
            features.check("raqm") or "AL" not in map(unicodedata.bidirectional, set(text)),
            f"{text_file} has letters that join, and this Pillow cannot draw them. Install the "
            "system's FriBiDi library, such as Debian's libfribidi0.",
        )
        words = text.split()
        self.words_of: dict[Path, list[str]] = {}
        for font in expand_paths(fonts, FONT_SUFFIXES) if fonts else bundled_fonts():
            # A missing glyph would be drawn as a box, under the right transcript.
            missing = set(text) - characters_in(font) - {" "}
            if missing:
                lacking = describe_characters(Counter(c for c in text if c in missing))
                log.warning(f"{font} lacks {lacking[:300]}. It draws no words with those.")
            if drawable := [w for w in words if missing.isdisjoint(w)] if missing else words:
                self.words_of[font] = drawable
        require(self.words_of, f"No font has the letters of {text_file}. Pass others as --fonts.")

    def __call__(self, number: int) -> tuple[np.ndarray, str]:
        rng = generator(self.seed, Stream.SAMPLE, number)
        font, words = list(self.words_of.items())[rng.integers(len(self.words_of))]
        length = int(rng.integers((self.line_length + 1) // 2, self.line_length + 1))
        start = int(rng.integers(len(words)))
        enough = range(start, start + self.lines * length)
        passage = " ".join(words[at % len(words)] for at in enough)
        lines = textwrap.wrap(passage, length, break_on_hyphens=False)[: self.lines]
        sized = load_font(font, int(rng.integers(28, 41)))
        return draw_text(lines, sized, rng, right_to_left=self.right_to_left), "\n".join(lines)


@functools.cache
def characters_in(font: Path) -> set[str]:
    from matplotlib.ft2font import FT2Font

    try:
        load_font(font, 32)
        return set(map(chr, FT2Font(str(font)).get_charmap()))
    except (OSError, RuntimeError):
        raise UserError(f"{font} cannot be read as a font. Give a .ttf or .otf file.") from None


def verso_of(scan: np.ndarray, share: float = 0.2) -> np.ndarray:
    """Blank paper, with that share of the other side's ink."""
    back = cv2.GaussianBlur(scan[:, ::-1].astype(np.float32), (0, 0), 1.5)
    paper, grain = np.median(back), np.random.default_rng(0).normal(0, 2, back.shape)
    return (paper + share * (back - paper) + grain).clip(0, 255).astype(np.uint8)
