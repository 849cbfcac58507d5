"""PAGE XML of any year: reading it, filling in a line, and describing a new page."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from common.errors import UnreadableSample

from ..layout import Size
from .documents import Document, Part, in_reading_order, number, page_size, polygon
from .xml_files import children, name_of, new_element

NAMESPACE = "http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15"
_AFTER_THE_TEXT = ("TextStyle", "UserDefined", "Labels")


def read_page(root: Element, path: Path) -> Document:
    pages = children(root, "Page")
    if len(pages) != 1:
        raise UnreadableSample(f"{path} has {len(pages)} pages. Export one file for each page.")
    page = pages[0]
    order = [name for each in children(page, "ReadingOrder") for name in _referenced(each)]
    # Tables hold no lines themselves, but their place in the order is that of their cells.
    everything = [e for e in page.iter() if name_of(e).endswith(("Region", "TableCell"))]
    regions = [
        _region(element)
        for element in in_reading_order(everything, order, "id")
        if children(element, "TextLine")
        or (name_of(element) == "TextRegion" and not children(element, "TextRegion"))
    ]
    size = page_size(page, "imageWidth", "imageHeight")
    return Document(path, "page", root, page.get("imageFilename", ""), size, regions)


def _referenced(group: Element) -> Iterator[str]:
    for member in _by_index(list(group)):
        if name := member.get("regionRef"):
            yield name
        yield from _referenced(member)


def _by_index(elements: list[Element]) -> list[Element]:
    """Sort by `index`, or by Transkribus's `custom` order, if every element has one."""
    indices = {}
    for element in filter(name_of, elements):
        custom = re.search(r"readingOrder\s*\{index:(\d+)", element.get("custom", ""))
        if (index := number(element.get("index") or (custom and custom[1]))) is None:
            return elements
        indices[element] = index
    return sorted(indices, key=indices.__getitem__)


def _region(element: Element) -> Part:
    lines = [
        Part(line.get("id", ""), _outline(line), _text(line), line)
        for line in _by_index(children(element, "TextLine"))
    ]
    return Part(element.get("id", ""), _outline(element), _text(element), element, lines)


def _outline(element: Element) -> np.ndarray:
    values: list[str | None] = []
    for coords in children(element, "Coords")[:1]:
        values += coords.get("points", "").replace(",", " ").split()
        values += [point.get(axis) for point in children(coords, "Point") for axis in "xy"]  # 2010
    return polygon(values)


def _text(element: Element) -> str:
    for version in _by_index(children(element, "TextEquiv"))[:1]:
        for content in children(version, "Unicode"):
            if (text := (content.text or "") + "".join(c.tail or "" for c in content)).strip():
                return text
    return " ".join(map(_text, children(element, "Word")))


def set_text(element: Element, text: str, confidence: float | None = None) -> None:
    """Replace a line's or region's text. Its words go too: they spelled the old one."""
    for old in children(element, "TextEquiv", "Word"):
        element.remove(old)
    version, content = new_element(element, "TextEquiv"), new_element(element, "Unicode")
    if confidence is not None:
        version.set("conf", f"{confidence:.3f}")
    content.text = text
    version.append(content)
    later = (at for at, child in enumerate(element) if name_of(child) in _AFTER_THE_TEXT)
    element.insert(next(later, len(element)), version)  # the schema fixes the order


def new_page(image_name: str, size: Size, text: str, confidence: float, is_line: bool) -> Element:
    """One region that covers the image. A page model does not know where its lines lie."""
    height, width = size
    corners = f"0,0 {width - 1},0 {width - 1},{height - 1} 0,{height - 1}"

    def add(parent: Element, name: str, **attributes: str) -> Element:
        parent.append(child := new_element(parent, name, **attributes))
        return child

    root = Element(f"{{{NAMESPACE}}}PcGts")
    metadata = add(root, "Metadata")
    add(metadata, "Creator").text = "vision-recipes"
    for name in ("Created", "LastChange"):
        add(metadata, name).text = datetime.now(UTC).isoformat(timespec="seconds")
    page = add(root, "Page", imageFilename=image_name)
    page.attrib |= {"imageWidth": str(width), "imageHeight": str(height)}
    region = add(page, "TextRegion", id="region0")
    add(region, "Coords", points=corners)
    if is_line:
        line = add(region, "TextLine", id="line0")
        add(line, "Coords", points=corners)
        set_text(line, text, confidence)
    set_text(region, text, confidence)
    return root
