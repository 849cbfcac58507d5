"""Draw the README's picture from the tables of docs/results.md."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import argparse
import re
from pathlib import Path

from common.formats.figures import new_figure, save_figure

from .scripts import ROOT

PICTURE = ROOT / "docs/pictures/results.png"
# Each panel's title, and its bars from the top: a label, then the row and the column in the tables.
# A label with a star is a baseline's.
PANELS = {
    "face: 237 people, then LFW\nverification accuracy ↑": [
        ("CurricularFace", "CurricularFace |", "accuracy on LFW"),
        ("normalised softmax*", "a normalised softmax", "accuracy on LFW"),
        ("Fisherfaces*", "Fisherfaces", "accuracy on LFW"),
    ],
    "relabel: Imagenette\ntop-1 accuracy ↑": [
        ("no labels, CLIP's maps", "ReLabel, from CLIP", "on Imagenette"),
        ("clean labels*", "clean labels", "on Imagenette"),
        ("40% wrong labels*", "40% wrong labels", "on Imagenette"),
    ],
    "htr: scans of four new hands\ncharacter error rate ↓": [
        ("after five page texts", "mean of the four", "from page texts"),
        ("the shipped reader", "mean of the four", "before"),
        ("Tesseract*", "mean of the four", "Tesseract"),
    ],
    "deepfake: DFDC\nvideo AUC ↑": [
        ("the paper's network", "`finetune.py`", "DFDC → DFDC"),
        ("linear on its encoder*", "CLIP ViT-B/16", "DFDC → DFDC"),
        ("band energies*", "band energies", "DFDC → DFDC"),
    ],
    "video_ssl: lip reading\nrecall at 1 ↑": [
        ("GOCA", "`--mode guided` | flow |", "recall at 1"),
        ("raw differences*", "raw frame differences", "recall at 1"),
        ("raw pixels*", "raw pixels, less", "recall at 1"),
    ],
}


def figure_in(text: str, row: str, column: str) -> float:
    """From the one row that begins so, in a table that has such a column."""
    found = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", text.replace("**", "")):
        header, *rows = table.splitlines()
        if column in (names := [name.strip() for name in header.split("|")]):
            found += [r.split("|")[names.index(column)] for r in rows if r.startswith(f"| {row}")]
    (cell,) = found
    return float(cell.split()[0])


def draw(path: Path) -> None:
    text, figure = (ROOT / "docs/results.md").read_text("utf-8"), new_figure(11, 4)
    *panels, key = figure.subplots(2, 3).flat
    for axes, (title, bars) in zip(panels, PANELS.items(), strict=True):
        colours = ["silver" if label.endswith("*") else "tab:blue" for label, *_ in bars]
        values = [figure_in(text, row, column) for _, row, column in bars]
        drawn = axes.barh([label.rstrip("*") for label, *_ in bars], values, color=colours)
        axes.bar_label(drawn, fmt="%.3f", padding=3)
        axes.set(xlim=(0, 1.22), xticks=[], ylim=(len(bars) - 0.4, -0.6))
        axes.set_title(title, size=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    for label, colour in (("ours", "tab:blue"), ("a simple baseline", "silver")):
        key.fill([], [], color=colour, label=label)
    key.legend(loc="center", frameon=False, title="Small real data sets, on a CPU")
    key.axis("off")
    save_figure(figure, path)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    PICTURE.unlink(missing_ok=True)  # git keeps the old one
    draw(PICTURE)
