"""The GOCA paper's claim, in small: does guidance by flow give better RGB features?

The demo's recipe trains through the real scripts: on RGB alone, guided, and guided with the sign of
the authors' code. The last checkpoint's RGB backbone then retrieves for the demo's test videos.
"""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from common.cluster import cores_per_rank
from common.config import parse_flags
from common.errors import require
from common.files import write_json
from common.logs import log
from common.script import run_script
from video_ssl.demo import demo_folder

from .scripts import ROOT, run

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


def main(options: Options) -> None:
    require(options.seeds >= 2, "--seeds must be at least 2, to give a spread.")
    data = ["--data", demo_folder()]

    def recall(kind: str, seed: int) -> float:
        out = options.out / f"{kind}{seed}"
        recipe = ["--cfg", ROOT / "video_ssl/configs/demo.py", "--seed", seed, *KINDS[kind]]
        run("video_ssl/train.py", *recipe, *data, "--out", out)
        last = ["--checkpoint", out / "checkpoints/last.pt", "--modality", "rgb"]
        run("video_ssl/evaluate.py", *last, *data, "--json", out / "test.json")
        value = json.loads((out / "test.json").read_text())["recall_at_1"]
        log.info(f"{out.name}: recall at 1 {value:.4f}")
        return value

    with ThreadPoolExecutor(cores_per_rank()) as pool:
        runs = {k: [pool.submit(recall, k, seed) for seed in range(options.seeds)] for k in KINDS}
    result = {kind: [each.result() for each in futures] for kind, futures in runs.items()}
    for kind, values in result.items():
        print(f"{kind}: recall at 1 {statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}")
    write_json(options.out / "result.json", result)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
