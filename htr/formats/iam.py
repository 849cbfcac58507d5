"""The IAM database's forms, and its table of lines."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from common.errors import UserError
from common.formats.text import read_lines

from .documents import Document, Part, box, box_around
from .xml_files import descendants

MARGIN = 5
# The name, whether its words were found, a threshold, a count, a box, and the text.
_ROW = re.compile(r"(([a-z]\d\d)-\d+[a-z]*)-[\d-]+\s+(?:ok|err)(?:\s+-?\d+){6}\s+(.*)")


def read_form(root: Element, path: Path) -> Document:
    """One region: the handwritten paragraph, without the printed text above it."""
    lines = [_line(element) for element in descendants(root, "line")]
    paragraph = Part(path.stem, box_around(*(line.outline for line in lines)), "", root, lines)
    return Document(path, "iam", root, f"{root.get('id', path.stem)}.png", None, [paragraph])


def _line(element: Element) -> Part:
    strokes = [box(each, "x", "y", "width", "height") for each in descendants(element, "cmp")]
    text = element.get("text", "").replace("&quot;", '"')  # the files escape it twice
    return Part(element.get("id", ""), box_around(*strokes, margin=MARGIN), text, element)


class TableLine(NamedTuple):
    name: str
    form: str
    image: Path
    text: str


def is_line_table(path: Path) -> bool:
    rows = (line for _, line in read_lines(path) if not line.startswith("#"))
    return any(map(_ROW.fullmatch, itertools.islice(rows, 3)))


def read_line_table(path: Path, image_root: Path | None) -> list[TableLine]:
    """`ascii/lines.txt`, whose images lie in `lines/a01/a01-000u/`."""
    root, lines = image_root or path.absolute().parent.parent / "lines", []
    for number, row in read_lines(path):
        if row.startswith("#"):
            continue
        if not (match := _ROW.fullmatch(row)):
            raise UserError(
                f"{path}, line {number}: `{row[:80]}` is not one of IAM's rows. Fix it."
            )
        name, (form, group, text) = row.split()[0], match.groups()
        image = root / group / form / f"{name}.png"
        lines.append(TableLine(name, form, image, " ".join(text.replace("|", " ").split())))
    return lines
