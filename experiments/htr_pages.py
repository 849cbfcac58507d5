"""Can a network read passages of real handwriting with no segmentation?

Time: 75 minutes, of which the paper's unfolding takes 47 in bf16.
Data: a clone of https://github.com/HTR-United/lectaurep-bronod, at 1b4ac12.

Three models train on one writer's lines. They read 100 lines of other pages, which are stacked at
a random spacing: a fixed grid could be read with no training.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.cluster import cores_per_rank
from common.config import parse_flags
from common.files import write_text
from common.formats.images import read_image, write_image
from common.options import PrecisionName
from common.script import run_script
from htr.formats.samples import Sample, open_samples
from htr.metrics import score_texts
from htr.pages.canvas import stretch_contrast

from .downloads import bronod
from .scripts import evaluate, print_table, run

PITCHES, INDENT = (24, 48), 120
"""In pixels, for lines that are 32 high."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train a line model and both kinds of page model, and read passages of 3 and of 20 lines."""

    data: Path
    """A clone of HTR-United/lectaurep-bronod; or a folder with its lines' train.txt and val.txt."""
    out: Path = Path("runs/htr_pages")
    """The folder for the passages, the runs and result.json. The same command continues it."""
    unfolding_precision: PrecisionName = "auto"
    """bf16 is twice as fast on a CPU that has it, and far slower on one that has not."""


def write_passages(lines: list[Sample], count: int, folder: Path) -> Path:
    """Plain pasting, and not training's own composer. Each line draws its distance and indent."""
    rng = np.random.default_rng(count)
    for start in range(0, len(lines) - count + 1, count):
        some = lines[start : start + count]
        images = [stretch_contrast(read_image(line.image, "L")) for line in some]
        tops = rng.integers(*PITCHES, count, endpoint=True).cumsum() - PITCHES[0]
        width = max(image.shape[1] for image in images) + 32
        page = np.full((tops[-1] + 32 + rng.integers(8), width), 255, np.uint8)
        for image, top in zip(images, tops, strict=True):
            left = rng.integers(min(INDENT, width - image.shape[1]))
            under = page[top : top + len(image), left : left + image.shape[1]]
            np.minimum(under, image, out=under)
        write_image(folder / f"{start:03d}.png", page)
        write_text(folder / f"{start:03d}.txt", "\n".join(line.text for line in some))
    return folder


def main(options: Options) -> None:
    out, data = options.out, bronod(options.data, options.out / "data")
    training, test = open_samples(data / "train.txt"), open_samples(data / "val.txt")
    sets = {f"{n} lines": write_passages(test, n, out / f"passages{n}") for n in (3, 20)}
    write_text(out / "corpus.txt", "\n".join(line.text for line in training))

    def train(name: str, recipe: str, *flags: object) -> Path:
        flags = ("--data", data / "train.txt", "--val-fraction", 0.06, "--out", out / name, *flags)
        run("htr/train.py", "--cfg", recipe, *flags, threads=cores_per_rank())
        return out / name / "checkpoints/last.pt"

    def cers(model: Path, sets: dict[str, Path], *flags: object) -> list[dict[str, float]]:
        return [{name: evaluate("htr", model, s, *flags)["cer"] for name, s in sets.items()}]

    lines, rows = train("lines", "quick"), train("rows", "pages")
    precision = ["--precision", options.unfolding_precision]
    unfolded = train("unfolded", "unfolded", "--init", lines, *precision)
    marked, guided = {"marked lines": data / "val.txt"}, ["--language-model", out / "corpus.txt"]
    guess = sorted((line.text for line in training), key=len)[len(training) // 2]
    guessed = score_texts([line.text for line in test], [guess] * len(test))["cer"]
    table = {
        "one training line, as a constant guess": [{"marked lines": guessed}],
        "line model": cers(lines, marked),
        "line model, with a language model": cers(lines, marked, *guided),
        "line finder and line model": cers(lines, sets, "--find-lines", "always"),
        "joined rows": cers(rows, marked | sets),
        "joined rows, with the scale given": cers(rows, marked | sets, "--find-lines", "never"),
        "the paper's unfolding": cers(unfolded, {"3 lines": sets["3 lines"]}),
    }
    print_table("CER", table, out / "result.json")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
