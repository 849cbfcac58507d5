"""Run the benchmarks: `python benchmarks/run.py [NAME...] --json OUT`. It needs Linux."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import contextlib
import importlib
import logging
import multiprocessing
import resource
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tyro.conf import Positional

from common.cluster import DeviceName
from common.config import parse_flags
from common.distributed import pick_device
from common.errors import require, suggest
from common.files import write_json
from common.logs import log
from common.options import CompileMode, PrecisionName
from common.runtime.devices import keeping_freed_memory
from common.script import run_script

from .measure import Case, measure
from .steps import StepCase

Builder = Callable[[torch.device, Path], Case | StepCase]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Compare our code with plain baselines. A ratio above 1 means that ours is faster."""

    names: Positional[tuple[str, ...]] = ()
    """The cases to run. By default all that use the device."""
    json: Path | None = None
    """Write the rows to this file."""
    device: DeviceName = "auto"
    """Where to compute. auto takes a GPU if there is one."""
    precision: PrecisionName | None = None
    """train.py's flag, for both sides of the whole steps. By default the recipe's."""
    compile: bool = False
    """train.py's flag, for both sides of the whole steps."""
    compile_mode: CompileMode = "default"
    """train.py's flag, for both sides of the whole steps."""
    fair: bool = True
    """With --no-fair, the whole steps' baselines run as the papers' code does: eager float32."""
    authors: bool = False
    """Time the whole steps that way too, beside the fair baselines."""
    memory_gb: float = 14
    """On a CPU, a case fails if one of its processes asks for more."""


def find_cases(*lists: str) -> dict[str, Builder]:
    """Each `*_cases.py` lists functions from a device and a scratch folder to a case."""
    files = sorted(Path(__file__).parent.glob("*_cases.py"))
    modules = [importlib.import_module(f"benchmarks.{file.stem}") for file in files]
    found = [build for module in modules for name in lists for build in getattr(module, name, [])]
    return {build.__name__: build for build in found}


def run_case(build: Builder, device: torch.device, options: Options) -> dict[str, Any]:
    if device.type == "cpu":  # CUDA reserves far more addresses than it uses
        limits = [
            n for n in resource.getrlimit(resource.RLIMIT_DATA) if n != resource.RLIM_INFINITY
        ]
        resource.setrlimit(
            resource.RLIMIT_DATA, (min([int(options.memory_gb * 1e9), *limits]),) * 2
        )
    log.setLevel(logging.ERROR)
    torch.manual_seed(0)
    row: dict[str, Any] = {"name": build.__name__, "device": device.type}
    with tempfile.TemporaryDirectory() as scratch:
        case = build(device, Path(scratch))
        if isinstance(case, StepCase):
            flags = ["--precision", options.precision] if options.precision else []
            flags += ["--compile", "--compile-mode", options.compile_mode] * options.compile
            row |= {"flags": flags, "fair": options.fair}
            case = case.start(device, Path(scratch), flags, options.fair, options.authors)
        with keeping_freed_memory() if case.keeps_memory else contextlib.nullcontext():
            return row | measure(case, device)


def main(options: Options) -> None:
    device, cpu_only = pick_device(options.device), find_cases("CPU_CASES")
    known = find_cases("CASES", "CPU_CASES")
    for name in options.names:
        require(name in known, f"No case {name}.{suggest(name, known)} Known: {', '.join(known)}.")
    usual = [name for name in known if device.type == "cpu" or name not in cpu_only]
    print(f"{'':24}{'baseline s':>17}{'ours s':>17}{'ratio':>8}{'first s':>9}{'MB':>8}{'ours':>7}")
    rows, failed = [], []
    for name in options.names or usual:
        where = torch.device("cpu") if name in cpu_only else device
        # A process for each case, so that none inherits another's memory or threads.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                rows.append(process.submit(run_case, known[name], where, options).result())
            except ModuleNotFoundError as error:
                advice = f"{name} needs {error.name}: pip install -r benchmarks/requirements.txt"
                require(not options.names, advice)
                log.warning(advice)
                continue
            except Exception:  # the others are still worth their time
                traceback.print_exc()
                failed.append(name)
                continue
        print(format_row(rows[-1]), flush=True)
        if options.json:
            write_json(options.json, rows)
    require(not failed, f"{', '.join(failed)} failed. See above.")


def format_row(row: dict[str, Any]) -> str:
    times = "".join(
        f"{row[f'{side}_s']:11.4f} ±{row[f'{side}_spread'] / 2:4.0%}"
        for side in ("baseline", "ours")
    )
    return (
        f"{row['name']:24}{times}{row['ratio']:8.2f}{row['ours_first_s']:9.1f}"
        f"{row['baseline_mb']:8.0f}{row['ours_mb']:7.0f}"
    )


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
