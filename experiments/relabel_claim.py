"""ReLabel's claim, in small: do pooled labels train a better classifier than single ones?

Time: 12 minutes.
Data: the four .gz files of https://github.com/zalandoresearch/fashion-mnist

Collages hold four Fashion-MNIST items of equal size, and are labelled with one. A teacher learns
from other items, alone. The same student then trains on the collages in several ways, through the
real scripts, and its last checkpoint is scored on lone test items. This scene favours ReLabel.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from common.cluster import cores_per_rank
from common.config import parse_flags
from common.errors import require
from common.files import write_text
from common.formats.images import read_image, write_image
from common.logs import log
from common.script import run_script

from .downloads import DEBIAN_FOLDER, ITEMS, read_fashion
from .scripts import over_seeds, print_table, run

COLLAGES, TEACHERS_ITEMS, TEST_ITEMS = 4000, 8000, 2000
STUDENT = """model = "tiny"
image_size = 28
crop_fraction = 1.0
batch_size = 48
epochs = 8
warmup_epochs = 1
weight_decay = 5e-4
log_every = 1000
"""
TEACHER = 'base = "student.py"\nmin_area = 0.5\n'


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train one student with single labels, and with the paper's four kinds of targets."""

    data: Path = DEBIAN_FOLDER
    """Fashion-MNIST's four .gz files. Debian's dataset-fashion-mnist puts them here."""
    out: Path = Path("runs/relabel_claim")
    """The folder for the collages, the runs and result.json. The same command continues it."""
    seeds: int = 3
    """Students of each kind."""


def write_items(images: np.ndarray, labels: np.ndarray, folder: Path) -> None:
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        write_image(folder / ITEMS[label] / f"{number:05d}.png", image)


def write_collages(images: np.ndarray, labels: np.ndarray, folder: Path) -> None:
    """Each takes four items, in a square."""
    rng = np.random.default_rng(0)
    for number in range(len(images) // 4):
        items, kinds = (x[4 * number : 4 * number + 4] for x in (images, labels))
        name = f"{ITEMS[rng.choice(kinds)]}/{number:05d}"
        write_image(folder / f"{name}.png", np.block([[*items[:2]], [*items[2:]]]))


def linear_baseline(collages: Path, test: Path) -> dict[str, float]:
    """Logistic regression on pixels. It is told the grid: each quarter gets its collage's label."""

    def items(folder: Path) -> tuple[np.ndarray, np.ndarray]:
        files = sorted(folder.glob("*/*.png"))
        pixels = np.stack([read_image(file, "L") for file in files]) / 255
        side = pixels.shape[1] // 28
        rows = pixels.reshape(-1, side, 28, side, 28).swapaxes(2, 3).reshape(-1, 28 * 28)
        return rows, np.repeat([file.parent.name for file in files], side**2)

    fitted = LogisticRegression(C=0.01, max_iter=1000).fit(*items(collages))
    return {"top-1": fitted.score(*items(test))}


def main(options: Options) -> None:
    require(options.seeds >= 2, "--seeds must be at least 2, to give a spread.")
    out, cores = options.out, cores_per_rank()
    images, labels = read_fashion(options.data, "train")
    write_collages(images[: 4 * COLLAGES], labels[: 4 * COLLAGES], out / "train")
    write_items(images[-TEACHERS_ITEMS:], labels[-TEACHERS_ITEMS:], out / "lone")
    images, labels = read_fashion(options.data, "t10k")
    write_items(images[:TEST_ITEMS], labels[:TEST_ITEMS], out / "test")
    write_text(out / "student.py", STUDENT)
    write_text(out / "teacher.py", TEACHER)

    def train(
        name: str, recipe: str, data: str, *flags: object, threads: int = 1
    ) -> dict[str, float]:
        sets = ["--data", out / data, "--val-data", out / "test", "--validate-every", 10**9]
        flags = ("--cfg", out / recipe, *sets, "--out", out / name, *flags)
        run("relabel/train.py", *flags, threads=threads)
        top1 = json.loads((out / name / "summary.json").read_text())["last"]["top1"]
        log.info(f"{name}: top-1 {top1:.4f}")
        return {"top-1": top1}

    teachers = {"teacher": [train("teacher", "teacher.py", "lone", threads=cores)]}
    # At 56 pixels, each item of a collage is as large as a lone one.
    flags = ["--teacher", out / "teacher/checkpoints/last.pt", "--size", 56, "--out", out / "maps"]
    run("relabel/prepare.py", "--data", out / "train", *flags, threads=cores)

    kinds: dict[str, list[object]] = {
        "single": [],
        "global_single": ["--label-maps", out / "maps", "--no-localized", "--no-multi-label"],
        "global_multi": ["--label-maps", out / "maps", "--no-localized"],
        "localized_single": ["--label-maps", out / "maps", "--no-multi-label"],
        "relabel": ["--label-maps", out / "maps"],
    }

    def student(kind: str, seed: int) -> dict[str, float]:
        return train(f"{kind}{seed}", "student.py", "train", "--seed", seed, *kinds[kind])

    table = {"linear": [linear_baseline(out / "train", out / "test")]} | teachers
    table |= over_seeds(student, kinds, options.seeds)
    print_table("model", table, out / "result.json")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
