"""Pictures: an evaluation's errors, the found lines, and where each character was read from."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch

from common.formats.figures import escape_math, new_figure, save_figure
from common.logs import progress_bar

from ..ctc import decode
from ..formats.documents import NewLine
from ..formats.samples import Sample
from ..metrics import confusions, error_rate
from ..pages.canvas import no_taller
from ..text.reader import Reader, Reading


def visible(character: str) -> str:
    return {"": "(none)", " ": "(space)", "\n": "(break)"}.get(character, character)


def draw_errors(results: Sequence[tuple[Sample, Reading]], title: str, path: Path) -> None:
    """Each image's error rate against its confidence, and the commonest confusions."""
    truths, texts = [sample.text for sample, _ in results], [one.text for _, one in results]
    figure = new_figure(9, 4)
    figure.suptitle(escape_math(title))
    left, right = figure.subplots(1, 2)
    rates = list(map(error_rate, truths, texts))
    left.scatter([reading.confidence for _, reading in results], rates, s=12, alpha=0.6)
    left.set(xlabel="confidence", ylabel="edits per character")
    commonest = confusions(truths, texts).most_common(15)[::-1]
    labels = [escape_math(f"{visible(true)} → {visible(read)}") for (true, read), _ in commonest]
    right.barh(labels, [count for _, count in commonest])
    right.set(xlabel="times", ylabel="truth → reading")
    save_figure(figure, path)


def draw_found(scan: np.ndarray, lines: Sequence[NewLine], path: Path) -> None:
    """Each line's crop and baseline in its block's colour, with its number in the reading order."""
    height, width = scan.shape[:2]
    figure = new_figure(*(max(2, 10 * side / max(height, width)) for side in (width, height)))
    axes = figure.subplots()
    axes.imshow(no_taller(scan, 1500), cmap="gray", vmin=0, vmax=255, extent=(0, width, height, 0))
    for number, (block, baseline, outline) in enumerate(lines):
        colour = ("tab:red", "tab:blue", "tab:green", "tab:purple")[block % 4]
        axes.fill(*outline.T, color=colour, alpha=0.1, linewidth=0)
        axes.plot(*baseline.T, color=colour, linewidth=1)
        x, y = baseline[0]
        axes.text(x, y, f"{number} ", color=colour, ha="right", size=8, weight="bold")
    axes.set(xticks=[], yticks=[], xlim=(0, width), ylim=(height, 0))
    save_figure(figure, path)


class Origin(NamedTuple):
    character: str
    x: float
    y: float


def trace_characters(reader: Reader, fitted: np.ndarray) -> list[Origin]:
    """Where each character's lead over the other classes depends most on the pixels.

    It takes a backward pass for each. Spaces are left out.
    """
    images = torch.from_numpy(fitted).to(reader.inference.device).movedim(2, 0)[None] / 255
    with torch.enable_grad():
        (logits,) = reader.model(images.requires_grad_())
        classes, positions, _ = decode(logits.detach())
        leads = logits[positions, classes] - logits[positions].mean(1)
        characters = list(zip(reader.alphabet.decode(classes), leads, strict=True))
    blur = max(1.5, len(fitted) / 100)
    total, claims = np.zeros(fitted.shape[:2]), []
    for character, lead in progress_bar(characters, unit="character"):
        if not character.isspace():
            (gradient,) = torch.autograd.grad(lead, images, retain_graph=True)
            energy = cv2.GaussianBlur(gradient[0].square().sum(0).cpu().numpy(), (0, 0), blur)
            energy = energy.astype(float) + 1e-40  # never all zero
            energy /= energy.sum()
            total += energy
            pixels = np.nonzero(energy >= energy.max() / 10)  # whole maps would take gigabytes
            claims.append((character, pixels, energy[pixels]))

    origins = []
    for character, (rows, columns), energy in claims:
        # Through the norms it also depends on others' ink, so weigh each pixel by its share.
        own = energy * energy / total[rows, columns]
        peak = own >= own.max() / 2
        x, y = float(np.median(columns[peak])), float(np.median(rows[peak]))
        origins.append(Origin(character, x, y))
    return origins


def draw_origins(fitted: np.ndarray, origins: list[Origin], path: Path) -> None:
    """The image with a dot for each character, and the characters themselves at those places.

    Their colour runs through the text, and a thread joins them in the order of reading.
    """
    from matplotlib import colormaps

    height, width, _ = fitted.shape
    is_line = width > 2 * height
    across = min(24, max(4, len(origins) / 6 if is_line else len(origins) ** 0.5 / 2))
    down = across * height / width
    figure = new_figure(across, 2 * down + 0.2) if is_line else new_figure(2 * across, down + 0.1)
    dots, letters = figure.subplots(2, 1) if is_line else figure.subplots(1, 2)
    for axes, opacity in ((dots, 1.0), (letters, 0.12)):
        axes.imshow(fitted, cmap="gray", vmin=0, vmax=255, alpha=opacity)
        axes.set(xticks=[], yticks=[])
    colours = colormaps["turbo"](np.linspace(0.05, 0.95, len(origins)))
    xs, ys = [origin.x for origin in origins], [origin.y for origin in origins]
    dots.plot(xs, ys, color="grey", linewidth=0.7)
    dots.scatter(xs, ys, s=45, c=colours, edgecolors="white", zorder=3)
    size = 20 if len(origins) < 30 and not is_line else 11
    for (character, x, y), colour in zip(origins, colours, strict=True):
        style = {"ha": "center", "va": "center", "size": size, "weight": "bold"}
        letters.text(x, y, escape_math(character), color=colour[:3] * 0.85, **style)
    save_figure(figure, path)
