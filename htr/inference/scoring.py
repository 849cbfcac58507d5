"""Reading a transcribed set in any of its forms: samples, an export, or bare scans."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import UnreadableSample, UserError, name_some, require
from common.formats.folders import holds_files, is_folder, walk_files
from common.formats.images import IMAGE_SUFFIXES, StoredImage
from common.inference import map_on_ranks
from common.logs import log

from ..finder.cutting import FoundPage, LineCutter
from ..finder.judging import Judge
from ..formats.cropping import Source, Unit, cut_pieces, map_pages
from ..formats.documents import Document
from ..formats.samples import (
    Origin,
    Sample,
    find_images,
    find_origins,
    find_transcript,
    open_samples,
)
from ..formats.scans import Cut
from ..formats.transcripts import Spelling, clean
from ..metrics import error_rate_of
from ..pages.canvas import no_taller
from ..text.reader import Reader, Reading, mean_confidence


class Item(NamedTuple):
    """What one transcript is compared with."""

    sample: Sample
    origin: Origin
    pixels: np.ndarray | None = None
    """What is read in place of the sample's file."""
    lines: list[np.ndarray] | None = None
    """Of a bare page, which is read line by line."""


def is_export(path: Path) -> bool:
    """A folder's XML counts only if no image has a transcript of its own."""
    if not is_folder(path):
        return path.suffix.lower() == ".xml"
    images = (path / name for name in walk_files(path, IMAGE_SUFFIXES))
    return holds_files(path, (".xml",)) and not any(map(_has_transcript, images))


def _has_transcript(image: Path) -> bool:
    try:
        return bool(find_transcript(image))
    except UserError:
        return False


@dataclass(frozen=True)
class Scorer:
    """Every rank must call its methods."""

    reader: Reader
    spelling: Spelling
    keep_line_breaks: bool
    cut: Cut
    cutter: LineCutter | None
    image_root: Path | None

    def open(self, path: Path) -> tuple[list[Item], int]:
        """Its items, and how many images or pages could not be used."""
        skips = self.reader.inference.skip_unreadable
        if is_export(path):
            of_page = partial(self._of_page, path if is_folder(path) else path.parent)
            pages, unusable = map_pages(of_page, path, self.image_root, skips)
            if notes := [note.rstrip(".") for _, own in pages for note in own]:
                log.warning(f"{len(notes):,} remark(s) on {path}: {name_some(notes, 10)}.")
            items = [item for own, _ in pages for item in own]
            require(items, f"{path} has no transcribed lines. Give an export with their texts.")
            return items, unusable
        samples = open_samples(path, self.image_root, self.keep_line_breaks, skips, self.spelling)
        origins = find_origins([sample.image for sample in samples], path)
        lines = map_on_ranks(self._lines_of, [sample.image for sample in samples], "image")
        items = [Item(s, o, None, own) for s, o, own in zip(samples, origins, lines, strict=True)]
        return items, (len(find_images(path, self.image_root)) - len(items)) if skips else 0

    def _of_page(
        self, root: Path, source: Source, document: Document
    ) -> tuple[list[Item], list[str]]:
        origin, notes = Origin.of(source.xml_file.relative_to(root).as_posix()), list[str]()
        if self.cutter and self.cutter.always:
            parts = [part for region in document.regions for part in region.lines or [region]]
            if not (text := clean(" ".join(part.text for part in parts))):
                return [], [f"{source.xml_file} has no text"]
            lines = self._shrunk(self.cutter(self.reader.canvas.read(source.image)))
            return [Item(Sample(source.image, self.spelling(text)), origin, None, lines)], []
        unit: Unit = "pages" if self.reader.model.layout.reads_pages else "lines"
        items = []
        for name, pixels, text in cut_pieces(
            source, unit, self.reader.canvas.mode, notes, self.cut
        ):
            text = self.spelling(clean(text, self.keep_line_breaks))
            label = Path(f"{source.xml_file}#{name}")
            items.append(Item(Sample(label, text), origin, no_taller(pixels, self._tallest)))
        lines = [item.pixels for item in items if item.pixels is not None]
        if unit == "lines" and Judge(self.reader.glance).is_negative(lines):
            items = [item._replace(pixels=~line) for item, line in zip(items, lines, strict=True)]
        return items, list(map(str, notes))

    @property
    def _tallest(self) -> int | None:
        return None if self.reader.model.layout.joins_rows else max(64, self.reader.canvas.height)

    def _lines_of(self, image: Path) -> list[np.ndarray] | None:
        try:
            if self.cutter and self.cutter.looks_at(StoredImage(image).size[::-1]):
                return self._shrunk(self.cutter(self.reader.canvas.read(image)))
        except UnreadableSample:  # it is named when it is read
            pass
        return None

    def _shrunk(self, page: FoundPage | None) -> list[np.ndarray] | None:
        return page and [no_taller(strip, self._tallest) for strip in page.strips]

    def read(self, items: Sequence[Item]) -> list[tuple[Item, Reading]]:
        """Without the items that are skipped."""
        whole = [item for item in items if item.lines is None]
        images = [item.sample.image if item.pixels is None else item.pixels for item in whole]
        readings = self.reader.read_against(images, [item.sample.text for item in whole])
        results = [(whole[index], reading) for index, reading in readings.items()]

        located = self.reader.locate([line for item in items for line in item.lines or ()])
        lines = (reading for reading, _ in located.values())
        for item in (item for item in items if item.lines is not None):
            own = [next(lines)[:2] for _ in item.lines or ()]
            text = clean("\n".join(text for text, _ in own), "\n" in item.sample.text)
            results.append((item, Reading(text, mean_confidence(own), float("inf"))))
        return results


def break_down(results: Sequence[tuple[Item, Reading]], by: str) -> dict[str, tuple[float, int]]:
    """The CER and the characters of each "page" or "folder", the worst first."""
    groups = defaultdict(list)
    for item, reading in results:
        groups[getattr(item.origin, by)].append((item.sample.text, reading.text))
    rows = {
        name: (error_rate_of(pairs), sum(len(truth) for truth, _ in pairs))
        for name, pairs in groups.items()
    }
    return dict(sorted(rows.items(), key=lambda row: -row[1][0]))
