"""From transcribed scans to training samples: pages, regions or lines."""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from common.errors import HOW_TO_SKIP, UnreadableSample, name_some, require
from common.files import UniqueNames
from common.formats.folders import exists, is_folder, walk_files
from common.formats.images import Mode
from common.formats.lists import PATH_COLUMN
from common.formats.text import is_comment, read_columns
from common.inference import map_on_ranks, skip_or_refuse
from common.logs import log

from .documents import Document, Part
from .page_xml import unchecked_lines
from .scans import SCAN_SUFFIXES, Cut, Scan, find_scan, read_document
from .transcripts import clean

Unit = Literal["pages", "regions", "lines"]
Result = TypeVar("Result")
_UNMARKED = "has no text, and no outline to blank it by"


class Source(NamedTuple):
    xml_file: Path
    image: Path
    name: str
    """What the names of its samples start with."""


class Remark(str):
    """A note on a sample that is kept, but should be looked at."""


class Piece(NamedTuple):
    name: str
    pixels: np.ndarray
    text: str


def find_xml_files(data: Path, only: Path | None) -> list[Path]:
    files = [data / name for name in walk_files(data, (".xml",))] if is_folder(data) else [data]
    require(files, f"{data} holds no .xml files. Give a folder of PAGE, ALTO or IAM files.")
    if only is None:
        return files
    wanted = read_split(only, data, {file.stem.lower() for file in files})
    return [file for file in files if file.stem.lower() in wanted]


def read_split(only: Path, data: Path, present: Collection[str]) -> Collection[str]:
    """The names in a list, in lower case and without folders or endings. All must be present."""
    endings = "|".join(map(re.escape, (".xml", *SCAN_SUFFIXES)))
    wanted = {
        re.sub(rf"^.*[/\\]|(?:{endings})$", "", line.strip(' \t,;|"').lower()): None
        for _, line in read_columns(only, ("page", "form", "name", *PATH_COLUMN))
        if not is_comment(line)
    }
    require(wanted, f"{only} lists no pages. Write one page's name on each line.")
    missing = [name for name in wanted if name not in present]
    require(
        not missing,
        f"{only} lists pages that {data} lacks: {name_some(missing)}. Write just one page's name "
        "on each line, such as a01-000u.",
    )
    return wanted


class Matches(NamedTuple):
    sources: list[Source]
    """Each image once, with the first XML file that describes it."""
    unused: list[str]
    """Why other files are not needed."""
    unreadable: list[str]


def match_images(xml_files: list[Path], image_root: Path | None, skip_unreadable: bool) -> Matches:
    """Every rank must call it."""

    def image_of(xml_file: Path) -> Path | str | UnreadableSample:
        try:
            document = read_document(xml_file)
            other = f"{xml_file} is not a PAGE, ALTO or IAM file."
            return find_scan(document, image_root).resolve() if document else other
        except UnreadableSample as error:
            require(skip_unreadable, f"{error} {HOW_TO_SKIP}")
            return UnreadableSample(str(error))

    sources, unique = dict[Path, Source](), UniqueNames()
    unused, unreadable = [], []
    for xml_file, image in zip(xml_files, map_on_ranks(image_of, xml_files, "file"), strict=True):
        if isinstance(image, UnreadableSample):
            unreadable.append(str(image))
        elif isinstance(image, str):
            unused.append(image)
        elif image in sources:
            unused.append(f"{xml_file} describes the same image as {sources[image].xml_file}.")
        else:  # two volumes may both have a page 0001
            sources[image] = Source(xml_file, image, unique(xml_file.stem))
    return Matches(list(sources.values()), unused, unreadable)


