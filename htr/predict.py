"""Transcribe images, or fill in the lines of PAGE and ALTO files."""

import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Literal

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from tyro.conf import Positional

from common.config import answer_help, parse_flags
from common.errors import require
from common.logs import log
from common.outputs import FOLDER, publish_predictions
from common.script import run_script

from .options import ReadingOptions


@dataclass(frozen=True, kw_only=True)
class Options(ReadingOptions):
    """Transcribe images, or with a line model fill in the lines of PAGE and ALTO files."""

    OUTPUTS = ReadingOptions.OUTPUTS | {"out": FOLDER}

    paths: Positional[tuple[Path, ...]]
    """Images, PAGE or ALTO files, or folders. A folder with images stands for those alone."""
    out: Path | None = None
    """Write a file for each input into this folder."""
    format: Literal["text", "page"] | None = None
    """Plain text or PAGE XML. By default an image gives text, and an XML file a filled-in copy."""
    plots: Path | None = None
    """Draw where each character was read from, into this folder. Slow on full pages."""
    image_root: Path | None = None
    """The folder with the XML files' scans, or with the images of an --alphabet list."""


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from common.distributed import pick_device
from common.errors import UnreadableSample
from common.files import write_text
from common.formats.folders import expand_paths, is_folder, walk_files
from common.formats.images import IMAGE_SUFFIXES
from common.inference import Inference

from .formats import alto, page_xml
from .formats.documents import Document
from .formats.scans import Scan, find_scan, read_document
from .formats.xml_files import write_xml
from .model import build_reader, load_trained
from .plots import draw_origins, trace_characters
from .reader import Reader, Reading

Format = Literal["text", "page"]
Record = dict[str, Any]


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

    def __call__(self, jobs: Sequence[Job]) -> list[Record]:
        self._check(jobs)
        images = [job for job in jobs if not job.is_xml]
        records = self._read_images(images) if images else []
        for job in jobs:
            try:
                records += self._fill_xml(job) if job.is_xml else []
            except UnreadableSample as error:
                hint = "To go on without it, pass --skip-unreadable."
                require(self.reader.inference.skip_unreadable, f"{error} {hint}")
                log.warning(f"{error} It is skipped.")
        require(records, "Nothing could be read. Check the files that the log names.")
        return records

    def _check(self, jobs: Sequence[Job]) -> None:
        """Refuse, before any work, what cannot be done or would lose a file."""
        first_of_name, inputs = dict[Path, Job](), {job.file.resolve() for job in jobs}
        for job in jobs:
            require(
                not (job.is_xml and self.reader.model.layout.reads_pages),
                f"{job.file} needs a line model, and this one reads pages. Name the page's image.",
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
        writes_xml = self.format == "page" or (job.is_xml and self.format is None)
        return job.output(out, ".xml" if writes_xml else ".txt")

    def _read_images(self, jobs: Sequence[Job]) -> list[Record]:
        canvas, records = self.reader.canvas, []
        readings = self.reader.read_files([job.file for job in jobs])
        for index, reading in readings.items():
            job = jobs[index]
            records.append(_record(job, reading))
            if self.out and self.format == "page":
                height, width = canvas.read(job.file).shape[:2]
                is_line = not self.reader.model.layout.reads_pages
                page = page_xml.new_page(
                    job.file.name, (height, width), reading.text, reading.confidence, is_line
                )
                write_xml(self._target(job, self.out), page)
            elif self.out:
                write_text(self._target(job, self.out), reading.text + "\n")
            if self.plots:
                self._plot(canvas.read(job.file), job.output(self.plots, "_origins.png"))
        return records

    def _fill_xml(self, job: Job) -> list[Record]:
        document = read_document(job.file)
        if document is None or document.kind == "iam":
            log.warning(f"{job.file} is neither PAGE nor ALTO. It is skipped.")
            return []
        require(
            self.format != "page" or document.kind == "page",
            f"{job.file} is ALTO, and is filled in as ALTO. Drop --format page.",
        )
        scan = Scan.open(document, find_scan(document, self.image_root), self.reader.canvas.mode)
        crops, lines = {}, document.lines
        for number, line in enumerate(lines):
            if flaw := scan.flaw(line):
                log.warning(f"{job.file}: line {line.id or number} {flaw}. It is left as it is.")
            else:
                crops[number] = scan.cut(line)
        if not lines:
            log.warning(f"{job.file} marks no lines. Segment the page first.")
        in_order = self.reader.read_pixels(list(crops.values()))
        readings = dict(zip(crops, in_order, strict=True))

        if self.out and self.format == "text":
            write_text(self._target(job, self.out), "".join(f"{r.text}\n" for r in in_order))
        elif self.out:
            _fill_in(document, readings)
            write_xml(self._target(job, self.out), document.root)
        if self.plots:
            for number, pixels in crops.items():
                self._plot(pixels, job.output(self.plots, f"-{number:02d}_origins.png"))
        return [_record(job, one, line=lines[number].id) for number, one in readings.items()]

    def _plot(self, pixels: np.ndarray, path: Path) -> None:
        fitted = self.reader.canvas.fit(pixels)
        draw_origins(fitted, trace_characters(self.reader, fitted), path)


def predict(options: Options) -> None:
    require(options.paths, "Name at least one image, XML file or folder, after the options.")
    require(options.out or not options.format, "--format is that of the files in --out. Add --out.")
    jobs, device = find_jobs(options.paths), pick_device(options.device)
    inference = Inference(device, options.batch_size, options.workers, options.skip_unreadable)
    trained = load_trained(options.checkpoint, options.cfg)
    trained.model.requires_grad_(False)
    reader = build_reader(trained, inference, options.alphabet, options.image_root)
    transcribe = Transcriber(reader, options.out, options.format, options.plots, options.image_root)
    records = transcribe(jobs)

    publish_predictions(records, map(_describe, records), options.json)
    if options.out:
        log.info(f"The transcripts are in {options.out}.")


def _describe(record: Record) -> str:
    place = f"{record['file']}#{record['line']}" if "line" in record else record["file"]
    return "\t".join([place, f"{record['confidence']:.2f}", record["text"].replace("\n", " ⏎ ")])


def find_jobs(paths: Sequence[Path]) -> list[Job]:
    """A folder stands for its images or, if it has none, for its XML files."""
    files: list[Path] = []
    for path in paths:
        has_images = is_folder(path) and any(walk_files(path, IMAGE_SUFFIXES))
        files += expand_paths([path], IMAGE_SUFFIXES if has_images else (".xml", *IMAGE_SUFFIXES))
    absolute = {Path(os.path.normpath(file.absolute())): file for file in files}
    root = os.path.commonpath([file.parent for file in absolute])
    return [Job(file, full.relative_to(root).with_suffix("")) for full, file in absolute.items()]


def _record(job: Job, reading: Reading, **more: str) -> Record:
    return {"file": str(job.file), **more, "text": reading.text, "confidence": reading.confidence}


def _fill_in(document: Document, readings: dict[int, Reading]) -> None:
    set_text = page_xml.set_text if document.kind == "page" else alto.set_text
    lines, texts = document.lines, {}
    for number, reading in readings.items():
        set_text(lines[number].element, reading.text, reading.confidence)
        texts[lines[number].element] = reading.text
    for region in document.regions:
        if region.text and any(line.element in texts for line in region.lines):
            # PAGE repeats the lines' text in their region.
            joined = "\n".join(texts.get(line.element, line.text) for line in region.lines)
            page_xml.set_text(region.element, joined)


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
