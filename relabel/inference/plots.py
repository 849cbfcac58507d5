"""Pictures: an image with its label map and pooled crops, suspects, and classes' accuracies."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.errors import UnreadableSample
from common.formats.figures import escape_math, new_figure, save_figure
from common.formats.images import StoredImage

from ..formats.classes import readable
from ..label_pooling import pool_labels

_CROPS = {
    "top left": (0.0, 0.0, 0.5, 0.5),
    "top right": (0.5, 0.0, 1.0, 0.5),
    "bottom left": (0.0, 0.5, 0.5, 1.0),
    "bottom right": (0.5, 0.5, 1.0, 1.0),
}
_MOST_COLOURS, _MOST_BARS, _SHEET_COLUMNS = 6, 30, 8


def draw_label_map(
    image: Image.Image,
    maps: Tensor,
    classes: Sequence[str],
    path: Path,
    prediction: Sequence[tuple[str, float]],
) -> None:
    """The image, the best class at each location of its map (2, k, H, W), and four crops.

    Below the image stands `prediction`, if there is one, and otherwise its whole map's label.
    """
    from matplotlib.colors import to_rgb
    from matplotlib.patches import Patch

    image = image.copy()
    image.thumbnail((512, 512))
    boxes = torch.tensor([(0.0, 0.0, 1.0, 1.0), *_CROPS.values()])
    targets = pool_labels(maps.expand(len(boxes), *maps.shape), boxes, len(classes))
    figure = new_figure(13.2, 3.1)
    whole, located, *cropped = figure.subplots(1, 2 + len(_CROPS))

    titles = ["whole image", *_CROPS]
    for axes, title, box, target in zip([whole, *cropped], titles, boxes, targets, strict=True):
        left, top, right, bottom = box.numpy() * (image.size * 2)
        axes.imshow(image)
        axes.set(xlim=(left - 0.5, right - 0.5), ylim=(bottom - 0.5, top - 0.5), title=title)
        shares, best = target.topk(min(3, len(classes)))
        ranked = [(classes[index], float(share)) for index, share in zip(best, shares, strict=True)]
        if prediction and axes is whole:
            ranked = list(prediction[:3])
            axes.set_title("prediction")
        axes.set_xlabel("\n".join(f"{escape_math(readable(n)[:22])} {s:.3f}" for n, s in ranked))

    strength, place = maps[0].clamp_min(0).max(0)
    winners = maps[1].gather(0, place[None])[0].long()
    weights = torch.bincount(winners.flatten(), strength.flatten().square())
    overlay, legend = np.zeros((*winners.shape, 4)), []
    for number, index in enumerate(weights.argsort(descending=True)[:_MOST_COLOURS].tolist()):
        if weights[index] > 0.02 * weights.max():
            overlay[winners.numpy() == index] = (*to_rgb(f"C{number}"), 0.85)
            legend.append(
                Patch(color=f"C{number}", label=escape_math(readable(classes[index])[:12]))
            )
    overlay[..., 3] *= (strength / strength.max().clamp_min(1e-6)).sqrt().numpy()
    located.imshow(image.convert("L"), cmap="gray")
    located.imshow(overlay, extent=(-0.5, image.width - 0.5, image.height - 0.5, -0.5))
    located.set_title("label map")
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": 2, "frameon": False}
    located.legend(handles=legend, fontsize="small", handlelength=1, columnspacing=0.6, **below)
    for axes in figure.axes:
        axes.set(xticks=[], yticks=[])
    save_figure(figure, path)


class Suspect(NamedTuple):
    file: str
    folder_class: str
    folder_probability: float
    map_class: str
    map_probability: float


def draw_suspects(suspects: Sequence[Suspect], root: Path, path: Path) -> None:
    """Each image, with its label and the teacher's. Without suspects there is no sheet."""
    if not suspects:
        path.unlink(missing_ok=True)
        return
    columns = min(len(suspects), _SHEET_COLUMNS)
    rows = -(-len(suspects) // columns)
    figure = new_figure(1.9 * columns, 2.45 * rows)
    for place, suspect in enumerate(suspects, 1):
        axes = figure.add_subplot(rows, columns, place, xticks=[], yticks=[])
        with contextlib.suppress(UnreadableSample):
            image = StoredImage(root / suspect.file).decode_for(200, 200)
            image.thumbnail((200, 200))
            axes.imshow(image)
        own, other = (readable(name)[:16] for name in (suspect.folder_class, suspect.map_class))
        text = f"label: {own} {suspect.folder_probability:.2f}\n"
        text += f"teacher: {other} {suspect.map_probability:.2f}\n{suspect.file[-26:]}"
        axes.set_xlabel(escape_math(text), fontsize=8)
    save_figure(figure, path, is_report=True)


def draw_class_accuracies(accuracies: Mapping[str, float], path: Path) -> None:
    worst = sorted(accuracies, key=accuracies.__getitem__)[:_MOST_BARS]
    figure = new_figure(6, 1.2 + 0.22 * len(worst))
    axes = figure.add_subplot()
    labels = [escape_math(readable(name)[:30]) for name in worst]
    axes.barh(range(len(worst)), [accuracies[name] for name in worst], tick_label=labels)
    some = f"The worst {len(worst)} of" if len(worst) < len(accuracies) else "All"
    axes.set(xlim=(0, 1), xlabel="top-1", title=f"{some} {len(accuracies):,} classes")
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    save_figure(figure, path)
