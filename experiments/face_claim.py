"""The face papers' claim, in small: does the kind of margin matter?

Each head trains small.py on the same people with the same augmentation, through the real scripts.
Its last checkpoint is scored on a list of pairs of other people, and on all their pairs.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common.config import parse_flags
from common.files import write_json
from common.logs import log
from common.script import run_script

from .scripts import over_seeds, print_mean, run

HEADS = ("cosface", "arcface", "curricularface", "adaface")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train one network with each of four margins, and several seeds."""

    data: Path
    """A folder with train/ and test/, each with a folder for each person, and test/pairs.txt."""
    out: Path = Path("runs/face_claim")
    """The folder for the runs and result.json. The same command continues it."""
    seeds: int = 3
    """Runs of each head."""
    backbone: str = "mobilefacenet"
    """train.py's flag."""


def score(options: Options, head: str, seed: int) -> dict[str, float]:
    out, test = options.out / f"{head}{seed}", options.data / "test"
    recipe = ["--cfg", "small", "--backbone", options.backbone, "--head", head, "--degrade", 0]
    run("face/train.py", *recipe, "--seed", seed, "--data", options.data / "train", "--out", out)
    figures: dict[str, float] = {}
    for more, names in (([], ["accuracy"]), (["--all-pairs"], ["tar_at_far_1e-2", "rank1"])):
        model = ["--checkpoint", out / "checkpoints/last.pt"]
        run("face/evaluate.py", *model, "--data", test, "--json", out / "scores.json", *more)
        found = json.loads((out / "scores.json").read_text())
        figures |= {name: found[name] for name in names}
    log.info(f"{head}, seed {seed}: {figures}")
    return figures


def main(options: Options) -> None:
    result = {}
    for head, rows in over_seeds(partial(score, options), HEADS, options.seeds).items():
        result[head] = {name: [row[name] for row in rows] for name in rows[0]}
        for name, values in result[head].items():
            print_mean(head, name, values)
    write_json(options.out / "result.json", result)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
