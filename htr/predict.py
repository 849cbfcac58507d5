"""Transcribe images, or fill in the lines of PAGE and ALTO files."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from common.config import answer_help, parse_flags
from common.errors import require
from common.logs import log
from common.script import run_script
from common.scripts.outputs import FOLDER, publish_predictions

from .reading_options import ReadingOptions


@dataclass(frozen=True, kw_only=True)
class Options(ReadingOptions):
    """Transcribe images, or with a line model fill in the lines of PAGE and ALTO files."""

    OUTPUTS = ReadingOptions.OUTPUTS | {"out": FOLDER}

    paths: Positional[tuple[Path, ...]]
    """Images, PAGE or ALTO files, or folders. With a line model, an export stands for its XML."""
    out: Path | None = None
    """Write a file for each input into this folder."""
    format: Literal["text", "page", "alto"] | None = None
    """By default an image gives plain text, and an XML file a filled-in copy."""
    only_empty: bool = False
    """In XML files, read only the lines that have no text yet."""
    plots: Path | None = None
    """Draw where each character was read from, into this folder. Slow on full pages."""
    image_root: Path | None = None
    """The folder with the XML files' scans, or with the images of an --alphabet list."""


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

import contextlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from common.distributed import pick_device
from common.errors import UnreadableSample, name_some
from common.files import write_text
from common.formats.folders import expand_paths, is_folder, walk_files
from common.formats.images import StoredImage
from common.inference import Inference, skip_or_refuse
from common.scripts.predicting import Predictor, Row

from .canvas import Canvas
from .formats import alto, page_xml
from .formats.documents import PlacedWord, box_around
from .formats.filling import FilledLine, fill_in
from .formats.scans import SCAN_SUFFIXES, Scan, find_scan, read_document
from .formats.strips import Strip
from .formats.transcripts import Spelling
from .formats.xml_files import write_xml
from .language_model import BeamSearch, read_language_model
from .plots import draw_origins, trace_characters
from .reader import Located, Reader
from .weights import Trained, choose_alphabet, load_trained

Format = Literal["text", "page", "alto"]
Record = dict[str, Any]
_TALLEST_LINE = 400


class Job(NamedTuple):
    file: Path
    name: Path
    """Its outputs' path within a folder, before their ending."""

    @property
    def is_xml(self) -> bool:
        return self.file.suffix.lower() == ".xml"

    def output(self, folder: Path, ending: str) -> Path:
        return folder / f"{self.name}{ending}"


