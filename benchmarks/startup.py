"""How long a new user waits: for --help, for the demo's first step, and for --compile to pay."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from common.errors import require
from common.script import run_script
from experiments.scripts import ROOT, run

_REAL_NETWORKS = {
    "face": "--backbone mobilefacenet --batch-size 16",
    "relabel": "--model resnet18",
}


def help_seconds(task: str) -> float:
    """Of the task's slowest script."""
    seconds = []
    for name in ("train", "evaluate", "predict", "prepare", "export"):
        began = time.perf_counter()
        run(f"{task}/{name}.py", "--help")
        seconds.append(time.perf_counter() - began)
    return max(seconds)


def step_seconds(task: str, cache: Path, steps: int = 1, *flags: str) -> np.ndarray:
    """Of each of the demo's steps. The first counts from launch.sh's start."""
    flags += ("--max-steps", str(steps), "--log-every", "1", "--out", tempfile.mkdtemp(dir=cache))
    caches = dict.fromkeys(("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR"), str(cache))
    variables, began = os.environ | caches | {"PYTHON": sys.executable}, time.perf_counter()
    with subprocess.Popen(
        [ROOT / "launch.sh", task, *flags], env=variables, stderr=subprocess.PIPE, text=True
    ) as job:
        assert job.stderr is not None
        done = [time.perf_counter() for line in job.stderr if line.startswith("step ")]
    require(len(done) >= steps, f"./launch.sh {task} {' '.join(flags)} stopped. Run it to see why.")
    return np.diff([began, *done[:steps]])


def starting(task: str, cache: Path) -> str:
    (cold,), (warm,) = (step_seconds(task, cache) for _ in range(2))
    return f"--help {help_seconds(task):.1f} s, first step {cold:.1f} s, cached {warm:.1f} s"


def compiling(task: str, cache: Path) -> str:
    flags = _REAL_NETWORKS.get(task, "").split()
    step_seconds(task, cache)  # the data is drawn
    runs = [step_seconds(task, cache, 12, *flags, *more) for more in ([], ["--compile"])]
    eager, compiled = (np.median(run[4:]) for run in runs)
    wait = (runs[1] - compiled).sum() - (runs[0] - eager).sum()
    repaid = f"in {wait / (eager - compiled):,.0f} steps" if compiled < eager else "never"
    return f"{eager:.3f} s, compiled {compiled:.3f} s after {wait:.0f} s, repaid {repaid}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="time a step with and without it")
    measure = compiling if parser.parse_args().compile else starting
    for task in sorted(script.parent.name for script in ROOT.glob("*/train.py")):
        with tempfile.TemporaryDirectory() as folder:
            print(f"{task}: {measure(task, Path(folder))}", flush=True)


if __name__ == "__main__":
    run_script(main)
