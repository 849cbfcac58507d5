"""The demo's data: pages with three lines of digits. Run it to print where they are."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from pathlib import Path

import numpy as np

from common.config import print_demo_folder
from common.files import cached_folder
from common.formats.images import write_image
from common.script import run_script

from .formats.rendering import bundled_fonts, draw_text, load_font

TRAINING_PAGES, VALIDATION_PAGES = 3000, 120
PAGE_SIZE = (72, 96)


def demo_data() -> dict[str, object]:
    """The options that point at the demo's data, which is written on first use."""
    folder = demo_folder()
    return {"data": folder / "train", "val_data": (folder / "val",)}


def demo_folder() -> Path:
    # The cache is never checked again: give changed drawings a new name.
    return cached_folder("htr-v1", _write)


def _write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    write_pages(folder / "train", TRAINING_PAGES, rng)
    write_pages(folder / "val", VALIDATION_PAGES, rng)


def write_pages(folder: Path, count: int, rng: np.random.Generator) -> None:
    font = bundled_fonts()[0]
    for number in range(count):
        lines = ["".join(map(str, rng.integers(10, size=rng.integers(4, 7)))) for _ in range(3)]
        pixels = draw_text(lines, load_font(font, int(rng.integers(19, 22))), rng, PAGE_SIZE)
        write_image(folder / f"page{number:04d}.png", pixels)
        (folder / f"page{number:04d}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    run_script(lambda: print_demo_folder(demo_folder))
