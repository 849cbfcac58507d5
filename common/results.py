"""Naming, joining and formatting the metrics of one or several evaluation sets."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from .errors import UserError

Metrics = dict[str, float]


def name_sets(paths: Sequence[Path]) -> dict[str, Path]:
    """Give each set a short name: its stem, with as many parent folders as tell it apart."""
    absolute = [path.absolute() for path in paths]
    for depth in range(1, max((len(path.parts) for path in absolute), default=1) + 1):
        for last in ("stem", "name"):
            names = ["_".join([*p.parts[-depth:-1], getattr(p, last)]) for p in absolute]
            if len(set(names)) == len(names):
                return dict(zip(names, paths, strict=True))
    repeated = next(path for path in absolute if absolute.count(path) > 1)
    raise UserError(f"{repeated} is given twice. Name each set once.")


def join_sets(results: Mapping[str, Metrics]) -> Metrics:
    """One flat dictionary. With several sets, keys start with `NAME/`."""
    if len(results) == 1:
        return dict(*results.values())
    return {f"{name}/{key}": value for name, one in results.items() for key, value in one.items()}


def mean_over_sets(metrics: Mapping[str, float], name: str) -> float | None:
    """The metric `name` or `SET/name` of joined results; None if no set has it."""
    bare_name = name.rpartition("/")[2]
    for key in (name, bare_name):
        if key in metrics:
            return metrics[key]
    values = [value for key, value in metrics.items() if key.endswith(f"/{name}")]
    return sum(values) / len(values) if values else None


def format_number(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4f}" if value == 0 or 1e-2 <= abs(value) < 1e5 else f"{value:.2e}"


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {format_number(value)}" for name, value in metrics.items())
