"""The ReLabel paper's claim, in small: do pooled labels train a better classifier than single ones?

Collages of Fashion-MNIST hold one large, labelled item among three smaller ones. A teacher learns
from those labels alone. The same student then trains with single labels and with the teacher's
maps, through the real scripts, and its last checkpoint is scored on collages of the test items.
"""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

import gzip
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import Image

from common.cluster import cores_per_rank
from common.config import parse_flags
from common.errors import require
from common.files import write_json, write_text
from common.formats.images import write_image
from common.logs import log
from common.script import run_script

from .scripts import run

ITEMS = (
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
)
SIDE, LARGE, SMALL = 64, 40, 24
STUDENT = """model = "tiny"
image_size = 32
batch_size = 48
epochs = 8
warmup_epochs = 1
weight_decay = 5e-4
log_every = 1000
"""
TEACHER = 'base = "student.py"\nimage_size = 48\nmin_area = 0.5\nepochs = 10\n'


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train the same student with single labels and with ReLabel, on Fashion-MNIST collages."""

    data: Path = Path("/usr/share/datasets/fashion-mnist")
    """Fashion-MNIST's four .gz files. Debian's dataset-fashion-mnist puts them here."""
    out: Path = Path("runs/relabel_claim")
    """The folder for the collages, the runs and result.json. The same command continues it."""
    seeds: int = 3
    """Students of each kind."""


def write_collages(data: Path, source: str, count: int, folder: Path) -> None:
    paths = [data / f"{source}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
    require(
        all(path.is_file() for path in paths),
        f"{data} lacks Fashion-MNIST. Install Debian's dataset-fashion-mnist, or pass --data.",
    )
    images, labels = (np.frombuffer(gzip.decompress(p.read_bytes()), np.uint8) for p in paths)
    images, labels = images[16:].reshape(-1, 28, 28), labels[8:]
    rng = np.random.default_rng(0)
    for number in range(count):
        canvas = np.zeros((SIDE, SIDE), np.uint8)
        items = [number, *rng.integers(len(images), size=3)]
        for item, corner in zip(
            items, rng.permutation([(0, 0), (0, 1), (1, 0), (1, 1)]), strict=True
        ):
            side = LARGE if item == number else SMALL
            top, left = corner * (SIDE - side)
            place = canvas[top : top + side, left : left + side]
            np.maximum(
                place, np.array(Image.fromarray(images[item]).resize((side, side))), out=place
            )
        write_image(folder / ITEMS[labels[number]] / f"{number:05d}.png", canvas)


def main(options: Options) -> None:
    require(options.seeds >= 2, "--seeds must be at least 2, to give a spread.")
    out, cores = options.out, cores_per_rank()
    write_collages(options.data, "train", 6000, out / "train")
    write_collages(options.data, "t10k", 2000, out / "test")
    write_text(out / "student.py", STUDENT)
    write_text(out / "teacher.py", TEACHER)

    def train(name: str, recipe: str, *flags: object, threads: int = 1) -> float:
        data = ["--data", out / "train", "--val-data", out / "test", "--validate-every", 10**9]
        flags = ("--cfg", out / recipe, *data, "--out", out / name, *flags)
        run("relabel/train.py", *flags, threads=threads)
        top1 = json.loads((out / name / "summary.json").read_text())["last"]["top1"]
        log.info(f"{name}: top-1 {top1:.4f}")
        return top1

    result: dict[str, object] = {"teacher": train("teacher", "teacher.py", threads=cores)}
    teacher = ["--teacher", out / "teacher/checkpoints/last.pt", "--size", SIDE]
    run(
        "relabel/prepare.py",
        "--data",
        out / "train",
        *teacher,
        "--out",
        out / "maps",
        threads=cores,
    )

    kinds = {"single": [], "relabel": ["--label-maps", out / "maps"]}
    with ThreadPoolExecutor(cores) as pool:
        students = {
            kind: [
                pool.submit(train, f"{kind}{seed}", "student.py", "--seed", seed, *flags)
                for seed in range(options.seeds)
            ]
            for kind, flags in kinds.items()
        }
    for kind, futures in students.items():
        result[kind] = scores = [future.result() for future in futures]
        print(f"{kind}: top-1 {statistics.mean(scores):.4f} ± {statistics.stdev(scores):.4f}")
    write_json(out / "result.json", result)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
