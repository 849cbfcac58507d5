"""Writing a model's readings into a PAGE or ALTO document."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import alto, page_xml
from .documents import Document, PlacedWord
from .xml_files import free_ids


class FilledLine(NamedTuple):
    text: str
    confidence: float
    words: Sequence[PlacedWord]


def fill_in(document: Document, readings: Mapping[int, FilledLine], model: str) -> None:
    """`readings` go by their lines' numbers. The metadata will name the model."""
    lines, texts, ids = document.lines, {}, free_ids(document.root, "word")
    if document.kind == "alto":
        alto.refer_to_lines(document.root, [lines[number].element for number in readings])
    for number, (text, confidence, words) in readings.items():
        if document.kind == "page":
            named = [(next(ids), word) for word in words]
            page_xml.set_text(lines[number].element, text, confidence, named)
        else:
            alto.set_text(lines[number].element, text, confidence, words)
        texts[lines[number].element] = text
    for region in document.regions:
        if region.text.strip() and any(line.element in texts for line in region.lines):
            # PAGE repeats the lines' text in their region.
            joined = "\n".join(texts.get(line.element, line.text) for line in region.lines)
            page_xml.set_text(region.element, joined)
    what = f"{len(readings):,} of {len(lines):,} lines" if lines else "The text"
    note = f"{what}: read by the model {model} with vision-recipes, and not checked by a person."
    (page_xml if document.kind == "page" else alto).mark_as_read_by(document.root, note)
