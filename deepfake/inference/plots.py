"""The pictures: one face's verdict, the ROC curves, and what perturbations cost."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from common.formats.figures import escape_math, new_figure, save_figure
from common.metrics import Metrics
from common.scripts.plots import draw_roc

from ..metrics import Scored
from ..verdicts import Grounds
from .faces import Face
from .perturbations import KINDS, Perturbation


def draw_face(
    face: Face, title: str, path: Path, evidence: np.ndarray, grounds: Grounds | None
) -> None:
    """Its most suspicious frame with its maps, and its scores over time."""
    sighting, crop, attention = face.evidence
    is_video = len(face.sightings) > 1
    panels: dict[str, Any] = {f"frame {sighting.frame}" if is_video else "the face": None}
    peak = np.abs(evidence).max() or 1.0
    opacity = 0.85 * np.abs(evidence / peak) ** 0.7
    style = {"cmap": "bwr", "alpha": opacity, "vmin": -peak, "vmax": peak}
    panels["evidence: red is fake"] = {"X": evidence, **style}
    for number, region in enumerate([] if attention is None else attention, 1):
        panels[f"attention {number}"] = {"X": region, "cmap": "inferno", "alpha": 0.6, "vmin": 0}

    figure = new_figure(max(5.0, 1.7 * len(panels)), 3.7 if is_video else 2.2)
    verdict = f"called {face.verdict(grounds)}" if grounds else "no verdict"
    figure.suptitle(f"{escape_math(title)}: score {face.score:.3f}, {verdict}")
    heights = [5, 3] if is_video else [5]
    grid = figure.add_gridspec(len(heights), len(panels), height_ratios=heights)
    for column, (name, overlay) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[0, column])
        axes.set_axis_off()
        axes.set_title(name, fontsize="medium")
        axes.imshow(crop, extent=(0, 1, 0, 1))
        if overlay:
            axes.imshow(**overlay, extent=(0, 1, 0, 1), interpolation="bilinear")
    if is_video:
        axes = figure.add_subplot(grid[1, :])
        axes.plot(*np.transpose([(each.time, each.score) for each in face.sightings]), ".-")
        axes.plot(sighting.time, sighting.score, "o", color="C3")
        if grounds:
            axes.axhline(grounds.threshold, color="grey", linestyle=":")
        axes.set(xlabel="seconds", ylabel="P(fake)", ylim=(-0.05, 1.05))
        axes.grid(alpha=0.3)
    save_figure(figure, path)


def draw_curves(results: Mapping[str, Scored], folder: Path) -> None:
    """Write `roc.png` for videos, `frame_roc.png`, and each set's methods in `SET_methods.png`."""
    labels = ("real called fake", "fakes found")
    for level, file in (("video", "roc.png"), ("frame", "frame_roc.png")):
        curves = {name: one.roc(level) for name, one in results.items()}
        draw_roc(curves, folder / file, labels, linear=True)
    for name, scored in results.items():
        if len(scored.videos.methods) > 1:
            curves = {method: scored.roc("video", method) for method in scored.videos.methods}
            draw_roc(curves, folder / f"{name}_methods.png", labels, linear=True)


def draw_sweep(metrics: Mapping[str, Metrics], path: Path) -> None:
    """A panel for each kind of perturbation, and in it a line for each set."""
    figure = new_figure(2.3 * len(KINDS), 3.0)
    panels = figure.subplots(1, len(KINDS), sharey=True)
    for axes, (name, kind) in zip(panels, KINDS.items(), strict=True):
        prefixes = ["", *(f"{Perturbation(name, strength)}_" for strength in kind.strengths)]
        for label, figures in metrics.items():
            values = [figures[f"{prefix}video_auc"] for prefix in prefixes]
            axes.plot(values, "o-", label=escape_math(label))
        axes.axhline(0.5, color="grey", linestyle=":", label="chance")
        axes.set_xticks(range(len(prefixes)), ["none", *(f"{each:g}" for each in kind.strengths)])
        axes.set(title=name, xlabel=kind.unit)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("video AUC")
    panels[0].legend(loc="lower left")
    save_figure(figure, path)
