"""The plots that several tasks draw."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..formats.figures import escape_math, new_figure, save_figure
from ..metrics import Roc


def draw_roc(
    curves: Mapping[str, Roc],
    path: Path,
    labels: tuple[str, str] = ("false positive rate", "true positive rate"),
    linear: bool = False,
) -> None:
    """Draw curves beside chance's diagonal if `linear`, and else over a logarithmic false rate."""
    figure = new_figure(5.5, 4.2)
    axes = figure.add_subplot()
    for name, roc in curves.items():
        label = f"{escape_math(name)} (AUC {roc.auc():.4f})"
        if linear:
            axes.plot(roc.false_rate, roc.true_rate, label=label)
            continue
        finest = roc.false_rate[roc.false_rate > 0][0]
        rates = np.geomspace(min(finest, 0.1), 1, 1000)
        reached = [roc.true_rate_at(rate) for rate in rates]
        axes.step(rates, reached, where="post", label=label)
    if linear:
        axes.plot((0, 1), (0, 1), ":", color="grey", label="chance")
    axes.set(
        xscale="linear" if linear else "log", xlabel=labels[0], ylabel=labels[1], ylim=(None, 1.01)
    )
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    save_figure(figure, path)
