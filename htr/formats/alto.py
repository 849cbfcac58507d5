"""ALTO 2 to 4: reading it, and filling in a line."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from common.errors import UnreadableSample

from .documents import Document, Part, box, in_reading_order, page_size, polygon
from .xml_files import children, descendants, name_of, new_element

_BOX = ("HPOS", "VPOS", "WIDTH", "HEIGHT")


def read_alto(root: Element, path: Path) -> Document:
    pages = descendants(root, "Page")
    if len(pages) != 1:
        raise UnreadableSample(f"{path} has {len(pages)} pages. Export one file for each page.")
    size, unit = page_size(pages[0], "WIDTH", "HEIGHT"), _first_text(root, "MeasurementUnit")
    if size is None and unit not in ("", "pixel"):
        raise UnreadableSample(f"{path} measures in {unit} and has no page size. Export pixels.")
    order = [ref for each in descendants(root, "ElementRef") for ref in each.get("REF", "").split()]
    blocks = in_reading_order(descendants(pages[0], "ComposedBlock", "TextBlock"), order, "ID")
    regions = [_block(block) for block in blocks if name_of(block) == "TextBlock"]
    return Document(path, "alto", root, _first_text(root, "fileName"), size, regions)


def _first_text(root: Element, name: str) -> str:
    return next(((each.text or "").strip() for each in descendants(root, name)), "")


def _block(block: Element) -> Part:
    lines = [
        Part(line.get("ID", ""), _outline(line), _text(line), line)
        for line in children(block, "TextLine")
    ]
    return Part(block.get("ID", ""), _outline(block), "", block, lines)


def _outline(element: Element) -> np.ndarray:
    for shape in children(element, "Shape"):
        for each in children(shape, "Polygon"):
            if len(points := polygon(each.get("POINTS", "").replace(",", " ").split())):
                return points
    return box(element, *_BOX)


def _text(line: Element) -> str:
    return "".join(
        (" " if name_of(word) == "String" else "") + word.get("CONTENT", "")
        for word in children(line, "String", "HYP")
    ).strip()


def set_text(line: Element, text: str, confidence: float) -> None:
    """Replace a line's words with one string that covers it, as eScriptorium writes them."""
    for old in children(line, "String", "SP", "HYP"):
        line.remove(old)
    place = {name: line.attrib[name] for name in _BOX if name in line.attrib}
    line.append(new_element(line, "String", CONTENT=text, WC=f"{confidence:.3f}", **place))
