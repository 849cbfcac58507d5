"""PAGE XML of any year: reading it, filling in a line, and describing a new page."""

import itertools
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from common.errors import UnreadableSample

from ..network.layout import Size
from .documents import (
    Document,
    NewLine,
    Part,
    PlacedWord,
    box_around,
    by_places,
    format_points,
    in_reading_order,
    number,
    page_size,
    polygon,
)
from .xml_files import add_element, children, name_of, new_element

NAMESPACE = "http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15"
_AFTER_A_LINE_S_TEXT = ("TextStyle", "UserDefined", "Labels")


def read_page(root: Element, path: Path) -> Document:
    pages = children(root, "Page")
    if len(pages) != 1:
        raise UnreadableSample(f"{path} has {len(pages)} pages. Export one file for each page.")
    page = pages[0]
    order = [name for each in children(page, "ReadingOrder") for name in _referenced(each)]
    # Tables hold no lines themselves, but their place in the order is that of their cells.
    everything = list(_regions_in(page))
    regions = [
        _region(element)
        for element in in_reading_order(everything, order, "id")
        if children(element, "TextLine")
        or (name_of(element) == "TextRegion" and not children(element, "TextRegion"))
    ]
    size = page_size(page, "imageWidth", "imageHeight")
    return Document(path, "page", root, page.get("imageFilename", ""), size, regions)


def _regions_in(parent: Element) -> Iterator[Element]:
    """In the order that `custom` gives, or the file's, but a table's cells row by row."""
    members = [each for each in parent if name_of(each).endswith(("Region", "TableCell"))]
    is_table = name_of(parent) == "TableRegion"
    for member in sorted(members, key=_cell) if is_table else by_places(members, _custom_index):
        yield member
        yield from _regions_in(member)


def _custom_index(element: Element) -> float | None:
    custom = re.search(r"readingOrder\s*\{\s*index:\s*(\d+)", element.get("custom", ""))
    return number(custom and custom[1])


def _cell(element: Element) -> tuple[float, float]:
    """Its row and column, as Transkribus or PAGE 2019 gives them."""
    for roles in children(element, "Roles"):
        for role in children(roles, "TableCellRole"):
            return number(role.get("rowIndex")) or 0, number(role.get("columnIndex")) or 0
    return number(element.get("row")) or 0, number(element.get("col")) or 0


def _referenced(group: Element) -> Iterator[str]:
    for member in _by_index(list(group)):
        if name := member.get("regionRef"):
            yield name
        yield from _referenced(member)


def _by_index(elements: list[Element]) -> list[Element]:
    """Sort by `index`, or by Transkribus's `custom` order, if every element has one."""
    indices = {}
    for element in filter(name_of, elements):
        index = number(element.get("index")) if element.get("index") else _custom_index(element)
        if index is None:
            return elements
        indices[element] = index
    return sorted(indices, key=indices.__getitem__)


def _region(element: Element) -> Part:
    lines = [
        Part(line.get("id", ""), _outline(line), _text(line), line, [], _outline(line, "Baseline"))
        for line in _by_index(children(element, "TextLine"))
    ]
    return Part(element.get("id", ""), _outline(element), _text(element), element, lines)


def _outline(element: Element, name: str = "Coords") -> np.ndarray:
    values: list[str | None] = []
    for coords in children(element, name)[:1]:
        values += coords.get("points", "").replace(",", " ").split()
        values += [point.get(axis) for point in children(coords, "Point") for axis in "xy"]  # 2010
    return polygon(values)


def _text(element: Element) -> str:
    for version in _by_index(children(element, "TextEquiv"))[:1]:
        for content in children(version, "Unicode"):
            if (text := (content.text or "") + "".join(c.tail or "" for c in content)).strip():
                return text
    return " ".join(map(_text, children(element, "Word")))


def unchecked_lines(document: Document) -> list[Part]:
    """Lines whose text may be a machine's: OCR4all keeps a person's at index 0, and those from 1.

    Other tools count from 1 throughout, so it takes a line with index 0 on the same page to tell.
    """
    firsts = [_by_index(children(line.element, "TextEquiv"))[:1] for line in document.lines]
    indices = [number(first[0].get("index")) if first else None for first in firsts]
    pairs = zip(document.lines, indices, strict=True)
    return [line for line, index in pairs if index and line.text.strip() and 0 in indices]


