"""Timing two ways of doing one thing, and measuring the memory that each needs."""

import contextlib
import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Case:
    baseline: Callable[[], Any]
    ours: Callable[[], Any]
    check: Callable[[Any, Any], None]
    """Given the baseline's result and ours, raises unless they agree."""
    repeats: int = 5
    other_processes_mb: Callable[[Any], float] = lambda result: 0.0
    """Memory that a side's child processes took, read from its result."""
    settle: Callable[[], Any] = lambda: None
    """Waits, outside the timing, for work that a side left in the background."""
    peaks_mb: Callable[[], tuple[float, float]] | None = None
    """Both sides' memory, if they keep track of it themselves. Else each is called once more."""
    keeps_memory: bool = False
    """Both sides keep their freed memory, as a run on a CPU does. Else neither does."""
    authors: Callable[[], Any] | None = None
    """A second baseline, which is only timed."""


def measure(case: Case, device: torch.device) -> dict[str, float]:
    """Check the first results, and then alternate the sides.

    The first calls warm up and compile, so their times are kept apart from the medians.
    """
    sides, row, results = {"baseline": case.baseline, "ours": case.ours}, {}, []
    for name, side in sides.items():
        row[f"{name}_first_s"], result = _time(side, device)
        results.append(result)
    case.check(*results)
    del results, result

    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(case.repeats):
        for name, side in sides.items():
            case.settle()
            seconds[name].append(_time(side, device)[0])
    for name, times in seconds.items():
        row[f"{name}_s"] = statistics.median(times)
        row[f"{name}_spread"] = (max(times) - min(times)) / row[f"{name}_s"]
    row["ratio"] = row["baseline_s"] / row["ours_s"]

    peaks = (
        case.peaks_mb() if case.peaks_mb else [_peak_mb(s, case, device) for s in sides.values()]
    )
    case.settle()
    if case.authors:  # last, so that its memory counts for neither side
        case.authors()
        times = [_time(case.authors, device)[0] for _ in range(case.repeats)]
        row["authors_s"] = statistics.median(times)
    return row | dict(zip(("baseline_mb", "ours_mb"), peaks, strict=True))


def _time(side: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    synchronize(device)
    began = time.perf_counter()
    result = side()
    synchronize(device)
    return time.perf_counter() - began, result


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _peak_mb(side: Callable[[], Any], case: Case, device: torch.device) -> float:
    case.settle()
    peak_mb = watch_memory(device)
    elsewhere = case.other_processes_mb(side())
    return peak_mb() + elsewhere


def watch_memory(device: torch.device) -> Callable[[], float]:
    """A function that tells the most memory in use from now on, beyond what is in use now."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        return lambda: (torch.cuda.max_memory_allocated() - allocated) / 1e6
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident = process_mb("VmRSS")
    return lambda: process_mb("VmHWM") - resident


def process_mb(field: str, file: str = "status", process: int | str = "self") -> float:
    """One of Linux's memory figures for a process."""
    figures = Path("/proc", str(process), file).read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", figures)[0]) * 1024e-6


def children(process: int) -> list[int]:
    with contextlib.suppress(OSError):  # it has just ended
        lists = Path(f"/proc/{process}/task").glob("*/children")
        return [int(child) for each in lists for child in each.read_text().split()]
    return []


def private_mb(process: int) -> float:
    """Of a process and all below it. Shared pages count once, and the files' cache not at all."""
    with contextlib.suppress(OSError, IndexError):
        own = process_mb("Pss_Anon", "smaps_rollup", process)
        return own + sum(map(private_mb, children(process)))
    return 0.0
