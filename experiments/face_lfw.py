"""On real photos, how well does a model verify, and how many strangers does a gallery name?

Time: 8 minutes, and 2 for each further model.
Data: lfw.tgz with pairs.txt in its folder, from http://vis-www.cs.umass.edu/lfw/

The first model is scored on LFW's pairs, through prepare.py and evaluate.py. Each then names people
from their photos, with predict.py's defaults, in galleries that are drawn at random.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import itertools
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.cluster import cores_per_rank
from common.config import parse_flags
from common.errors import require
from common.formats.folders import require_folder, walk_files
from common.logs import quietly
from common.script import run_script
from face.inference.gallery import Face, Gallery
from face.inference.naming import settle_threshold
from face.predict import Options as PredictOptions
from face.predict import load_predictor, search
from face.weights import load_trained

from .scripts import evaluate, print_table, run

_DRAWS = {5: 100, 50: 20, 500: 5}
"""Galleries of so many people."""
_STRANGERS = 1000


@dataclass(frozen=True, kw_only=True)
class Options:
    """Score models on LFW, from its photos."""

    data: Path
    """LFW's folder of people, with pairs.txt in it."""
    checkpoints: tuple[str, ...] = ("sface",)
    """As predict.py's --checkpoint."""
    out: Path = Path("runs/face_lfw")
    """The folder for the crops and the results. The same command continues it."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded from the model hub."""


def name_people(options: Options, checkpoint: str) -> dict[str, list[dict[str, float]]]:
    """The known have four photos or more, of which the fourth is asked for. Strangers have one."""
    photos = defaultdict(list)
    for name in sorted(walk_files(options.data, (".jpg",))):
        photos[Path(name).parent.name].append(options.data / name)
    rng, predictor = np.random.default_rng(0), load_predictor(checkpoint, detector=options.detector)

    def faces_in(files: list[Path]) -> list[Face]:
        return [Face(row, np.array(row.pop("embedding"), np.float32)) for row in predictor(files)]

    many = [person for person, own in photos.items() if len(own) >= 4]
    alone = [own[0] for own in photos.values() if len(own) == 1]
    require(len(many) >= max(_DRAWS), f"{options.data} is not LFW. See --help.")
    known = faces_in([file for person in many for file in photos[person][:4]])
    strangers = faces_in([alone[at] for at in rng.permutation(len(alone))[:_STRANGERS]])
    trained, rows = load_trained(checkpoint), {}
    for (count, draws), each in itertools.product(_DRAWS.items(), (1, 3)):
        right, wrong = list[bool](), list[bool]()
        for _ in range(draws):
            chosen = rng.permutation(len(many))[:count]
            enrolled = [(many[p], known[4 * p + n]) for p in chosen for n in range(each)]
            people, faces = zip(*(e for e in enrolled if "flaw" not in e[1].facts), strict=True)
            gallery = Gallery(people, people, np.stack([face.direction for face in faces]))
            with quietly():
                threshold = settle_threshold(gallery, PredictOptions.false_rate, trained)
            asked = [known[4 * p + 3] for p in chosen] + strangers
            names = [row["person"] for _, row in search(asked, gallery, threshold, 1)]
            right += [name == many[p] for name, p in zip(names, chosen, strict=False)]
            wrong += [name is not None for name in names[count:]]
        shares = {"known named rightly": np.mean(right), "strangers named": np.mean(wrong)}
        rows[f"{count} × {each}"] = [{name: float(share) for name, share in shares.items()}]
    return rows


def main(options: Options) -> None:
    require_folder(options.data)
    detector = ["--detector", options.detector] if options.detector else []
    paths = ["--data", options.data, "--out", options.out / "crops"]
    run("face/prepare.py", *paths, *detector, threads=cores_per_rank())
    found = evaluate(
        "face", options.checkpoints[0], options.out / "crops", threads=cores_per_rank()
    )
    scores = {"accuracy, %": 100 * found["accuracy"], "pairs": found["count"]}
    print_table("model", {options.checkpoints[0]: [scores]}, options.out / "result.json")
    for number, checkpoint in enumerate(options.checkpoints):
        rows = name_people(options, checkpoint)
        print_table(f"{checkpoint}: people × photos", rows, options.out / f"names_{number}.json")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
