"""Contact sheets of nearest videos, and the recalls."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.formats.figures import escape_math, new_figure, save_figure
from common.formats.videos import Video
from common.metrics import Metrics

from ..metrics import RECALL_AT, Features, nearest

_FRAMES, _SIDE, _MOST_QUERIES = 3, 96, 8


class Tile(NamedTuple):
    path: Path | None
    """None shows only the caption."""
    caption: str
    color: str = "black"
    seconds: tuple[float, float] | None = None
    """The part of the video that is shown."""


def draw_contact_sheet(rows: Sequence[Sequence[Tile]], path: Path) -> None:
    """A row for each query: the video itself, then its neighbours, three frames each."""
    columns = max(map(len, rows))
    figure = new_figure(2.4 * columns, 1.25 * len(rows))
    for row, tiles in enumerate(rows):
        for column, tile in enumerate(tiles):
            axes = figure.add_subplot(len(rows), columns, row * columns + column + 1)
            axes.set_axis_off()
            if not tile.path:
                words = escape_math(textwrap.fill(tile.caption, 28))
                axes.text(0.5, 0.5, words, fontsize=9, weight="bold", ha="center", va="center")
                continue
            axes.imshow(_strip(tile.path, tile.seconds))
            name = tile.path.name if len(tile.path.name) <= 32 else f"…{tile.path.name[-31:]}"
            weight = "normal" if column else "bold"
            axes.set_title(
                escape_math(f"{name}\n{tile.caption}"), fontsize=8, color=tile.color, weight=weight
            )
    save_figure(figure, path)


def _strip(path: Path, seconds: tuple[float, float] | None) -> np.ndarray:
    video = Video(path, _SIDE)
    first, end = (
        np.searchsorted(video.times(), np.subtract(seconds, 1e-3)) if seconds else (0, len(video))
    )
    frames = video.read(np.linspace(first, min(end, len(video)) - 1, _FRAMES + 2)[1:-1].round())
    top, left = ((side - _SIDE) // 2 for side in frames.shape[1:3])
    squares = frames[:, top : top + _SIDE, left : left + _SIDE]
    return np.hstack(list(np.pad(squares, ((0, 0), (0, 0), (1, 1), (0, 0)), constant_values=255)))


def draw_neighbours(queries: Features, gallery: Features, path: Path) -> None:
    """Some evenly spaced queries. A neighbour of another class has a red caption."""
    total = len(queries.videos)
    chosen = np.linspace(0, total - 1, min(total, _MOST_QUERIES)).round().astype(int)
    shown, searched = queries.videos.subset(chosen), gallery.videos
    sources = (shown.sources(), searched.sources())
    cosines, found = nearest(queries.unit()[chosen], gallery.unit(), 4, sources)
    rows = []
    for index in range(len(shown)):
        rows.append([Tile(shown.path(index), wanted := shown.class_of(index))])
        for cosine, other in zip(cosines[index].tolist(), found[index].tolist(), strict=True):
            if np.isfinite(cosine):
                label = searched.class_of(other)
                color = "black" if label.lower() == wanted.lower() else "firebrick"
                rows[-1].append(Tile(searched.path(other), f"{label} {cosine:.3f}", color))
    draw_contact_sheet(rows, path)


def draw_recalls(results: Mapping[str, Metrics], path: Path) -> None:
    lines = {
        f"{name} {prefix.rstrip('_')}": [metrics[f"{prefix}recall_at_{k}"] for k in RECALL_AT]
        for name, metrics in results.items()
        for prefix in (k.removesuffix("recall_at_1") for k in metrics if k.endswith("recall_at_1"))
    }
    if lines:
        figure = new_figure(5, 3.6)
        axes = figure.add_subplot(xscale="log", xlabel="k", ylabel="recall at k", ylim=(0, 1.02))
        for label, values in lines.items():
            axes.plot(RECALL_AT, values, marker="o", label=escape_math(label))
        axes.set_xticks(RECALL_AT, map(str, RECALL_AT))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
        save_figure(figure, path)
