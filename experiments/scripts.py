"""Starting the product's own scripts, as a user would."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from common.cluster import cores_per_rank
from common.errors import require
from common.files import write_json

ROOT = Path(__file__).resolve().parents[1]
Result = TypeVar("Result")


def run(script: str, *flags: object, threads: int = 1) -> str:
    """Returns all that it has printed."""
    command = [sys.executable, str(ROOT / script), *map(str, flags)]
    variables = os.environ | {"OMP_NUM_THREADS": str(threads)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    require(not done.returncode, f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def over_seeds(
    measure: Callable[[str, int], Result], kinds: Iterable[str], seeds: int, least: int = 2
) -> dict[str, list[Result]]:
    """Measure each kind with each seed, one on each core. A spread needs two."""
    require(seeds >= least, f"--seeds must be at least {least}.")
    with ThreadPoolExecutor(cores_per_rank()) as pool:
        runs = {kind: [pool.submit(measure, kind, n) for n in range(seeds)] for kind in kinds}
    return {kind: [each.result() for each in futures] for kind, futures in runs.items()}


def print_mean(kind: str, metric: str, values: list[float]) -> None:
    print(f"{kind}: {metric} {statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}")


def compare_over_seeds(
    metric: str, measure: Callable[[str, int], float], kinds: Iterable[str], seeds: int, out: Path
) -> None:
    result = over_seeds(measure, kinds, seeds)
    for kind, values in result.items():
        print_mean(kind, metric, values)
    write_json(out, result)
