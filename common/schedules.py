"""Learning rates as functions of the step number, so that a resume has no schedule to restore."""

import bisect
import math
from collections.abc import Callable, Iterable

from torch.optim import Optimizer

Schedule = Callable[[int], float]


def stepwise(peak: float, milestones: Iterable[float], factor: float = 0.1) -> Schedule:
    """Multiply the rate by `factor` from each milestone step on."""
    ordered = sorted(milestones)
    return lambda step: peak * factor ** bisect.bisect_right(ordered, step)


def cosine(peak: float, total: int, end: float = 0.0, start: int = 0) -> Schedule:
    """Half a cosine wave, from `peak` at step `start` to `end` at step `total`."""
    return lambda step: end + (peak - end) * (1 + math.cos(math.pi * _done(step, start, total))) / 2


def linear(peak: float, total: int, end: float = 0.0, start: int = 0) -> Schedule:
    """A straight line, from `peak` at step `start` to `end` at step `total`."""
    return lambda step: peak + (end - peak) * _done(step, start, total)


def exponential(peak: float, factor: float, every: int = 1) -> Schedule:
    """Multiply the rate by `factor` after each `every` steps."""
    return lambda step: peak * factor ** (step // every)


def with_warmup(schedule: Schedule, steps: int, start: float = 0.0) -> Schedule:
    """Rise linearly from the rate `start` to meet `schedule` at step `steps`."""
    rising = linear(start, steps, end=schedule(steps))
    return lambda step: rising(step) if step < steps else schedule(step)


def warmup_steps(wanted: float, total: int) -> int:
    """No more than half of a run is spent warming up."""
    return min(round(wanted), total // 2)


def build_schedule(
    name: str,
    peak: float,
    total: int,
    warmup: float = 0.0,
    start: float = 0.0,
    end: float = 0.0,
    **others: Schedule,
) -> Schedule:
    """`warmup` steps from `start`, then "cosine" or "linear" down to `end`, or one of `others`."""
    warmup = warmup_steps(warmup, total)
    falling = {shape.__name__: shape(peak, total, end, warmup) for shape in (cosine, linear)}
    return with_warmup((falling | others)[name], warmup, start)


def set_lr(optimizer: Optimizer, rate: float) -> None:
    """Set every group's rate, times the group's own `lr_scale` if it has one."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("lr_scale", 1.0)


def _done(step: int, start: int, total: int) -> float:
    return min(1.0, max(0.0, (step - start) / max(1, total - start)))
