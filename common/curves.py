"""Drawing a run's learning curves."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .figures import literal, new_figure, save_figure

_NOT_CURVES = {"step", "epoch", "split", "count", "skipped"}
_COLUMNS = 4


def draw_curves(rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    """A panel for each training and each validation metric, with a line for each set."""
    panels: dict[tuple[str, str], dict[str, list[tuple[int, float]]]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: row["split"]):
        for key, value in row.items():
            set_name, _, metric = key.rpartition("/")
            if metric not in _NOT_CURVES and value is not None:
                panels[row["split"], metric].setdefault(set_name, []).append((row["step"], value))

    columns = max(1, min(_COLUMNS, len(panels)))
    figure_rows = max(1, math.ceil(len(panels) / columns))
    figure = new_figure(3.2 * columns, 2.4 * figure_rows)
    for number, ((split, metric), lines) in enumerate(panels.items()):
        axes = figure.add_subplot(figure_rows, columns, number + 1)
        for set_name, points in lines.items():
            axes.plot(
                *zip(*points, strict=True),
                label=literal(set_name),
                color=None if set_name else "C0" if split == "train" else "C1",
                marker="." if len(points) < 40 else None,
            )
        axes.set(title=f"{split} {metric}", xlabel="step")
        axes.locator_params(axis="x", nbins=4, integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        if any(lines):
            axes.legend(fontsize="small")
    if not panels:
        figure.text(0.5, 0.5, "No step has been logged yet.", ha="center")
    save_figure(figure, path)
