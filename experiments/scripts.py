"""Starting the product's own scripts, as a user would, and printing what they measure."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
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


def evaluate(
    task: str, checkpoint: object, data: Path, *flags: object, threads: int = 1
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        flags = (
            "--checkpoint",
            checkpoint,
            "--data",
            data,
            "--json",
            f"{scratch}/all.json",
            *flags,
        )
        run(f"{task}/evaluate.py", *flags, threads=threads)
        return json.loads(Path(scratch, "all.json").read_bytes())


def print_table(title: str, rows: Mapping[str, Sequence[Mapping[str, float]]], out: Path) -> None:
    """As docs/results.md has it. A row with several runs gets their mean and standard deviation."""

    def cell(values: list[float]) -> str:
        if len(values) > 1:
            return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"
        return "".join(
            f"{value:,}" if isinstance(value, int) else f"{value:.3f}" for value in values
        )

    write_json(out, rows)
    names = list(dict.fromkeys(name for runs in rows.values() for run in runs for name in run))
    print(f"\n| {' | '.join([title, *names])} |\n{'|---' * (1 + len(names))}|")
    for kind, runs in rows.items():
        cells = (cell([run[name] for run in runs if name in run]) for name in names)
        print(f"| {' | '.join([kind, *cells])} |", flush=True)
