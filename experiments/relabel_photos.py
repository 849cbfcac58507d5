"""Real photos: do CLIP's maps stand in for labels, mend wrong ones, and gain by localizing?

Time: 50 minutes for each set, in float32.
Data: Imagenette or Imagewoof at 160 pixels, from https://github.com/fastai/imagenette

The teacher is CLIP, since an ImageNet teacher has seen these photos' labels. ReLabel's targets
ignore a photo's own label, so one such student stands for clean labels, wrong ones and none.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import csv
import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageOps

from common.cluster import cores_per_rank
from common.config import parse_flags
from common.files import write_text
from common.formats.images import open_image, write_image
from common.formats.lists import LabelledFiles
from common.script import run_script
from relabel.dataset import open_images
from relabel.formats.label_maps import open_label_maps
from relabel.label_pooling import pool_labels

from .scripts import over_seeds, print_table, run

STUDENT = """model = "tiny"
image_size = 32
batch_size = 64
steps = 1000
warmup_epochs = 2
weight_decay = 5e-4
workers = 0
log_every = validate_every = checkpoint_every = 1000
"""
WRONG = 0.4
QUADRANTS = torch.tensor([[x, y, x + 0.5, y + 0.5] for y in (0, 0.5) for x in (0, 0.5)])
Part = Literal["collages", "lopsided", "students"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Score CLIP's maps on collages, and train students on them and on labels."""

    data: Path
    """The folder with train/ and val/."""
    out: Path = Path("runs/relabel_photos")
    """The folder for the maps, the runs and the results. The same command continues it."""
    parts: tuple[Part, ...] = ("collages", "lopsided", "students")
    """What to measure."""
    size: int = 128
    """What the students' teacher sees. The other parts get the default, 224."""
    collages: int = 50
    """Of validation photos. The teacher's weights were chosen on training photos."""
    commonest: int = 7
    """The class that makes up 90% of the lopsided set. CLIP misses Imagenette's 7 most often."""
    seeds: int = 3
    """Students of each kind. A seed gives each kind the same first weights and crops."""


def prepare(data: Path, out: Path, *flags: object) -> float:
    """Returns the seconds."""
    start, flags = time.perf_counter(), ("--data", data, "--teacher", "clip", "--out", out, *flags)
    run("relabel/prepare.py", *flags, threads=cores_per_rank())
    return time.perf_counter() - start


def label_collages(options: Options) -> None:
    photos, out, rng = open_images(options.data / "val"), options.out, np.random.default_rng(0)
    labels = np.stack([rng.permutation(len(photos.classes))[:4] for _ in range(options.collages)])
    for number, four in enumerate(labels):
        collage = Image.new("RGB", (320, 320))
        for at, label in enumerate(four):
            photo = open_image(photos.path(int(rng.choice(np.flatnonzero(photos.labels == label)))))
            collage.paste(ImageOps.fit(photo, (160, 160)), (at % 2 * 160, at // 2 * 160))
        write_image(out / f"collages/{number:04d}.png", np.array(collage))
    write_text(out / "classes.txt", "\n".join(photos.classes))
    prepare(out / "collages", out / "collage_maps", "--classes", out / "classes.txt")
    stored = open_label_maps(out / "collage_maps")
    stored.match(open_images(out / "collages", classes=photos.classes.copy))
    maps = stored.read(np.arange(len(labels)).repeat(4))
    named = pool_labels(maps, QUADRANTS.repeat(len(labels), 1), len(photos.classes)).argmax(1)
    right = float(np.mean(named.numpy() == labels.ravel()))
    print_table("teacher", {"clip": [{"quadrants named rightly": right}]}, out / "collages.json")


def recalls_of(maps: Path, photos: LabelledFiles) -> np.ndarray:
    with (maps / "suspects.csv").open(encoding="utf-8-sig") as file:
        missed = [photos.classes.index(row["folder_class"]) for row in csv.DictReader(file)]
    return 1 - np.bincount(missed, minlength=len(photos.classes)) / np.bincount(photos.labels)


def label_lopsided(options: Options) -> None:
    photos, out = open_images(options.data / "val"), options.out
    for label, name in enumerate(photos.classes):
        (folder := out / "lopsided" / name).mkdir(parents=True, exist_ok=True)
        count = 243 if label == options.commonest else 3
        for index in np.flatnonzero(photos.labels == label)[:count].tolist():
            shutil.copy(photos.path(index), folder)
    prepare(out / "lopsided", out / "lopsided_maps")
    recall = recalls_of(out / "lopsided_maps", open_images(out / "lopsided"))[options.commonest]
    print_table("teacher", {"clip": [{"recall": float(recall)}]}, out / "lopsided.json")


def with_wrong_labels(photos: LabelledFiles, path: Path) -> Path:
    rng, count = np.random.default_rng(0), len(photos.classes)
    labels, wrong = photos.labels.copy(), rng.random(len(photos)) < WRONG
    labels[wrong] = (labels[wrong] + rng.integers(1, count, wrong.sum())) % count
    rows = zip(photos.paths, labels, strict=True)
    write_text(path, "".join(f"{name}\t{photos.classes[label]}\n" for name, label in rows))
    return path


def teach_students(options: Options) -> None:
    out, train = options.out, options.data / "train"
    photos, seconds = open_images(train), prepare(train, out / "maps", "--size", options.size)
    recalls = recalls_of(out / "maps", photos)
    agreement = json.loads((out / "maps/report.json").read_bytes())["agreement"]
    figures = {"agreement": agreement, "worst recall": float(recalls.min()), "seconds": seconds}
    print_table("maps", {"clip": [figures]}, out / "maps.json")

    write_text(out / "student.py", STUDENT)
    wrong = ["--label-file", with_wrong_labels(photos, out / "wrong.txt")]
    smooth, maps = ["--label-smoothing", 0.1], ["--label-maps", out / "maps"]
    kinds: dict[str, list[object]] = {
        "single": [],
        "relabel": [*maps],
        "single_wrong": [*wrong],
        "not_localized": [*maps, "--no-localized"],
        "smoothing": [*smooth],
        "smoothing_wrong": [*smooth, *wrong],
    }

    def student(kind: str, seed: int) -> dict[str, float]:
        folder, scores = out / f"{kind}{seed}", out / f"{kind}{seed}.json"
        if not scores.exists():
            flags = ["--cfg", out / "student.py", "--data", train, *kinds[kind], "--seed", seed]
            run("relabel/train.py", *flags, "--out", folder)
            flags = ["--checkpoint", folder / "checkpoints/last.pt", "--data", options.data / "val"]
            run("relabel/evaluate.py", *flags, "--json", scores)
        return {"top-1": json.loads(scores.read_bytes())["top1"]}

    print_table("student", over_seeds(student, kinds, options.seeds), out / "students.json")


def main(options: Options) -> None:
    parts = {"collages": label_collages, "lopsided": label_lopsided, "students": teach_students}
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
