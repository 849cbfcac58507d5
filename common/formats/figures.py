"""Matplotlib figures, without pyplot's global state or a display."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """An empty figure; the size is in inches."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def escape_math(text: str) -> str:
    """A name from the user's data, safe from being read as a formula."""
    return text.encode("utf-8", errors="replace").decode().replace("$", r"\$")


def save_figure(figure: "Figure", path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix.removeprefix(".") or "png")
