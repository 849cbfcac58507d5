"""Matplotlib figures, without pyplot's global state or a display."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from ..results import write_result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """An empty figure; the size is in inches."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def escape_math(text: str) -> str:
    """A name from the user's data, safe from being read as a formula."""
    return text.encode("utf-8", errors="replace").decode().replace("$", r"\$")


def render(figure: "Figure", kind: str = "png") -> bytes:
    figure.savefig(file := io.BytesIO(), format=kind)
    return file.getvalue()


def save_figure(figure: "Figure", path: Path, is_report: bool = False) -> None:
    picture = render(figure, path.suffix.removeprefix(".").lower() or "png")
    write_result(path, picture, is_plot=True, is_report=is_report)
