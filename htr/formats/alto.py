"""ALTO 2 to 4: reading it, filling in a line, and describing new ones."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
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
    box,
    box_around,
    format_points,
    in_reading_order,
    page_size,
    polygon,
)
from .xml_files import add_element, children, descendants, free_ids, name_of, new_element

NAMESPACE = "http://www.loc.gov/standards/alto/ns-v4#"
_BOX = ("HPOS", "VPOS", "WIDTH", "HEIGHT")


def read_alto(root: Element, path: Path) -> Document:
    pages = descendants(root, "Page")
    if len(pages) != 1:
        raise UnreadableSample(f"{path} has {len(pages)} pages. Export one file for each page.")
    size, unit = page_size(pages[0], "WIDTH", "HEIGHT"), _first_text(root, "MeasurementUnit")
    if size is None and unit not in ("", "pixel"):
        raise UnreadableSample(f"{path} measures in {unit} and has no page size. Export pixels.")
    order = [ref for each in descendants(root, "ElementRef") for ref in each.get("REF", "").split()]
    blocks = descendants(pages[0], "ComposedBlock", "TextBlock")
    # The order may name lines or words. A block or line then takes its first member's place.
    above = defaultdict(list)
    for holder in descendants(pages[0], "TextBlock", "TextLine"):
        for member in descendants(holder, "TextLine", "String"):
            above[member.get("ID")].append(holder.get("ID", ""))
    order = list(dict.fromkeys(name for ref in order for name in (*above[ref], ref) if name))
    blocks = in_reading_order(blocks, order, "ID")
    regions = [_block(block, order) for block in blocks if name_of(block) == "TextBlock"]
    return Document(path, "alto", root, _first_text(root, "fileName"), size, regions)


def _first_text(root: Element, name: str) -> str:
    return next(((each.text or "").strip() for each in descendants(root, name)), "")


def _block(block: Element, order: list[str]) -> Part:
    lines = [
        Part(line.get("ID", ""), _outline(line), _text(line), line, [], _points(line, "BASELINE"))
        for line in in_reading_order(children(block, "TextLine"), order, "ID")
    ]
    return Part(block.get("ID", ""), _outline(block), "", block, lines)


def _outline(element: Element) -> np.ndarray:
    for shape in children(element, "Shape"):
        for each in children(shape, "Polygon"):
            if len(points := _points(each, "POINTS")):
                return points
    return box(element, *_BOX)


def _points(element: Element, name: str) -> np.ndarray:
    return polygon(re.sub(r"[,()]", " ", element.get(name, "")).split())


def _text(line: Element) -> str:
    """Where a line marks its spaces, strings without one between them belong together."""
    parts = children(line, "String", "SP", "HYP")
    spaced = "SP" if children(line, "SP") else "String"
    texts = ((" " if name_of(one) == spaced else "") + one.get("CONTENT", "") for one in parts)
    return "".join(texts).strip()


def refer_to_lines(root: Element, lines: Sequence[Element]) -> None:
    """Where the reading order names these lines' words, it names the lines from now on."""
    line_of, ids = dict[str | None, Element](), free_ids(root, "line")
    for line in lines:
        line_of |= {word.get("ID"): line for word in descendants(line, "String", "SP", "Glyph")}
    for reference in descendants(root, "ElementRef"):
        names = (
            line_of[name].attrib.setdefault("ID", next(ids)) if name in line_of else name
            for name in reference.get("REF", "").split()
        )
        reference.set("REF", " ".join(dict.fromkeys(names)))


def set_text(line: Element, text: str, confidence: float, words: Sequence[PlacedWord]) -> None:
    """Replace a line's words. Without new ones, one string covers it, as eScriptorium's does."""
    for old in children(line, "String", "SP", "HYP"):
        line.remove(old)
    if not words:
        place = {name: line.attrib[name] for name in _BOX if name in line.attrib}
        line.append(new_element(line, "String", CONTENT=text, WC=f"{confidence:.3f}", **place))
    for index, word in enumerate(words):
        if index:
            add_element(line, "SP")
        string = add_element(line, "String", CONTENT=word.text, WC=f"{word.confidence:.3f}")
        string.attrib |= _box_of(word.outline)
        if children(line, "Shape"):  # older versions know no shapes for lines and words
            add_element(add_element(string, "Shape"), "Polygon", POINTS=_format(word.outline))


def mark_as_read_by(root: Element, note: str) -> None:
    """Say in the description that a model wrote the text."""
    if not children(root, "Description"):
        root.insert(0, new_element(root, "Description"))
        add_element(root[0], "MeasurementUnit", "pixel")
    description, name = children(root, "Description")[0], next(free_ids(root, "recognition"))
    if NAMESPACE in root.tag:
        step = add_element(description, "Processing", ID=name)
    else:
        step = add_element(add_element(description, "OCRProcessing", ID=name), "ocrProcessingStep")
    add_element(step, "processingDateTime", datetime.now(UTC).isoformat(timespec="seconds"))
    add_element(step, "processingStepDescription", note)
    add_element(add_element(step, "processingSoftware"), "softwareName", "vision-recipes")


def new_line(image_name: str, size: Size) -> Element:
    """One empty line that covers the image."""
    root, parent = _new_page(image_name, size)
    for name in ("TextBlock", "TextLine"):
        parent = add_element(parent, name, **parent.attrib | {"ID": f"{name.lower()}0"})
    return root


def new_lines(image_name: str, size: Size, blocks: Sequence[Sequence[NewLine]]) -> Element:
    """Empty lines, in blocks."""
    root, space = _new_page(image_name, size)
    names = (f"line{number}" for number in itertools.count())
    for number, lines in enumerate(blocks):
        outlines = [line.outline.clip(0, size[::-1]) for line in lines]
        block = _add_shaped(space, "TextBlock", f"block{number}", box_around(*outlines))
        for line, outline in zip(lines, outlines, strict=True):
            element = _add_shaped(block, "TextLine", next(names), outline)
            element.set("BASELINE", _format(line.baseline))
    return root


def _new_page(image_name: str, size: Size) -> tuple[Element, Element]:
    """The root, and the space for its blocks."""
    root = Element(f"{{{NAMESPACE}}}alto")
    description = add_element(root, "Description")
    add_element(description, "MeasurementUnit", "pixel")
    add_element(add_element(description, "sourceImageInformation"), "fileName", image_name)
    extent = {"WIDTH": str(size[1]), "HEIGHT": str(size[0])}
    page = add_element(add_element(root, "Layout"), "Page", ID="page0", PHYSICAL_IMG_NR="1")
    page.attrib |= extent
    return root, add_element(page, "PrintSpace", ID="printspace0", HPOS="0", VPOS="0", **extent)


def _add_shaped(parent: Element, kind: str, name: str, outline: np.ndarray) -> Element:
    element = add_element(parent, kind, ID=name, **_box_of(outline))
    add_element(add_element(element, "Shape"), "Polygon", POINTS=_format(outline))
    return element


def _box_of(outline: np.ndarray) -> dict[str, str]:
    low, high = outline.min(0).round(), outline.max(0).round()
    return dict(zip(_BOX, (f"{value:.0f}" for value in (*low, *(high - low))), strict=True))


def _format(points: np.ndarray) -> str:
    return format_points(points).replace(",", " ")
