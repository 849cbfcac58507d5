"""Train the shipped reader `latin` from `french`, and the shipped finder from its first version.

Time: three hours.
Data: a folder with clones of the repositories in `SETS`, and texts/ and fonts/ as below

texts/ holds Project Gutenberg's `BOOKS`, as pg541.txt, and fonts/ those that htr/trained/README.md
names. Every part continues where it was stopped. htr_archive.py scores the shipped files.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from common.config import parse_flags
from common.errors import require
from common.files import write_text
from common.formats.images import write_image
from common.logs import log
from common.script import run_script
from htr.formats.samples import Sample, open_samples
from htr.pages.canvas import no_taller

from . import htr_french
from .drawn_lines import draw_page, words_of
from .htr_sources import Set, chosen_lines, export_finder, link_pages
from .scripts import run

SETS = (
    *(one._replace(times=(one.times + 1) // 2) for one in htr_french.SETS),
    Set(
        "FloChiff/ehri-dataset",
        "20a5e00",
        most=1600,
        tested=("EHRI-BF-19380111", "EHRI-ET-WL16560158"),
        tuning=("slovak",),
    ),
    Set("HTRogene/italian", "617dd9f", times=2, tested=("italien-1729",), tuning=("palatino-343",)),
    Set("HTRogene/spanish", "69b90c8", times=3, tested=("esp-37",), tuning=("esp-458",)),
    Set("HTR-United/CREMMA-Medieval-LAT", "9439fe3", most=150),
    Set("HTR-United/cremma-16-17-print", "72df865", most=200, pages=20),
    Set("FoNDUE-HTR/FONDUE-MLT-ART", "08d6e83", most=200, pages=30, tuning=("1874_Aarau",)),
    Set("FoNDUE-HTR/FONDUE-ES-PRINT-19", "52b7912", most=100, pages=10),
    Set("FoNDUE-HTR/FONDUE-EN-PRINT-20", "a752991", pages=15),
    Set(
        "HTR-United/lectaurep-repertoires",
        "3d1c86c",
        most=2000,
        pages=70,
        tested=("dufour-1",),
        tuning=("random-set-2",),
    ),
)
BOOKS = {541: 400, 1342: 300, 13272: 400, 5323: 600, 2000: 100}
"""Their numbers, and how many pages are drawn from each."""
_SPELLED_ALIKE = {"'": "’‘ʼ", '"': "“”„", "-": "¬–—‐⸗", "s": "ſ", "...": "…"}  # noqa: RUF001
_SPELLED_ALIKE |= {"ä": "\u04d3", "ö": "\u04e7", "Ä": "\u04d2"}  # typed in Cyrillic
_RAREST = 10
_EDITORS_MARKS = re.compile(r"<\W*>|[⟦⟧\ue000-\uf8ff]")
Part = Literal["drawn", "lines", "reader", "finder", "ship", "undrawn"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train the shipped reader of the Latin script, and the line finder."""

    data: Path
    """The folder of the clones."""
    out: Path = Path("runs/htr_latin")
    """The folder for the lines, the runs and the two files."""
    parts: tuple[Part, ...] = ("drawn", "lines", "reader", "finder", "ship")
    """What to do. undrawn trains two short readers, with the drawn lines and without them."""
    first_finder: Path = Path("runs/htr_french/finder.safetensors")
    """What htr_french.py has trained."""


def draw_lines(options: Options) -> None:
    fonts = sorted((options.data / "fonts").glob("*.ttf"))
    require(fonts, f"{options.data / 'fonts'} holds no .ttf files. See --help.")
    for book, pages in BOOKS.items():
        words = words_of(options.data / f"texts/pg{book}.txt")
        for page in range(pages):
            rng = np.random.default_rng([book, page])
            for row, (pixels, text) in enumerate(draw_page(words, fonts[page % len(fonts)], rng)):
                image = options.out / f"lines/drawn/{book}_{page}-{row}.png"
                write_image(image, no_taller(pixels, 32))
                image.with_suffix(".txt").write_text(text, "utf-8")


def _in_one_spelling(options: Options) -> Iterator[tuple[str, Sample]]:
    """Each line as often as an epoch takes it, with `train` or its set's name for validation."""
    table = {ord(other): usual for usual, others in _SPELLED_ALIKE.items() for other in others}
    lines = [
        ("train" if role == "train" else f"val_{one.name}", sample)
        for one in SETS
        for role, sample in chosen_lines(one, options.data, options.out)
    ]
    lines += [("train", sample) for sample in open_samples(options.out / "lines/drawn")]
    for role, (image, text) in lines:
        if not _EDITORS_MARKS.search(text):
            yield role, Sample(image, text.translate(table))


def list_lines(options: Options) -> None:
    lists = defaultdict(list)
    for role, sample in _in_one_spelling(options):
        lists[role].append(sample)
    counts = Counter("".join(sample.text for sample in set(lists["train"])))
    lists["train"] = [s for s in lists["train"] if min(map(counts.__getitem__, s.text)) >= _RAREST]
    for role, samples in lists.items():
        for image, text in set(samples):
            image.with_suffix(".gt.txt").write_text(text, "utf-8")  # it comes before the .txt
        names = sorted(os.path.relpath(sample.image, options.out) for sample in samples)
        write_text(options.out / f"{role}.txt", "".join(f"{name}\n" for name in names))
        log.info(f"{role}.txt lists {len(set(names)):,} lines, {len(names):,} with repeats.")


def train_reader(options: Options) -> None:
    data = ["--data", options.out / "train.txt", "--val-data", *sorted(options.out.glob("val_*"))]
    flags = ["--cfg", "latin", *data, "--workers", 0]
    run("htr/train.py", *flags, "--out", options.out / "first")
    again = ["--init", options.out / "first/checkpoints/last.pt", "--seed", 1]
    again += ["--steps", 4500, "--lr", 0.0015]
    run("htr/train.py", *flags, *again, "--out", options.out / "reader")


def train_without_drawn(options: Options) -> None:
    names = (options.out / "train.txt").read_text("utf-8").splitlines(keepends=True)
    real = "".join(name for name in names if not name.startswith("lines/drawn/"))
    write_text(options.out / "undrawn.txt", real)
    for name in ("train", "undrawn"):
        data = ["--data", options.out / f"{name}.txt", "--steps", 500, "--average-decay", 0.98]
        out = ["--workers", 0, "--out", options.out / f"short_{name}"]
        run("htr/train.py", "--cfg", "latin", *data, *out)


def train_finder(options: Options) -> None:
    pages = link_pages(SETS, options.data, options.out)
    data = ["--data", pages / "train", "--val-data", pages / "val", "--skip-unreadable"]
    recipe = ["--init", options.first_finder, "--steps", 4000, "--lr", 0.004]
    flags = ["--validate-every", 4000, "--workers", 0, "--out", options.out / "finder"]
    run("htr/train_finder.py", *data, *recipe, *flags)


def ship(options: Options) -> None:
    last, out = "checkpoints/last.pt", options.out
    run("htr/export.py", "--checkpoint", out / "reader" / last, "--out", out / "latin.safetensors")
    export_finder(out / "finder" / last, out / "finder.safetensors")


def main(options: Options) -> None:
    work = {
        "drawn": draw_lines,
        "lines": list_lines,
        "reader": train_reader,
        "finder": train_finder,
        "ship": ship,
        "undrawn": train_without_drawn,
    }
    for part in options.parts:
        work[part](options)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
