"""What does CLIP give without training? It labels collages, finds wrong labels, and teaches.

Time: 15 minutes, in bf16.
Data: a clone of https://github.com/ajschumacher/imagen, and Fashion-MNIST as --fashion.

Every map comes from relabel/prepare.py, with its default crops unless a part says otherwise.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import csv
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from common.cluster import cores_per_rank
from common.config import parse_flags
from common.errors import require
from common.files import write_text
from common.formats.images import write_image
from common.formats.lists import LabelledFiles
from common.options import PrecisionName
from common.script import run_script
from relabel.dataset import open_images
from relabel.formats.label_maps import open_label_maps
from relabel.label_pooling import pool_labels

from .collages import collage
from .downloads import DEBIAN_FOLDER, ITEMS, imagenet_sample, read_fashion
from .relabel_claim import STUDENT, write_items
from .scripts import over_seeds, print_table, run

VIT = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
TEACHERS: dict[str, list[object]] = {
    "clip": ["--teacher", "clip"],
    "resnet18": ["--teacher", "timm/resnet18.a1_in1k"],
    "vit_crops": ["--teacher", VIT],
    "vit_features": ["--teacher", VIT, "--method", "features"],
}
QUICK_CLIP = "clip/timm/vit_base_patch32_clip_224.openai"
UNLABELLED_ITEMS, TEST_ITEMS = 3000, 1000


@dataclass(frozen=True, kw_only=True)
class Options:
    """Score CLIP's maps on collages and on swapped labels, and train a student without labels."""

    data: Path | None = None
    """For collages and suspects: a clone of ajschumacher/imagen, which samples ImageNet."""
    fashion: Path = DEBIAN_FOLDER
    """For the student: Fashion-MNIST's four .gz files."""
    out: Path = Path("runs/relabel_clip")
    """The folder for the images, the maps, the runs and the results."""
    parts: tuple[Literal["collages", "suspects", "student"], ...] = (
        "collages",
        "suspects",
        "student",
    )
    collages: int = 30
    seed: int = 0
    """Draws the collages and the swaps. Seed 100 served to choose the default crops."""
    precision: PrecisionName = "auto"
    """Of the teachers' crops."""


def prepare(options: Options, data: Path, out: Path, *flags: object) -> str:
    flags = ("--data", data, "--out", out, "--precision", options.precision, *flags)
    return run("relabel/prepare.py", *flags, threads=cores_per_rank())


def label_collages(options: Options, photos: LabelledFiles) -> None:
    out, rng, result = options.out, np.random.default_rng(options.seed), {}
    collages = [collage(photos, rng) for _ in range(options.collages)]
    for number, each in enumerate(collages):
        write_image(out / f"collages/{number}.png", np.array(each.image))
    write_text(out / "classes.txt", "\n".join(photos.classes))
    for name, flags in TEACHERS.items():
        said = prepare(
            options, out / "collages", out / name, "--classes", out / "classes.txt", *flags
        )
        maps, hits = open_label_maps(out / name), []
        for number, (_, boxes, labels) in enumerate(collages):
            own = maps.lookup(f"{number}.png")
            assert own is not None
            own = own.expand(len(boxes), *own.shape)
            hits += (
                pool_labels(own, torch.tensor(boxes), len(maps.classes)).argmax(1).numpy() == labels
            ).tolist()
        seconds = re.findall(r"about (\S+) s", said)[0]
        locality = json.loads((out / name / "report.json").read_text())["locality"]
        figures = {"right": np.mean(hits), "locality": locality, "seconds": float(seconds)}
        result[name] = [{"photos": len(hits), **figures}]
    print_table("teacher", result, out / "collages.json")


def find_swaps(options: Options, photos: LabelledFiles) -> None:
    out, rng, count = options.out, np.random.default_rng(options.seed), len(photos.classes)
    labels, swapped = photos.labels.copy(), rng.permutation(len(photos))[: len(photos) // 10]
    labels[swapped] = (labels[swapped] + rng.integers(1, count, len(swapped))) % count
    rows = (f"{photos.path(i).resolve()}\t{photos.classes[c]}\n" for i, c in enumerate(labels))
    write_text(out / "swapped.txt", "".join(rows))
    prepare(options, out / "swapped.txt", out / "swapped", "--teacher", "clip")
    with (out / "swapped/suspects.csv").open(encoding="utf-8-sig") as file:
        suspects = [row["file"] for row in csv.DictReader(file)]
    found = sum(str(photos.path(int(i)).resolve()) in suspects[: len(swapped)] for i in swapped)
    table = {"clip": [{"swapped": len(swapped), "among as many first suspects": found}]}
    print_table("teacher", table, out / "suspects.json")


def teach_student(options: Options) -> None:
    out = options.out
    images, labels = (each[:UNLABELLED_ITEMS] for each in read_fashion(options.fashion, "train"))
    write_items(images, labels, out / "labelled")
    for number, image in enumerate(images):
        write_image(out / f"unlabelled/{number:05d}.png", image)
    images, labels = (each[:TEST_ITEMS] for each in read_fashion(options.fashion, "t10k"))
    write_items(images, labels, out / "test")
    write_text(out / "items.txt", "\n".join(ITEMS))
    write_text(out / "student.py", STUDENT + "min_area = 0.5\n")
    # One item fills each image, so one crop will do.
    teacher = ["--teacher", QUICK_CLIP, "--classes", out / "items.txt", "--crops", 1]
    prepare(options, out / "unlabelled", out / "item_maps", *teacher)
    # CLIP itself is scored through the same maps' report.
    prepare(options, out / "test", out / "test_maps", *teacher)
    report = json.loads((out / "test_maps/report.json").read_text())
    kinds: dict[str, list[object]] = {
        "no_labels": ["--data", out / "unlabelled", "--label-maps", out / "item_maps"],
        "true_labels": ["--data", out / "labelled"],
    }

    def student(kind: str, seed: int) -> dict[str, float]:
        flags = ["--val-data", out / "test", "--validate-every", 10**9, "--seed", seed]
        folder = out / f"{kind}{seed}"
        run("relabel/train.py", "--cfg", out / "student.py", *kinds[kind], *flags, "--out", folder)
        return {"top-1": json.loads((folder / "summary.json").read_text())["last"]["top1"]}

    table = {"CLIP itself": [{"top-1": report["agreement"]}]} | over_seeds(student, kinds, 3)
    print_table("model", table, out / "student.json")


def main(options: Options) -> None:
    for name, part in (("collages", label_collages), ("suspects", find_swaps)):
        if name in options.parts:
            require(options.data, f"--parts {name} needs photos. Pass --data.")
            photos = imagenet_sample(options.data or Path(), options.out / "photos")
            part(options, open_images(photos))
    if "student" in options.parts:
        teach_student(options)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