def set_text(
    element: Element,
    text: str,
    confidence: float | None = None,
    words: Sequence[tuple[str, PlacedWord]] = (),
) -> None:
    """Replace a line's or region's text and words. Each new word comes with its id."""
    for old in children(element, "TextEquiv", "Word"):
        element.remove(old)
    if "custom" in element.attrib:  # a tag with an offset points into the old text
        kept = re.sub(r"[^\s{}]+\s*\{[^{}]*\boffset:[^{}]*\}\s*", "", element.attrib["custom"])
        element.set("custom", kept.strip())
    made = []
    for name, word in words:
        made.append(new_element(element, "Word", id=name))
        add_element(made[-1], "Coords", points=format_points(word.outline))
        made[-1].append(_text_version(element, word.text, word.confidence))
    after = _AFTER_A_LINE_S_TEXT if name_of(element) == "TextLine" else ("TextStyle",)
    later = (at for at, child in enumerate(element) if name_of(child) in after)
    place = next(later, len(element))  # the schema fixes the order
    element[place:place] = [*made, _text_version(element, text, confidence)]


def _text_version(relative: Element, text: str, confidence: float | None) -> Element:
    version = new_element(relative, "TextEquiv")
    if confidence is not None:
        version.set("conf", f"{confidence:.3f}")
    add_element(version, "Unicode", text)
    return version


def mark_as_read_by(root: Element, note: str) -> None:
    """Say in the metadata that a model wrote the text."""
    if not children(root, "Metadata"):
        root.insert(0, _metadata(root))
    metadata, now = children(root, "Metadata")[0], _now()
    for change in children(metadata, "LastChange"):
        change.text = now
    year = re.search(r"pagecontent/(\d{4})", root.tag)
    if year and int(year[1]) >= 2018:
        step = {"type": "processingStep", "value": note, "date": now}
        add_element(metadata, "MetadataItem", **step).set("name", "text recognition")
    elif comments := children(metadata, "Comments"):
        comments[0].text = f"{comments[0].text or ''} {note}".strip()
    else:
        metadata.insert(3, comment := new_element(metadata, "Comments"))
        comment.text = note


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _metadata(root: Element) -> Element:
    metadata = new_element(root, "Metadata")
    add_element(metadata, "Creator", "vision-recipes")
    for name in ("Created", "LastChange"):
        add_element(metadata, name, _now())
    return metadata


def new_page(image_name: str, size: Size, text: str, confidence: float, is_line: bool) -> Element:
    """One region that covers the image. A page model does not know where its lines lie."""
    height, width = size
    corners = f"0,0 {width - 1},0 {width - 1},{height - 1} 0,{height - 1}"
    root, page = _new_page(image_name, size)
    region = add_element(page, "TextRegion", id="region0")
    add_element(region, "Coords", points=corners)
    if is_line:
        line = add_element(region, "TextLine", id="line0")
        add_element(line, "Coords", points=corners)
        set_text(line, text, confidence)
    set_text(region, text, confidence)
    return root


def new_lines(image_name: str, size: Size, blocks: Sequence[Sequence[NewLine]]) -> Element:
    """Empty lines, in regions, whose order is stated."""
    root, page = _new_page(image_name, size)
    names = (f"line{number}" for number in itertools.count())
    if blocks:
        order = add_element(add_element(page, "ReadingOrder"), "OrderedGroup", id="order0")
    for index, lines in enumerate(blocks):
        add_element(order, "RegionRefIndexed", index=str(index), regionRef=f"region{index}")
        region = add_element(page, "TextRegion", id=f"region{index}")
        outlines = [line.outline.clip(0, np.array(size[::-1]) - 1) for line in lines]
        add_element(region, "Coords", points=format_points(box_around(*outlines)))
        for line, outline in zip(lines, outlines, strict=True):
            element = add_element(region, "TextLine", id=next(names))
            add_element(element, "Coords", points=format_points(outline))
            add_element(element, "Baseline", points=format_points(line.baseline))
    return root


def _new_page(image_name: str, size: Size) -> tuple[Element, Element]:
    root = Element(f"{{{NAMESPACE}}}PcGts")
    root.append(_metadata(root))
    extent = {"imageWidth": str(size[1]), "imageHeight": str(size[0])}
    return root, add_element(root, "Page", imageFilename=image_name, **extent)