def map_pages(
    function: Callable[[Source, Document], Result],
    data: Path,
    image_root: Path | None,
    skip_unreadable: bool,
) -> tuple[list[Result], int]:
    """Apply it to each page of an export. The ranks share the work, and all get the results.

    Also returns how many pages could not be used. The log names them.
    """
    require(exists(data), f"No file or folder {data}. Check the path.")
    xml_files = find_xml_files(data, None)
    sources, unused, unreadable = match_images(xml_files, image_root, skip_unreadable)
    for note in unused + unreadable:
        log.warning(f"{note} It is skipped.")

    def of_page(source: Source) -> Result | UnreadableSample:
        try:
            document = read_document(source.xml_file)
            assert document is not None
            return function(source, document)
        except UnreadableSample as error:
            return UnreadableSample(str(error))

    results = []
    for result in map_on_ranks(of_page, sources, "page"):
        if isinstance(result, UnreadableSample):
            skip_or_refuse(result, skip_unreadable)
        else:
            results.append(result)
    return results, len(unreadable) + len(sources) - len(results)


def cut_pieces(
    source: Source, unit: Unit, mode: Mode, skipped: list[str], cut: Cut
) -> Iterator[Piece]:
    """A page's samples in reading order. What cannot be one is named in `skipped`."""
    document = read_document(source.xml_file)
    assert document is not None
    skipped += remarks_on_texts(document)
    scan, unmarked = Scan.open(document, source.image, mode, cut), list[Part]()
    if unit != "lines" and document.kind != "iam":
        scan, unmarked = _blank_untranscribed(scan, document)
        if unmarked and unit == "pages":
            skipped.append(f"{document.path} is left out: line {unmarked[0].id} {_UNMARKED}.")
            return
    if unit == "pages" and document.kind != "iam":  # an IAM form also shows its text in print
        texts = [_text(region, document, skipped) for region in document.regions]
        if text := "\n".join(filter(None, texts)):
            yield Piece(source.name, scan.pixels, text)
        else:
            skipped.append(f"{document.path} has no text.")
        return

    parts = document.lines if unit == "lines" else document.regions
    if not parts:
        skipped.append(f"{document.path} has no {unit}.")
    digits = max(2, len(str(len(parts) - 1)))
    for number, part in enumerate(parts):
        text = clean(part.text) if unit == "lines" else _text(part, document, skipped)
        is_mixed = any(line.element is other.element for line in part.lines for other in unmarked)
        flaw = scan.flaw(part) or (not text and "has no text")
        if flaw := flaw or (is_mixed and f"has a line that {_UNMARKED}"):
            skipped.append(f"{document.path}: {unit[:-1]} {part.id or number} {flaw}.")
        else:
            name = source.name if unit == "pages" else f"{source.name}-{number:0{digits}d}"
            pixels = scan.strip(part).pixels
            if unit == "lines" and (oddity := scan.oddity(part, pixels, text)):
                place = f"{document.path}, line {part.id or number}"
                skipped.append(Remark(f"{name} ({place}) {oddity}."))
            yield Piece(name, pixels, text)


def remarks_on_texts(document: Document) -> list[Remark]:
    return [
        Remark(
            f"{document.path}: line {line.id} ({line.text!r}) has no text of index 0, as others "
            "do. In OCR4all that is a machine's reading, and it is taken as the truth."
        )
        for line in unchecked_lines(document)
    ]


def _blank_untranscribed(scan: Scan, document: Document) -> tuple[Scan, list[Part]]:
    """Ink without a transcript would teach the network to skip lines.

    Also returns the lines that have neither a text nor a place.
    """
    written, blank, unmarked = list[Part](), list[Part](), list[Part]()
    for region in document.regions:
        if lines := [line for line in region.lines if clean(line.text)]:
            written += lines
            others = [line for line in region.lines if not clean(line.text)]
            blank += others
            unmarked += [line for line in others if not len(line.outline) and scan.flaw(line)]
        elif clean(region.text):
            written.append(region)
        else:
            blank += [region, *region.lines]
    return scan.without(blank, written) if blank else scan, unmarked


def _text(region: Part, document: Document, skipped: list[str]) -> str:
    texts = [clean(line.text) for line in region.lines]
    if not any(texts) and (own := clean(region.text, keep_line_breaks=True)):
        return own
    for number, (line, text) in enumerate(zip(region.lines, texts, strict=True)):
        if not text:
            skipped.append(f"{document.path}: line {line.id or number} has no text.")
    return "\n".join(filter(None, texts))
