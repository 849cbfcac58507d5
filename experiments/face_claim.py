"""The face papers' claim, in small: does the kind of margin matter?

Time: 25 minutes, with the encoder in bf16.
Data: att_faces.zip, from https://www.cl.cam.ac.uk/research/dtg/attarchive/facedatabase.html

Each head trains small.py on the same people with the same augmentation, through train.py.
Its last checkpoint is scored on a list of pairs of other people, and on all their pairs.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import scipy.linalg
import torch
from torch import nn

from common.colors import Normalize
from common.config import parse_flags
from common.inference import Inference
from common.options import PrecisionName
from common.results import write_csv
from common.script import run_script
from face.formats.pairs import open_evaluation_sets
from face.formats.people import People, open_people
from face.inference.identification import score_all_pairs
from face.metrics import Embedder
from face.weights import load_trained

from .downloads import orl
from .scripts import over_seeds, print_table, run

KINDS = {
    **{head: f"--head {head}" for head in ("cosface", "arcface", "curricularface", "adaface")},
    **{f"t={t}": f"--fixed-t {t}" for t in (0, 0.3, 0.7, 1)},
    **{head: f"--head {head}" for head in ("mv_arc", "magface")},
    **{f"swapped,centres={k}": f"--head arcface --sub-centres {k}" for k in (1, 3)},
    "encoder": "",
}
CPU = Inference(torch.device("cpu"), workers=0)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train one network with each margin and several seeds, beside three other kinds of model."""

    data: Path
    """att_faces.zip of the ORL Database of Faces, or its folder."""
    out: Path = Path("runs/face_claim")
    """The folder for the runs and result.json. The same command continues it."""
    seeds: int = 3
    """Runs of each kind."""
    backbone: str = "tiny"
    """train.py's flag."""
    encoder_precision: PrecisionName = "auto"
    """train.py's --precision, for the public encoder."""


def swap_labels(
    people: People, count: int, rng: np.random.Generator
) -> tuple[list[str], list[int]]:
    """Each image's name, with `count` of them another person's; and which those are."""
    labels, swapped = people.labels.copy(), rng.permutation(len(people.labels))[:count]
    labels[swapped] = (labels[swapped] + rng.integers(1, len(people.names), count)) % len(
        people.names
    )
    return [people.names[label] for label in labels], swapped.tolist()


def write_list(path: Path, people: People, names: list[str]) -> Path:
    files = (Path(file).resolve() for file in people.faces.files())
    write_csv(path, ("path", "label"), zip(files, names, strict=True))
    return path


def score(embed: Embedder, test: Path) -> dict[str, float]:
    (pairs,) = open_evaluation_sets([test]).values()
    found = pairs.evaluate(embed)[0] | score_all_pairs(open_people(test), embed, "test")[0]
    return {name: found[name] for name in ("accuracy", "tar_at_far_1e-2", "rank1")}


def train(options: Options, kind: str, seed: int) -> Path:
    out, data = options.out / f"{kind}_{seed}", options.data / "train"
    recipe = [
        "--cfg",
        "small",
        "--backbone",
        options.backbone,
        "--degrade",
        0,
        *KINDS[kind].split(),
    ]
    if kind == "encoder":
        recipe = ["--cfg", "encoder", "--precision", options.encoder_precision]
    if kind.startswith("swapped"):
        people = open_people(data)
        names, _ = swap_labels(people, len(people.labels) // 5, np.random.default_rng(seed))
        data = write_list(out.with_name(f"{out.name}.csv"), people, names)
    run("face/train.py", *recipe, "--seed", seed, "--data", data, "--out", out)
    return out / "checkpoints/last.pt"


def fisherfaces(people: People, components: int = 60) -> Embedder:
    """Belhumeur et al., 1997: principal components of the pixels, then linear discriminants."""
    normalize = Normalize((0, 0, 0), (1, 1, 1))
    images = normalize(
        torch.from_numpy(np.stack([people.faces[i] for i in range(len(people.labels))]))
    )
    pixels = torch.cat([images, images.flip(3)]).flatten(1).double().numpy()
    labels, mean = np.tile(people.labels, 2), pixels.mean(0)
    axes = np.linalg.svd(pixels - mean, full_matrices=False)[2][:components]
    points = (pixels - mean) @ axes.T
    centres = np.stack([points[labels == person].mean(0) for person in range(len(people.names))])
    directions = scipy.linalg.eigh(np.cov(centres.T), np.cov((points - centres[labels]).T))[1]
    weight = torch.from_numpy(directions[:, 1 - len(centres) :].T @ axes).float()
    linear = nn.Linear(*weight.shape[::-1])
    linear.load_state_dict({"weight": weight, "bias": -weight @ torch.from_numpy(mean).float()})
    return Embedder(nn.Sequential(nn.Flatten(), linear), normalize, CPU)


def main(options: Options) -> None:
    options = replace(options, data=orl(options.data, options.out / "data"))
    test, pixels = options.data / "test", Normalize((0.5,) * 3, (0.5,) * 3)
    result = {
        "raw pixels": [score(Embedder(nn.Flatten(), pixels, CPU), test)],
        "Fisherfaces": [score(fisherfaces(open_people(options.data / "train")), test)],
    }
    for kind, runs in over_seeds(partial(train, options), KINDS, options.seeds).items():
        result[kind] = [score(Embedder.of(load_trained(each), CPU), test) for each in runs]
    print_table("model", result, options.out / "result.json")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
