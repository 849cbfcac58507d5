"""The picture of one face's verdict: where the network looked, and its scores over time."""

from pathlib import Path

import numpy as np

from common.formats.figures import escape_math, new_figure, save_figure

from .verdicts import Face


def draw_face(face: Face, title: str, path: Path) -> None:
    sighting, crop, attention = face.evidence
    maps = [] if attention is None else list(attention)
    is_video = len(face.sightings) > 1
    figure = new_figure(max(5.0, 1.7 * (1 + len(maps))), 3.7 if is_video else 2.2)
    figure.suptitle(f"{escape_math(title)}: {face.score:.1%} fake")
    grid = figure.add_gridspec(1 + is_video, 1 + len(maps), height_ratios=[5, 3][: 1 + is_video])
    for column, region in enumerate([None, *maps]):
        axes = figure.add_subplot(grid[0, column])
        axes.set_axis_off()
        axes.imshow(crop, extent=(0, 1, 0, 1))
        if region is None:
            axes.set_title(f"frame {sighting.frame}" if is_video else "the face", fontsize="medium")
        else:
            style = {"cmap": "inferno", "alpha": 0.6, "interpolation": "bilinear", "vmin": 0}
            axes.imshow(region, extent=(0, 1, 0, 1), **style)  # type: ignore[arg-type]
            axes.set_title(f"attention {column}", fontsize="medium")
    if is_video:
        axes = figure.add_subplot(grid[1, :])
        axes.plot(*np.transpose([(each.time, each.score) for each in face.sightings]), ".-")
        axes.plot(sighting.time, sighting.score, "o", color="C3")
        axes.set(xlabel="seconds", ylabel="P(fake)", ylim=(-0.05, 1.05))
        axes.grid(alpha=0.3)
    save_figure(figure, path)