@dataclass(frozen=True)
class Transcriber:
    reader: Reader
    out: Path | None = None
    format: Format | None = None
    """None is text for an image, and its own format for an XML file."""
    plots: Path | None = None
    image_root: Path | None = None
    only_empty: bool = False
    model_name: str = "OrigamiNet"
    """For the XML files' metadata."""

    def __call__(self, jobs: Sequence[Job]) -> list[Record]:
        self._check(jobs)
        records = self._read_images([job for job in jobs if not job.is_xml])
        for job in jobs:
            try:
                records += self._fill_xml(job) if job.is_xml else []
            except UnreadableSample as error:
                skip_or_refuse(error, self.reader.inference.skip_unreadable)
        require(records or self.only_empty, "Nothing could be read. Check the log.")
        return records

    def _check(self, jobs: Sequence[Job]) -> None:
        """Refuse, before any work, what cannot be done or would lose a file."""
        first_of_name, inputs = dict[Path, Job](), {job.file.resolve() for job in jobs}
        for job in jobs:
            require(
                not (job.is_xml and self.reader.model.layout.reads_pages),
                f"{job.file} needs a line model, and this one reads pages. Name the page's image.",
            )
            require(
                not (self.format == "alto" and self.reader.model.layout.reads_pages),
                "ALTO needs the lines' places, and a page model has none. Use --format page.",
            )
            twin = first_of_name.setdefault(job.name, job)
            require(
                twin is job or not (self.out or self.plots),
                f"{twin.file} and {job.file} would be saved under one name. Read them separately.",
            )
            if self.out and (target := self._target(job, self.out)).exists():
                require(
                    target.resolve() not in inputs
                    and target.parent.resolve() != job.file.parent.resolve(),
                    f"--out {self.out} would replace {target}. Choose another folder.",
                )

    def _target(self, job: Job, out: Path) -> Path:
        writes_xml = self.format in ("page", "alto") or (job.is_xml and self.format is None)
        return job.output(out, ".xml" if writes_xml else ".txt")

    def _read_images(self, jobs: Sequence[Job]) -> list[Record]:
        records, pages, is_line = [], [], not self.reader.model.layout.reads_pages
        for index, (reading, words) in self.reader.locate([job.file for job in jobs]).items():
            job = jobs[index]
            width, height = StoredImage(job.file).size
            pages += [job.file] * (is_line and height > max(_TALLEST_LINE, width / 2))
            last = np.array([width - 1, height - 1])
            placed = [
                PlacedWord(text, sure, box_around(last * [(left, 0), (right, 1)]))
                for text, sure, left, right in words
            ]
            line = FilledLine(reading.text, reading.confidence, placed)
            records.append(_record(job, line, is_line))
            if self.out and self.format in ("page", "alto"):
                self._write_new_xml(job, self._target(job, self.out), (height, width), line)
            elif self.out:
                write_text(self._target(job, self.out), reading.text + "\n")
            if self.plots:
                pixels = self.reader.canvas.read(job.file)
                self._plot(pixels, job.output(self.plots, "_origins.png"))
        if pages:
            log.warning(
                f"This model reads an image as one line, and these look like pages: "
                f"{name_some(pages)}. Mark their lines, and give the PAGE or ALTO files."
            )
        return records

    def _write_new_xml(self, job: Job, path: Path, size: tuple[int, int], line: FilledLine) -> None:
        if self.format == "alto":
            document = alto.read_alto(alto.new_line(job.file.name, size), path)
        else:
            is_line = not self.reader.model.layout.reads_pages
            root = page_xml.new_page(job.file.name, size, line.text, line.confidence, is_line)
            document = page_xml.read_page(root, path)
        fill_in(document, {0: line} if document.lines else {}, self.model_name)
        write_xml(path, document.root)

    def _fill_xml(self, job: Job) -> list[Record]:
        document = read_document(job.file)
        if document is None or document.kind == "iam":
            log.warning(f"{job.file} is neither PAGE nor ALTO. It is skipped.")
            return []
        require(
            self.format in (None, "text", document.kind),
            f"{job.file} is {document.kind.upper()}, and is filled in as that. "
            f"Drop --format {self.format}.",
        )
        scan = Scan.open(document, find_scan(document, self.image_root), self.reader.canvas.mode)
        strips, lines = {}, document.lines
        for number, line in enumerate(lines):
            if self.only_empty and line.text.strip():
                continue
            if flaw := scan.flaw(line):
                log.warning(f"{job.file}: line {line.id or number} {flaw}. It is left as it is.")
            else:
                strips[number] = scan.strip(line)
        if not lines:
            log.warning(f"{job.file} marks no lines. Segment the page first.")
        in_order = self.reader.locate([strip.pixels for strip in strips.values()]).values()
        readings = {
            number: _place(located, strip, scan.scale)
            for (number, strip), located in zip(strips.items(), in_order, strict=True)
        }

        if self.out and self.format == "text":
            texts = {n: line.text for n, line in enumerate(lines) if self.only_empty}
            texts |= {number: one.text for number, one in readings.items()}
            write_text(self._target(job, self.out), "".join(f"{text}\n" for text in texts.values()))
        elif self.out:
            if readings:
                fill_in(document, readings, self.model_name)
            write_xml(self._target(job, self.out), document.root)
        if self.plots:
            for number, strip in strips.items():
                self._plot(strip.pixels, job.output(self.plots, f"-{number:02d}_origins.png"))
        return [_record(job, one, True, line=lines[number].id) for number, one in readings.items()]

    def _plot(self, pixels: np.ndarray, path: Path) -> None:
        fitted = self.reader.canvas.fit(pixels)
        draw_origins(fitted, trace_characters(self.reader, fitted), path)


class TextPredictor(Predictor):
    def __init__(self, options: Options) -> None:
        inference = Inference.of(options, pick_device(options.device))
        trained = load_trained(options.checkpoint, options.cfg)
        trained.model.requires_grad_(False)
        reader = build_reader(trained, inference, options.alphabet, options.image_root, options)
        outputs = (options.out, options.format, options.plots)
        name = "/".join(options.checkpoint.parts[-3:])  # the run, and none of the user's folders
        self.transcribe = Transcriber(
            reader, *outputs, options.image_root, options.only_empty, name
        )

    def rows(self, files: Sequence[Path]) -> list[Row]:
        return self.transcribe([Job(file, Path(file.stem)) for file in files])

    def join(self, file: Path, rows: list[Row]) -> Row:
        if file.suffix.lower() != ".xml":
            return rows[0]
        lines = [{key: value for key, value in row.items() if key != "file"} for row in rows]
        return {"text": "\n".join(line["text"] for line in lines), "lines": lines}


