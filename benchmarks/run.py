"""Run the benchmarks: `python benchmarks/run.py [NAME...] --json OUT`. It needs Linux."""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

import importlib
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from tyro.conf import Positional

from common.distributed import pick_device
from common.errors import require, suggest
from common.files import write_json
from common.flags import parse_flags
from common.options import DeviceName
from common.script import run_script

from .measure import Case, measure


@dataclass(frozen=True, kw_only=True)
class Options:
    """Compare our code with plain baselines. A ratio above 1 means that ours is faster."""

    names: Positional[tuple[str, ...]] = ()
    """The cases to run. By default all."""
    json: Path | None = None
    """Write the rows to this file."""
    device: DeviceName = "auto"
    """Where to compute. auto takes a GPU if there is one."""


def all_cases() -> dict[str, Callable[[torch.device, Path], Case]]:
    """Each `TASK_cases.py` lists functions from a device and a scratch folder to a case."""
    files = sorted(Path(__file__).parent.glob("*_cases.py"))
    modules = [importlib.import_module(f"benchmarks.{file.stem}") for file in files]
    return {build.__name__: build for module in modules for build in module.CASES}


def run_case(name: str, device_name: DeviceName) -> dict[str, Any]:
    device = pick_device(device_name)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        case = all_cases()[name](device, Path(scratch))
        return {"name": name, "device": device.type, **measure(case, device)}


def main(options: Options) -> None:
    known = list(all_cases())
    for name in options.names:
        require(name in known, f"No case {name}.{suggest(name, known)} Known: {', '.join(known)}.")
    pick_device(options.device)
    print(f"{'':24}{'baseline s':>12}{'ours s':>10}{'ratio':>8}{'baseline MB':>13}{'ours MB':>9}")
    rows = []
    for name in options.names or known:
        # A process for each case, so that none inherits another's memory or threads.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(row := process.submit(run_case, name, options.device).result())
        print(
            f"{name:24}{row['baseline_s']:12.4f}{row['ours_s']:10.4f}{row['ratio']:8.2f}"
            f"{row['baseline_mb']:13.0f}{row['ours_mb']:9.0f}",
            flush=True,
        )
        if options.json:
            write_json(options.json, rows)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
