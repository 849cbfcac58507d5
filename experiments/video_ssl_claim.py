"""The GOCA paper's claim, in small: does guidance by flow give better RGB features?

The demo's recipe trains through the real scripts: on RGB alone, guided, and guided with the sign of
the authors' code. The last checkpoint's RGB backbone then retrieves for the demo's test videos.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import json
from dataclasses import dataclass
from pathlib import Path

from common.config import parse_flags
from common.script import run_script
from video_ssl.demo import demo_folder

from .scripts import compare_over_seeds, run

KINDS: dict[str, list[object]] = {
    "untrained": ["--mode", "rgb", "--max-steps", 0],
    "rgb": ["--mode", "rgb"],
    "guided": ["--mode", "guided"],
    "released_sign": ["--mode", "guided", "--released-sign"],
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Compare RGB retrieval after pretraining on the demo's videos, with and without guidance."""

    out: Path = Path("runs/video_ssl_claim")
    """The folder for the runs and result.json. The same command continues it."""
    seeds: int = 3
    """Runs of each kind."""


def pretrain_and_retrieve(flags: list[object], data: Path, out: Path) -> float:
    """RGB's recall at 1 on the test part."""
    run("video_ssl/train.py", *flags, "--data", data, "--out", out)
    last = ["--checkpoint", out / "checkpoints/last.pt", "--modality", "rgb"]
    run("video_ssl/evaluate.py", *last, "--data", data, "--json", out / "test.json")
    return json.loads((out / "test.json").read_text())["recall_at_1"]


def main(options: Options) -> None:
    data = demo_folder()

    def recall(kind: str, seed: int) -> float:
        flags = ["--cfg", "demo", "--seed", seed, *KINDS[kind]]
        return pretrain_and_retrieve(flags, data, options.out / f"{kind}{seed}")

    compare_over_seeds("recall at 1", recall, KINDS, options.seeds, options.out / "result.json")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
