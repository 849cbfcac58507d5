"""The time and memory of scoring all pairs, and of searching a saved gallery. It needs Linux."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.config import parse_flags
from common.errors import require
from common.formats.images import write_image
from common.script import run_script
from experiments.scripts import ROOT, run


@dataclass(frozen=True, kw_only=True)
class Options:
    """Run evaluate.py and predict.py on random faces, with a tiny network and 512 dimensions."""

    images: int = 50_000
    """For --all-pairs."""
    gallery: int = 100_000
    """Photos in the gallery."""
    queries: int = 2000
    """Photos to look up in it."""


def write_people(folder: Path, count: int) -> Path:
    rng = np.random.default_rng(count)
    for number in range(count):
        pixels = rng.integers(256, size=(7, 7, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
        write_image(folder / f"{number // 10}/{number}.jpg", pixels)
    return folder


def measured(script: str, *flags: object) -> tuple[float, float]:
    """Seconds, and the process's peak resident MB, with torch's libraries."""
    command, began = [sys.executable, str(ROOT / script), *map(str, flags)], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        _, status, usage = os.wait4(job.pid, 0)
    require(not status, f"{' '.join(command)} failed. Run it to see why.")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        queries = write_people(folder / "queries", options.queries)
        network = ["--cfg", "small", "--backbone", "tiny", "--embedding-size", 512]
        run(
            "face/train.py", *network, "--data", queries, "--max-steps", 20, "--out", folder / "run"
        )
        model = ["--checkpoint", folder / "run/checkpoints/last.pt", "--json", folder / "out.json"]

        people = write_people(folder / "people", options.images)
        seconds, mb = measured("face/evaluate.py", *model, "--data", people, "--all-pairs")
        pairs = json.loads((folder / "out.json").read_text())["count"]
        print(f"All {pairs:,} pairs: {seconds:.0f} s and {mb:,.0f} MB.", flush=True)

        known = write_people(folder / "known", options.gallery)
        search, one = [*model, "--gallery", known], queries / "0/0.jpg"
        (first, _), (start, _), (seconds, mb) = (
            measured("face/predict.py", *search, each) for each in (one, one, queries)
        )
        print(f"Embedding the gallery: {first:.0f} s.")
        print(
            f"With it saved, one query takes {start:.1f} s from the start, and each further one "
            f"{1e3 * (seconds - start) / (options.queries - 1):.2f} ms, in {mb:,.0f} MB."
        )


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
