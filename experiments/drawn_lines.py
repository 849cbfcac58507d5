"""Lines in handwriting fonts, cut from drawn pages as prepare.py cuts real ones."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from common.formats.text import read_text
from htr.formats.rendering import characters_in, load_font
from htr.formats.scans import strips_along

_LINES, _X_HEIGHT = 12, 12


def words_of(book: Path) -> list[str]:
    """Of a Project Gutenberg text, without its licence and its marks for italics."""
    body = re.split(r"(?m)^\*\*\* ?(?:START|END) OF.*$", read_text(book))[1]
    return re.sub(r"--+", " - ", re.sub(r"[_*\[\]]", "", body)).split()


def draw_page(
    words: Sequence[str], font_file: Path, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, str]]:
    """Fonts are narrower and more even than hands, so each word is moved and the page stretched."""
    known, start = characters_in(font_file), int(rng.integers(len(words) - 200))
    passage = " ".join(word for word in words[start : start + 200] if known.issuperset(word))
    lines = textwrap.wrap(passage, int(rng.integers(22, 48)))[:_LINES]
    size = 100 * _X_HEIGHT / -load_font(font_file, 100).getbbox("nemu", anchor="ls")[1]
    pitch, gap = _X_HEIGHT * rng.uniform(3.2, 5.5), _X_HEIGHT * rng.uniform(0.6, 1.8)
    page = Image.new("L", (120 * _X_HEIGHT, round(pitch * (len(lines) + 1.5))), 0)
    pen, baselines, is_ruled = ImageDraw.Draw(page), [], rng.random() < 0.15
    for row, line in enumerate(lines):
        left = x = _X_HEIGHT * rng.uniform(2, 4)
        y = pitch * (row + 1.3)
        for word in line.split():
            font = load_font(font_file, round(size * rng.uniform(0.94, 1.06)))
            pen.text((x, y + rng.normal(0, 0.8)), word, 255, font, anchor="ls")
            x += font.getlength(word) + gap * rng.uniform(0.7, 1.3)
        baselines.append(np.array([(left, y), (x - gap, y)]))
        if is_ruled:
            pen.line((0, y + 1, page.width, y + 1), 70)
    used = np.array(page)[:, : round(max(each[1, 0] for each in baselines)) + 3 * _X_HEIGHT]
    wide = rng.uniform(1, 1.6)
    ink = cv2.GaussianBlur(cv2.resize(used, None, fx=wide, fy=1), (0, 0), rng.uniform(0.3, 0.9))
    pressure = cv2.resize(rng.uniform(0.5, 1.1, (30, 80)), ink.shape[::-1])
    grey = 235 - 200 * pressure * ink / ink.max() + rng.normal(0, rng.uniform(1, 7), ink.shape)
    strips = strips_along(grey.clip(0, 255).astype(np.uint8), [b * (wide, 1) for b in baselines])
    for strip, line, baseline in zip(strips, lines, baselines, strict=True):
        if baseline[1, 0] < page.width:
            yield strip.pixels, line
