"""Does clean.py find what was planted? A tenth of the labels are swapped, and three people split.

Time: 3 minutes.
Data: att_faces.zip, from https://www.cl.cam.ac.uk/research/dtg/attarchive/facedatabase.html

The model is small.py's, trained on other people. The baseline ranks images by their raw pixels.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.distance import pdist, squareform

from common.config import parse_flags
from common.files import write_json
from common.results import write_csv
from common.script import run_script
from face.formats.people import People, open_people

from .downloads import orl
from .scripts import print_table, run

SPLIT = 3


@dataclass(frozen=True, kw_only=True)
class Options:
    """Plant faults among the test people, and count those that clean.py ranks first."""

    data: Path
    """att_faces.zip of the ORL Database of Faces, or its folder."""
    out: Path = Path("runs/face_cleaning")
    """The folder for the model, the suspects and result.json. The same command continues it."""
    plantings: int = 5
    checkpoint: Path | None = None
    """Clean with this model, in place of training one."""


def swap_labels(
    people: People, count: int, rng: np.random.Generator
) -> tuple[list[str], list[int]]:
    """Each image's name, with `count` of them another person's; and which those are."""
    labels, swapped = people.labels.copy(), rng.permutation(len(people.labels))[:count]
    labels[swapped] = (labels[swapped] + rng.integers(1, len(people.names), count)) % len(
        people.names
    )
    return [people.names[label] for label in labels], swapped.tolist()


def rows_of(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def odd_pixels(people: People, names: list[str]) -> list[int]:
    """The images, by how much nearer they are to another name's image than to one of their own."""
    pixels = np.stack([people.faces[image].ravel() for image in range(len(names))]).astype("f4")
    distances = squareform(pdist(pixels)) + np.diag(np.full(len(names), np.inf))
    is_own = np.equal.outer(names, names)
    own, other = (np.where(mask, distances, np.inf).min(1) for mask in (is_own, ~is_own))
    return np.argsort(other - own).tolist()


def plant_and_clean(test: Path, checkpoint: Path, out: Path, seed: int) -> dict[str, int]:
    people, rng = open_people(test), np.random.default_rng(seed)
    names, swapped = swap_labels(people, len(people.labels) // 10, rng)
    split = rng.choice(people.names, SPLIT, replace=False).tolist()
    for person in split:
        own = rng.permutation([image for image, name in enumerate(names) if name == person])
        for image in own[: len(own) // 2]:
            names[image] = f"{person} again"
    data, files = out / f"planted{seed}.csv", (Path(f).resolve() for f in people.faces.files())
    write_csv(data, ("path", "label"), zip(files, names, strict=True))
    run("face/clean.py", "--checkpoint", checkpoint, "--data", data, "--out", out / str(seed))

    wrong = {str(Path(people.faces.name(image)).resolve()) for image in swapped}
    images, pairs = (rows_of(out / f"{seed}/suspect_{kind}.csv") for kind in ("images", "names"))
    is_twin = [
        row["person"].removesuffix(" again") == row["other_name"].removesuffix(" again")
        for row in pairs
    ]
    return {
        "swaps": len(wrong),
        "swaps_first": sum(row["file"] in wrong for row in images[: len(wrong)]),
        "swaps_first_by_pixels": len(set(swapped) & set(odd_pixels(people, names)[: len(wrong)])),
        "swaps_removed": sum(r["removed"] == "yes" and r["file"] in wrong for r in images),
        "good_images_removed": sum(
            r["removed"] == "yes" and r["file"] not in wrong for r in images
        ),
        "splits": SPLIT,
        "splits_first": sum(is_twin[:SPLIT]),
        "splits_removed": sum(
            r["removed"] == "yes" and t for r, t in zip(pairs, is_twin, strict=True)
        ),
        "strangers_joined": sum(
            r["removed"] == "yes" and not t for r, t in zip(pairs, is_twin, strict=True)
        ),
    }


def main(options: Options) -> None:
    out, checkpoint = options.out, options.checkpoint or options.out / "model/checkpoints/last.pt"
    data = orl(options.data, out / "data")
    if not options.checkpoint:
        run("face/train.py", "--cfg", "small", "--data", data / "train", "--out", out / "model")
    rows = [plant_and_clean(data / "test", checkpoint, out, n) for n in range(options.plantings)]
    write_json(out / "result.json", rows)
    totals = {name: [{"count": sum(row[name] for row in rows)}] for name in rows[0]}
    print_table("all plantings", totals, out / "totals.json")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
