"""How long a new user waits: for --help, and from launch.sh to the demo's first step."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common.errors import require
from common.script import run_script
from experiments.scripts import ROOT, run


def help_seconds(task: str) -> float:
    """Of the task's slowest script."""
    seconds = []
    for name in ("train", "evaluate", "predict", "prepare", "export"):
        began = time.perf_counter()
        run(f"{task}/{name}.py", "--help")
        seconds.append(time.perf_counter() - began)
    return max(seconds)


def first_step_seconds(task: str, cache: Path, out: Path) -> float:
    flags = [task, "--max-steps", "1", "--out", str(out)]
    variables = os.environ | {"PYTHON": sys.executable, "XDG_CACHE_HOME": str(cache)}
    began = time.perf_counter()
    with subprocess.Popen(
        [ROOT / "launch.sh", *flags], env=variables, stderr=subprocess.PIPE
    ) as job:
        assert job.stderr is not None
        done = [time.perf_counter() for line in job.stderr if line.startswith(b"step 1/")]
    require(done, f"./launch.sh {task} took no step. Run it to see why.")
    return done[0] - began


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{'seconds':12}{'--help':>8}{'first step':>12}{'with cached data':>18}")
    for task in sorted(script.parent.name for script in ROOT.glob("*/train.py")):
        with tempfile.TemporaryDirectory() as folder:
            cold, warm = (first_step_seconds(task, Path(folder), Path(folder, n)) for n in "ab")
        print(f"{task:12}{help_seconds(task):8.1f}{cold:12.1f}{warm:18.1f}", flush=True)


if __name__ == "__main__":
    run_script(main)
