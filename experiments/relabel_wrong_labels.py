"""Do the README's steps find wrong labels? A tenth of some Fashion-MNIST items get another one.

Time: 5 minutes.
Data: the four .gz files of https://github.com/zalandoresearch/fashion-mnist

The figure is the share of those among as many top suspects. The baseline suspects an image if few
of its 20 nearest neighbours, by raw pixels, have its label.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import csv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.neighbors import kneighbors_graph

from common.cluster import cores_per_rank
from common.config import parse_flags
from common.script import run_script

from .downloads import DEBIAN_FOLDER, ITEMS, read_fashion
from .relabel_claim import write_items
from .scripts import print_table, run

FOLDS = 3
FOR_A_CPU = "--model tiny --no-pretrained --image-size 28 --crop-fraction 1 --lr 0.005"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Plant wrong labels, train a teacher for each fold, and count them among the suspects."""

    data: Path = DEBIAN_FOLDER
    """Fashion-MNIST's four .gz files. Debian's dataset-fashion-mnist puts them here."""
    out: Path = Path("runs/relabel_wrong_labels")
    """The folder for the images, the runs and result.json. The same command continues it."""
    count: int = 6000
    """Images in the subset."""
    seed: int = 1
    """Picks the subset and the wrong labels. Seed 0 served to choose how suspects are ranked."""
    teacher_flags: str = FOR_A_CPU
    """Changes to configs/teacher.py."""


def main(options: Options) -> None:
    out, rng = options.out, np.random.default_rng(options.seed)
    images, labels = read_fashion(options.data, "train")
    chosen, wrong = rng.permutation(len(images))[: options.count], options.count // 10
    labels = labels[chosen].astype(int)
    labels[:wrong] = (labels[:wrong] + rng.integers(1, len(ITEMS), wrong)) % len(ITEMS)
    write_items(images[chosen], labels, out / "images")

    def train(fold: int) -> None:
        flags = ["--cfg", "teacher", *options.teacher_flags.split(), "--data", out / "images"]
        run("relabel/train.py", *flags, "--fold", fold, "--out", out / f"teachers/{fold}")

    with ThreadPoolExecutor(cores_per_rank()) as pool:
        list(pool.map(train, range(1, FOLDS + 1)))
    flags = ["--data", out / "images", "--teacher", out / "teachers", "--out", out / "maps"]
    run("relabel/prepare.py", *flags, threads=cores_per_rank())

    with (out / "maps/suspects.csv").open(encoding="utf-8-sig") as file:
        top = [int(Path(row["file"]).stem) for row in csv.DictReader(file)][:wrong]
    neighbours = kneighbors_graph(images[chosen].reshape(options.count, -1) / 255, 20).indices
    agreeing = (labels[neighbours.reshape(-1, 20)] == labels[:, None]).sum(1)
    nearest = np.lexsort((rng.random(options.count), agreeing))[:wrong]  # ties fall at random
    suspects = {"a teacher for each fold": np.array(top), "nearest neighbours": nearest}
    table = {
        name: [{"found": float(np.mean(np.less(own, wrong)))}] for name, own in suspects.items()
    }
    print_table("suspects", table, out / "result.json")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
