"""OrigamiNet's claim, on real ink: can it read several lines with no segmentation?

Consecutive lines of one page are stacked into passages of three. A page model starts from the line
model, gains the layers that unfold, and reads the passages of unseen pages.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.cluster import cores_per_rank
from common.config import parse_flags
from common.files import write_json, write_text
from common.formats.images import read_image, write_image
from common.script import run_script
from htr.formats.samples import Sample, open_samples

from .scripts import ROOT, run

LINES = 3
# small.py's seven layers leave a map of 24 × 184. Three more narrow it, and stretch it to a column.
PAGE_RECIPE = f"""\
base = {str(ROOT / "htr/configs/small.py")!r}
height, width, pad_multiple = 96, 736, None
layers = 10
narrow = (6, 7)
unfold = ((8, 120, 12), (9, 360, 4))
warp = shear = blur = erase = 0
batch_size = 4
lr = 0.01
"""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train a page model on stacked lines, and compare its CER with the line model's."""

    data: Path
    """A folder with train.txt and val.txt, which list lines of one height, named PAGE-NN."""
    line_model: Path
    """A checkpoint of small.py that was trained on that train.txt."""
    out: Path = Path("runs/htr_claim")
    """The folder for the passages, the run and result.json. The same command continues it."""
    steps: int = 1000
    """Of the page model."""


def write_passages(listing: Path, folder: Path, step: int) -> list[Sample]:
    """A passage from every `step`th line on. Returns the lines that were used."""
    lines, used = sorted(open_samples(listing), key=lambda line: line.image.name), []
    for _, group in itertools.groupby(lines, lambda line: line.image.stem.rpartition("-")[0]):
        page = list(group)
        for start in range(0, len(page) - LINES + 1, step):
            used += (some := page[start : start + LINES])
            images = [read_image(line.image, "L") for line in some]
            width = max(image.shape[1] for image in images)
            rows = [
                np.pad(im, ((0, 0), (0, width - im.shape[1])), constant_values=np.median(im))
                for im in images
            ]
            write_image(folder / f"{some[0].image.stem}.png", np.vstack(rows))
            write_text(folder / f"{some[0].image.stem}.txt", " ".join(line.text for line in some))
    return used


def main(options: Options) -> None:
    out, threads = options.out, cores_per_rank()
    write_passages(options.data / "train.txt", out / "train", 1)
    unseen = write_passages(options.data / "val.txt", out / "val", LINES)
    write_text(out / "lines.txt", "".join(f"{line.image.absolute()}\n" for line in unseen))
    write_text(out / "recipe.py", PAGE_RECIPE)
    flags = ["--cfg", out / "recipe.py", "--data", out / "train", "--init", options.line_model]
    run("htr/train.py", *flags, "--steps", options.steps, "--out", out / "run", threads=threads)

    def cer(checkpoint: Path, data: Path) -> float:
        flags = ["--checkpoint", checkpoint, "--data", data, "--json", out / "scores.json"]
        run("htr/evaluate.py", *flags, threads=threads)
        return json.loads((out / "scores.json").read_text())["cer"]

    result = {
        "lines": cer(options.line_model, out / "lines.txt"),
        "passages": cer(out / "run/checkpoints/last.pt", out / "val"),
    }
    print(f"CER {result['lines']:.3f} line by line, and {result['passages']:.3f} unsegmented.")
    write_json(out / "result.json", result)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
