"""Pictures: the ROC curves, the worst pairs, and the faces found in a photo."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import UnreadableSample
from common.formats.figures import escape_math, new_figure, save_figure
from common.logs import log
from common.metrics import Roc
from common.scripts.plots import draw_roc

from ..formats.faces import Faces
from ..metrics import Comparisons

_TILES_IN_A_ROW = 6


def draw_evaluation(
    results: Mapping[str, Comparisons], folder: Path, curves: Mapping[str, Roc]
) -> None:
    """Write `roc.png`, and `worst_pairs.png` (with several sets, `NAME_worst_pairs.png`).

    `curves` are needed if `results` hold only some of the pairs.
    """
    if curves := curves or {name: result.roc for name, result in results.items() if result.roc}:
        draw_roc(curves, folder / "roc.png", ("false accept rate", "true accept rate"))
    for name, result in results.items():
        prefix = f"{name}_" if len(results) > 1 else ""
        draw_worst_pairs(result, folder / f"{prefix}worst_pairs.png")
    log.info(f"The pictures are in {folder}.")


class Tile(NamedTuple):
    """Some faces side by side."""

    faces: Sequence[tuple[Faces, int]]
    title: str
    captions: Sequence[str]


def draw_worst_pairs(result: Comparisons, path: Path) -> None:
    def tile(pair: int) -> Tile:
        both = result.pairs[pair].tolist()
        names = [Path(result.faces.name(index)).name for index in both]
        return Tile([(result.faces, i) for i in both], f"cosine {result.cosines[pair]:.2f}", names)

    by_cosine = np.argsort(result.cosines, kind="stable")
    rows = {
        "The same person, least alike": by_cosine[result.same[by_cosine]],
        "Different people, most alike": by_cosine[~result.same[by_cosine]][::-1],
    }
    draw_tiles({title: map(tile, pairs) for title, pairs in rows.items()}, path)


def draw_tiles(rows: Mapping[str, Iterable[Tile]], path: Path) -> None:
    """The first few of each row."""
    shown = {title: list(itertools.islice(row, _TILES_IN_A_ROW)) for title, row in rows.items()}
    shown = {title: tiles for title, tiles in shown.items() if tiles}
    figure = new_figure(2.1 * _TILES_IN_A_ROW, 2.0 * len(shown))
    strips = np.ravel(np.array(figure.subfigures(len(shown), 1), object))
    for strip, (title, tiles) in zip(strips, shown.items(), strict=True):
        strip.suptitle(escape_math(title), fontweight="bold")
        for column, tile in enumerate(tiles, 1):
            axes = strip.add_subplot(1, _TILES_IN_A_ROW, column, xticks=[], yticks=[])
            with contextlib.suppress(UnreadableSample):
                axes.imshow(np.hstack([faces[int(index)] for faces, index in tile.faces]))
            axes.set_title(tile.title, fontsize="medium")
            captions = [escape_math(caption[-34:]) for caption in tile.captions]
            axes.set_xlabel("\n".join(captions), fontsize="x-small")
    save_figure(figure, path)


def draw_faces(
    pixels: np.ndarray, faces: Sequence[tuple[Sequence[float], str]], path: Path
) -> None:
    """A photo, with a box (left, top, width, height) and a caption for each face."""
    from matplotlib.patches import Rectangle

    height, width = pixels.shape[:2]
    figure = new_figure(*(9 * side / max(height, width) + 0.3 for side in (width, height)))
    axes = figure.add_subplot()
    axes.imshow(pixels)
    axes.set_axis_off()
    for (left, top, across, down), caption in faces:
        axes.add_patch(Rectangle((left, top), across, down, fill=False, color="yellow", lw=2))
        label = {"facecolor": "yellow", "edgecolor": "none", "pad": 2}
        axes.text(max(0, left), max(0, top), escape_math(caption), va="bottom", bbox=label)
    save_figure(figure, path)
