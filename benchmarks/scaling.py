"""Does a long run leak memory, and how do the scripts grow with the data? It needs Linux."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import importlib
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from common.config import parse_flags
from common.errors import require
from common.runtime.history import read_history
from common.script import run_script
from experiments.scripts import ROOT

from .growth import SIZES, measure_growth
from .measure import private_mb

NAMED_AT_DEPTH = {"face": 0, "relabel": 1, "htr": 0, "deepfake": 1, "video_ssl": 3}
"""Where a demo's paths name a person, an image or a video: what more data has more of."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Measure each demo's memory over a long run, and its scripts at ten times the data."""

    tasks: Positional[tuple[str, ...]] = tuple(NAMED_AT_DEPTH)
    """By default all."""
    parts: tuple[Literal["list", "prepare", "predict", "train"], ...] = (
        "list",
        "prepare",
        "predict",
        "train",
    )
    """What to measure."""
    steps: int = 2000
    """The length of the long run."""
    files: int = 10_000
    """About this many files make the smaller data set."""


def start_training(task: str, out: Path, *flags: object) -> subprocess.Popen[bytes]:
    options = ["--out", out, "--batch-size", 6, *flags]
    command = [sys.executable, ROOT / task / "train.py", *options]
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(list(map(str, command)), env=variables, stderr=subprocess.DEVNULL)


def memory_early_and_late(task: str, out: Path, steps: int) -> tuple[float, float]:
    """The medians over the second fifth of a run and over the last, with validation and saving."""
    every = ["--log-every", 10, "--checkpoint-every", 50, "--validate-every", steps // 5 - 1]
    fifths: list[list[float]] = [[] for _ in range(6)]
    with start_training(task, out, "--steps", steps, "--workers", 1, *every) as process:
        while process.poll() is None:
            step = max((row["step"] for row in read_history(out / "metrics.jsonl")), default=0)
            fifths[5 * step // steps].append(private_mb(process.pid))
            time.sleep(0.5)
    require(not process.returncode, f"{task} failed: {(out / 'log.txt').read_text()[-500:]}")
    return statistics.median(fifths[1]), statistics.median(fifths[4])


def multiply(data: Path, depth: int, copies: int, out: Path) -> None:
    shutil.copytree(data, out)
    for file in [path for path in out.rglob("*") if path.is_file()]:
        parts = file.relative_to(out).parts
        for copy in range(1, copies) if depth < len(parts) else ():
            link = out.joinpath(*parts[:depth], f"{copy}x{parts[depth]}", *parts[depth + 1 :])
            link.parent.mkdir(exist_ok=True)
            link.hardlink_to(file)


def first_step(task: str, data: Path, out: Path) -> tuple[float, float]:
    """The seconds and the peak MB of a run that stops after one step."""
    began = time.perf_counter()
    process = start_training(task, out, "--data", data, "--max-steps", 1)
    _, status, usage = os.wait4(process.pid, 0)
    require(not status, f"{task} failed: {(out / 'log.txt').read_text()[-500:]}")
    return time.perf_counter() - began, usage.ru_maxrss * 1024e-6


def main(options: Options) -> None:
    for task in options.tasks:
        require(task in NAMED_AT_DEPTH, f"No task {task}. Known: {', '.join(NAMED_AT_DEPTH)}.")
        for work in (part for part in options.parts if part != "train"):
            (seconds, megabytes), (more_seconds, more_megabytes) = measure_growth(task, work)
            print(
                f"{task:10} {work:8} {SIZES[work][task]:7,} files and ten times as many: "
                f"{seconds:.2f} to {more_seconds:.2f} s ({more_seconds / seconds:.1f}), "
                f"{megabytes:.0f} to {more_megabytes:.0f} MB",
                flush=True,
            )
        if "train" not in options.parts:
            continue
        data = importlib.import_module(f"{task}.demo").demo_data()["data"]
        copies = math.ceil(options.files / sum(path.is_file() for path in data.rglob("*")))
        with tempfile.TemporaryDirectory() as folder:
            scratch, starts = Path(folder), []
            for times in (1, 10):
                multiply(data, NAMED_AT_DEPTH[task], times * copies, scratch / f"data{times}")
                starts.append(first_step(task, scratch / f"data{times}", scratch / f"run{times}"))
            early, late = memory_early_and_late(task, scratch / "long", options.steps)
        (seconds, megabytes), (more_seconds, more_megabytes) = starts
        print(
            f"{task:10} long run: {early:.0f} to {late:.0f} MB ({late / early:.2f})   ten times "
            f"the data: {seconds:.1f} to {more_seconds:.1f} s ({more_seconds / seconds:.2f}), "
            f"{megabytes:.0f} to {more_megabytes:.0f} MB ({more_megabytes / megabytes:.2f})",
            flush=True,
        )


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
