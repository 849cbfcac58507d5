"""A page as its XML file describes it: regions and lines, with their outlines and texts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

_FARTHEST = 1e7


@dataclass(frozen=True)
class Part:
    """A region, or a line in one."""

    id: str
    outline: np.ndarray
    """(N, 2) points of x and y. Empty if the file gives none that can be read."""
    text: str
    """A region's own text counts only if none of its lines has any."""
    element: Element
    lines: list["Part"] = field(default_factory=list)
    baseline: np.ndarray | None = None
    """(N, 2), or empty, for a line that may be levelled. None for a region."""


@dataclass(frozen=True)
class Document:
    path: Path
    kind: Literal["page", "alto", "iam"]
    root: Element
    image_name: str
    size: tuple[float, float] | None
    """The width and height that the outlines refer to; None for the image's own."""
    regions: list[Part]
    """In reading order."""

    @property
    def lines(self) -> list[Part]:
        return [line for region in self.regions for line in region.lines]


class NewLine(NamedTuple):
    block: int
    baseline: np.ndarray
    outline: np.ndarray


class PlacedWord(NamedTuple):
    text: str
    confidence: float
    outline: np.ndarray
    """(4, 2), in the file's coordinates."""


def number(text: str | None) -> float | None:
    try:
        value = float(text or "")
    except ValueError:
        return None
    return value if abs(value) < _FARTHEST else None  # None for NaN too


def polygon(coordinates: Iterable[str | None]) -> np.ndarray:
    """Points from x, y, x, y, ...; none if any of them is not a number."""
    values = [number(text) for text in coordinates]
    return np.array([] if None in values or len(values) % 2 else values, float).reshape(-1, 2)


def box(element: Element, *names: str) -> np.ndarray:
    """The rectangle whose left, top, width and height are the attributes `names`."""
    corner_and_size = polygon(map(element.get, names))
    return box_around(corner_and_size.cumsum(0))


def box_around(*outlines: np.ndarray, margin: float = 0) -> np.ndarray:
    points = np.concatenate([np.empty((0, 2)), *outlines])
    if not len(points):
        return points
    (left, top), (right, bottom) = points.min(0) - margin, points.max(0) + margin
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])


def page_size(page: Element, width: str, height: str) -> tuple[float, float] | None:
    across, down = number(page.get(width)) or 0, number(page.get(height)) or 0
    return (across, down) if min(across, down) >= 1 else None


def format_points(points: np.ndarray) -> str:
    return " ".join(f"{x},{y}" for x, y in points.round().clip(0).astype(int).tolist())


def in_reading_order(regions: list[Element], ordered_ids: list[str], key: str) -> list[Element]:
    place_of = {name: place for place, name in enumerate(ordered_ids)}
    return by_places(regions, lambda region: place_of.get(region.get(key, "")))


def by_places(regions: list[Element], place_of: Callable[[Element], float | None]) -> list[Element]:
    """A region without a place, such as a separator, follows the one before it in the file."""
    places, place = {}, -1.0
    for region in regions:
        own = place_of(region)
        places[region] = place = place if own is None else own
    return sorted(regions, key=places.__getitem__)
