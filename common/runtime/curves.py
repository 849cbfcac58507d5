"""Drawing learning curves."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..formats.figures import escape_math, new_figure, save_figure

_NOT_CURVES = {"step", "epoch", "split", "count", "skipped"}
_COLUMNS = 4

Rows = Iterable[Mapping[str, Any]]
Line = dict[int, list[float]]
"""For each step, the values of the runs that logged it."""


def draw_curves(groups: Mapping[str, Sequence[Rows]], path: Path) -> None:
    """A panel for each training and each validation metric, with a line for each group and set.

    A group of several runs' histories is drawn as their mean, in a band of one deviation.
    """
    panels = _sort_into_panels(groups)
    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    columns = max(1, min(_COLUMNS, len(panels)))
    figure_rows = max(1, math.ceil(len(panels) / columns))
    figure = new_figure(3.2 * columns, 2.4 * figure_rows + 0.3 * any(labels))
    legend: dict[str, Any] = {}
    for number, ((split, metric), lines) in enumerate(panels.items()):
        axes = figure.add_subplot(figure_rows, columns, number + 1)
        for label, line in lines.items():
            steps = sorted(line)
            mean = np.array([np.mean(line[step]) for step in steps])
            deviation = np.array([np.std(line[step], ddof=len(line[step]) > 1) for step in steps])
            color = f"C{labels.index(label) if any(labels) else int(split != 'train')}"
            (drawn,) = axes.plot(steps, mean, color=color, marker="." if len(steps) < 40 else None)
            axes.fill_between(
                steps, mean - deviation, mean + deviation, color=color, alpha=0.2, lw=0
            )
            legend |= {escape_math(label): drawn} if label else {}
        axes.set(title=f"{split} {escape_math(metric)}", xlabel="step")
        axes.locator_params(axis="x", nbins=4, integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
    if legend:
        figure.legend(
            list(legend.values()), list(legend), loc="outside lower center", ncols=columns
        )
    if not panels:
        figure.text(0.5, 0.5, "No step has been logged yet.", ha="center")
    save_figure(figure, path)


def _sort_into_panels(
    groups: Mapping[str, Sequence[Rows]],
) -> dict[tuple[str, str], dict[str, Line]]:
    panels: dict[tuple[str, str], dict[str, Line]] = defaultdict(dict)
    named = [(name, row) for name, runs in groups.items() for rows in runs for row in rows]
    for name, row in sorted(named, key=lambda each: each[1]["split"]):
        for key, value in row.items():
            set_name, _, metric = key.rpartition("/")
            if metric not in _NOT_CURVES and value is not None:
                label = ": ".join(filter(None, (name, set_name)))
                line = panels[row["split"], metric].setdefault(label, {})
                line.setdefault(row["step"], []).append(value)
    return panels
