"""The IAM database's forms."""

from pathlib import Path
from xml.etree.ElementTree import Element

from .documents import Document, Part, box, box_around
from .xml_files import descendants

MARGIN = 5


def read_form(root: Element, path: Path) -> Document:
    """One region: the handwritten paragraph, without the printed text above it."""
    lines = [_line(element) for element in descendants(root, "line")]
    paragraph = Part(path.stem, box_around(*(line.outline for line in lines)), "", root, lines)
    return Document(path, "iam", root, f"{root.get('id', path.stem)}.png", None, [paragraph])


def _line(element: Element) -> Part:
    strokes = [box(each, "x", "y", "width", "height") for each in descendants(element, "cmp")]
    text = element.get("text", "").replace("&quot;", '"')  # the files escape it twice
    return Part(element.get("id", ""), box_around(*strokes, margin=MARGIN), text, element)