def build_reader(
    trained: Trained,
    inference: Inference,
    alphabet_source: Path | None = None,
    image_root: Path | None = None,
    options: ReadingOptions | None = None,
) -> Reader:
    """`options` may ask for a language model."""
    alphabet, cfg, search = choose_alphabet(trained, alphabet_source, image_root), trained.cfg, None
    if options and options.language_model:
        spelling = Spelling(cfg.normalization, cfg.delete_characters)
        grams = read_language_model(options.language_model, alphabet, spelling, options.lm_order)
        search = BeamSearch(grams, options.lm_weight, options.lm_bonus, options.beam)
    return Reader(trained.model.to(inference.device), alphabet, Canvas.of(cfg), inference, search)


def load_predictor(checkpoint: Path | str, device: str = "auto", **options: Any) -> TextPredictor:
    """A function from images to their `text`. `options` are this script's, as `language_model`."""
    return TextPredictor.load(Options, checkpoint, device, options)


def predict(options: Options) -> None:
    require(options.paths, "Name at least one image, XML file or folder, after the options.")
    require(options.out or not options.format, "--format is that of the files in --out. Add --out.")
    transcribe = TextPredictor(options).transcribe
    reads_lines = not transcribe.reader.model.layout.reads_pages
    records = transcribe(find_jobs(options.paths, reads_lines, options.image_root))

    publish_predictions(records, map(_describe, records), options.json)
    if options.out:
        log.info(f"The transcripts are in {options.out}.")


def _describe(record: Record) -> str:
    place = f"{record['file']}#{record['line']}" if "line" in record else record["file"]
    return "\t".join([place, f"{record['confidence']:.2f}", record["text"].replace("\n", " ⏎ ")])


def find_jobs(
    paths: Sequence[Path], reads_lines: bool = False, image_root: Path | None = None
) -> list[Job]:
    """For a line model a folder stands for its PAGE and ALTO files, and else for its images."""
    files: list[Path] = []
    for path in paths:
        has_images = is_folder(path) and any(walk_files(path, SCAN_SUFFIXES))
        found = expand_paths([path], SCAN_SUFFIXES if has_images else (".xml", *SCAN_SUFFIXES))
        files += (has_images and reads_lines and _layout_files(path, found, image_root)) or found
    absolute = {Path(os.path.normpath(file.absolute())): file for file in files}
    root = os.path.commonpath([file.parent for file in absolute])
    return [Job(file, full.relative_to(root).with_suffix("")) for full, file in absolute.items()]


def _layout_files(folder: Path, images: list[Path], image_root: Path | None) -> list[Path]:
    files, described = [], set()
    for file in (folder / name for name in walk_files(folder, (".xml",))):
        files.append(file)
        with contextlib.suppress(UnreadableSample):  # it is named when its turn comes
            if (document := read_document(file)) and document.kind != "iam":
                described.add(find_scan(document, image_root).resolve())
            else:
                files.pop()
    if files and (others := [image for image in images if image.resolve() not in described]):
        log.warning(
            f"{len(others):,} image(s) in {folder} have no PAGE or ALTO file, and are not read: "
            f"{name_some(others)}. To read one as a single line, name it."
        )
    return files


def _place(located: Located, strip: Strip, scale: np.ndarray) -> FilledLine:
    """A line's reading, with its words in the XML file's coordinates."""
    reading, words = located
    placed = [
        PlacedWord(text, confidence, strip.quadrilateral(left, right).clip(0) / scale)
        for text, confidence, left, right in words
    ]
    return FilledLine(reading.text, reading.confidence, placed)


def _record(job: Job, read: FilledLine, has_words: bool, **more: str) -> Record:
    record = {"file": str(job.file), **more, "text": read.text, "confidence": read.confidence}
    words = [
        {"text": text, "confidence": confidence, "outline": outline.round().astype(int).tolist()}
        for text, confidence, outline in read.words
    ]
    return record | ({"words": words} if has_words else {})


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
