"""Naming, joining and printing the metrics of one or several evaluation sets."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from .errors import UserError
from .files import write_json
from .outputs import is_standard_output, require_finite_results, written_through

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


def format_table(results: Mapping[str, Metrics]) -> str:
    """A row for each metric and a column for each set."""
    keys = dict.fromkeys(key for one in results.values() for key in one)
    rows = [["", *results]] + [
        [key, *(format_number(one[key]) if key in one else "-" for one in results.values())]
        for key in keys
    ]
    return format_columns(rows)


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def publish(
    results: Mapping[str, Metrics],
    json_path: Path | None,
    details: Mapping[str, Metrics] | None = None,
    table: str | None = None,
) -> None:
    """Print one set as JSON, or several as a table, and write the flat JSON file if asked.

    Only the file gets the sets' `details`. A `table` is printed in place of the results.
    """
    require_finite_results(joined := join_sets(results))
    if not is_standard_output(json_path):
        print(
            table or (format_table(results) if len(results) > 1 else json.dumps(joined, indent=2))
        )
    if json_path:
        whole = {name: one | (details or {}).get(name, {}) for name, one in results.items()}
        with written_through(json_path) as target:
            write_json(target, join_sets(whole))
