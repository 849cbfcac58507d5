"""Which teacher tells where things are? Each labels collages of photos, with no training.

Time: 10 minutes.
Data: a clone of https://github.com/ajschumacher/imagen
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from common.cluster import cores_per_rank
from common.config import parse_flags
from common.files import write_text
from common.formats.images import write_image
from common.formats.lists import LabelledFiles
from common.options import PrecisionName
from common.script import run_script
from relabel.dataset import open_images
from relabel.formats.label_maps import open_label_maps
from relabel.label_pooling import pool_labels

from .collages import collage
from .downloads import imagenet_sample
from .scripts import print_table, run

VIT = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
TEACHERS: dict[str, list[object]] = {
    "clip": ["--teacher", "clip"],
    "clip_crops": ["--teacher", "clip", "--method", "crops"],
    "resnet18": ["--teacher", "timm/resnet18.a1_in1k"],
    "vit_crops": ["--teacher", VIT],
    "vit_features": ["--teacher", VIT, "--method", "features"],
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Score several teachers' maps on collages."""

    data: Path
    """A clone of ajschumacher/imagen, which samples ImageNet."""
    out: Path = Path("runs/relabel_clip")
    """The folder for the images, the maps and the results."""
    collages: int = 30
    seed: int = 0
    """Draws the collages. Seed 100 served to choose the default crops."""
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


def main(options: Options) -> None:
    label_collages(options, open_images(imagenet_sample(options.data, options.out / "photos")))


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
