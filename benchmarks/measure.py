"""Timing two ways of doing one thing, and measuring the memory that each needs."""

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


def measure(case: Case, device: torch.device) -> dict[str, float]:
    """Check the results, which also warms up; then alternate the sides and take the medians."""
    case.check(case.baseline(), case.ours())
    sides = {"baseline": case.baseline, "ours": case.ours}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(case.repeats):
        for name, side in sides.items():
            case.settle()
            seconds[name].append(_time(side, device))
    row = {f"{name}_s": statistics.median(times) for name, times in seconds.items()}
    row["ratio"] = row["baseline_s"] / row["ours_s"]
    row |= {f"{name}_mb": _peak_mb(side, case, device) for name, side in sides.items()}
    case.settle()
    return row


def _time(side: Callable[[], Any], device: torch.device) -> float:
    _synchronize(device)
    began = time.perf_counter()
    side()
    _synchronize(device)
    return time.perf_counter() - began


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _peak_mb(side: Callable[[], Any], case: Case, device: torch.device) -> float:
    """The most memory in use during one call, beyond what was in use before it."""
    case.settle()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        side()
        return (torch.cuda.max_memory_allocated() - allocated) / 1e6
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident = process_mb("VmRSS")
    result = side()
    return process_mb("VmHWM") - resident + case.other_processes_mb(result)


def process_mb(field: str, file: str = "status") -> float:
    """One of Linux's memory figures for this process."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self", file).read_text())[0]) * 1024e-6
