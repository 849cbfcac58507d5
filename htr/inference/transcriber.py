"""Reading images, bare pages and marked pages, and writing what was read."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from xml.etree.ElementTree import Element

import numpy as np

from common.errors import UnreadableSample, name_some, require
from common.formats.images import StoredImage, encode_image
from common.inference import skip_or_refuse
from common.logs import log
from common.results import require_replaceable, write_result

from ..finder.cutting import FoundLine, LineCutter
from ..finder.judging import Judge
from ..formats import alto, page_xml
from ..formats.documents import Document, NewLine, PlacedWord, box_around
from ..formats.filling import FilledLine, fill_in
from ..formats.paged import read_page
from ..formats.scans import Cut, Scan, find_scan, read_document
from ..formats.strips import Strip
from ..formats.xml_files import name_of, write_xml
from ..pages.canvas import is_surely_page
from ..pages.pose import Pose
from ..text.reader import DOUBTFUL, Located, Reader, mean_confidence
from .jobs import Job
from .plots import draw_found, draw_origins, trace_characters

Format = Literal["text", "page", "alto"]
Record = dict[str, Any]


@dataclass(frozen=True)
class Transcriber:
    reader: Reader
    out: Path | None
    format: Format | None
    """None is text for an image, and its own format for an XML file."""
    plots: Path | None
    image_root: Path | None
    only_empty: bool
    model_name: str
    """For the XML files' metadata."""
    cut: Cut
    cutter: LineCutter | None
    """Without one, an image is read whole."""

    def __call__(self, jobs: Sequence[Job]) -> list[Record]:
        pages, skips = list[Job](), self.reader.inference.skip_unreadable
        for job in jobs:
            try:
                pages += job.by_page()
            except UnreadableSample as error:
                skip_or_refuse(error, skips)
        self._check(pages)
        records: dict[Job, list[Record] | None] = {}
        for job in sorted(pages, key=lambda job: job.is_xml):
            try:
                records[job] = self._read_xml(job) if job.is_xml else self._read_page(job)
            except UnreadableSample as error:
                skip_or_refuse(error, skips)
        records |= self._read_images([job for job, own in records.items() if own is None])
        rows = [row for own in records.values() for row in own or ()]
        require(rows or self.only_empty, "Nothing could be read. Check the log.")
        _name_badly_read({job: own for job, own in records.items() if own})
        return rows

    @property
    def reads_lines(self) -> bool:
        return not self.reader.model.layout.reads_pages

    def _check(self, jobs: Sequence[Job]) -> None:
        """Refuse, before any work, what cannot be done or would lose a file."""
        first_of_name, inputs = dict[Path, Job](), {job.file.resolve() for job in jobs}
        for job in jobs:
            require(
                self.reads_lines or not job.is_xml,
                f"{job.file} needs a line model, and this one reads pages. Name the page's image.",
            )
            require(
                self.reads_lines or self.format != "alto",
                "ALTO needs the lines' places, and a page model has none. Use --format page.",
            )
            twin = first_of_name.setdefault(job.name, job)
            require(
                twin is job or not (self.out or self.plots),
                f"{twin.file} and {job.file} would be saved under one name. Read them separately.",
            )
            for target in filter(Path.exists, self._targets(job)):
                require(
                    target.resolve() not in inputs,
                    f"--out {self.out} would replace {target}. Choose another folder.",
                )
            require_replaceable(self._targets(job))

    def _targets(self, job: Job) -> list[Path]:
        """Its transcript; and for a page of a document, the image that the XML describes."""
        writes_xml = self.format in ("page", "alto") or (job.is_xml and self.format is None)
        endings = [".xml" if writes_xml else ".txt"]
        if writes_xml and job.page:
            endings.append(".png")
        return [job.output(self.out, ending) for ending in endings] if self.out else []

    def _image_name(self, job: Job) -> str:
        return f"{job.name.name}.png" if job.page else job.file.name

    def _read_page(self, job: Job) -> list[Record] | None:
        """None for a file that is to be read whole."""
        if job.page:
            pixels = read_page(job.file, job.page, self.reader.canvas.mode)
            for target in self._targets(job)[1:]:
                write_result(target, encode_image(pixels, target.suffix))
        elif self.cutter and self.cutter.looks_at(StoredImage(job.file).size[::-1]):
            pixels = self.reader.canvas.read(job.file)
        else:
            return None
        if (found := self.cutter(pixels) if self.cutter else None) is None:
            return self._read_images([job], [pixels])[job] if job.page else None
        lines = self._read_found(job, pixels, found.lines, self._image_name(job), self.format)
        page = {
            "text": "\n".join(line["text"] for line in lines),
            "confidence": mean_confidence([(line["text"], line["confidence"]) for line in lines]),
            "words": [word for line in lines for word in line["words"]],
        }
        return [_source(job) | page | found.pose._asdict() | {"lines": lines}]

    def _read_found(
        self, job: Job, pixels: np.ndarray, found: list[FoundLine], name: str, kind: str | None
    ) -> list[Record]:
        read = self._read_strips(dict(enumerate(line.strip for line in found)), np.ones(2))
        found = [line for n, line in enumerate(found) if read[n].text]  # the others were stains
        readings = [one for one in read.values() if one.text]
        if not found:
            page = f", page {job.page}" if job.page else ""
            log.warning(f"No writing was found on {job.file}{page}.")
        new = [NewLine(line.block, line.baseline, line.strip.outline()) for line in found]
        if self.out and kind in ("page", "alto"):
            blocks = [list(own) for _, own in itertools.groupby(new, lambda line: line.block)]
            new_lines = alto.new_lines if kind == "alto" else page_xml.new_lines
            self._write_new(job, new_lines(name, (len(pixels), pixels.shape[1]), blocks), readings)
        elif self.out:
            write_result(self._targets(job)[0], "".join(f"{one.text}\n" for one in readings))
        if self.plots:
            draw_found(pixels, new, job.output(self.plots, "_lines.png"))
        return [
            {"line": f"line{n}", **_describe(one), "baseline": _points(line.baseline)}
            for n, (line, one) in enumerate(zip(found, readings, strict=True))
        ]

    def _read_images(
        self, jobs: Sequence[Job], decoded: Sequence[np.ndarray] = ()
    ) -> dict[Job, list[Record]]:
        """Each as a whole: one line for a line model."""
        records, pages = {}, []
        files = [job.file for job in jobs]
        for index, located in self.reader.locate(decoded if decoded else files).items():
            job, (reading, words) = jobs[index], located
            width, height = decoded[index].shape[1::-1] if decoded else StoredImage(job.file).size
            if self.reads_lines and is_surely_page((height, width)):
                pages.append(job.file)
            last = np.array([width - 1, height - 1])
            placed = [
                PlacedWord(text, sure, box_around(last * [(left, 0), (right, 1)]))
                for text, sure, left, right in words
            ]
            line = FilledLine(reading.text, reading.confidence, placed)
            pose = reading.pose._asdict() if self.reader.pose_of else {}
            records[job] = [_source(job) | _describe(line, self.reads_lines) | pose]
            name, size = self._image_name(job), (height, width)
            if self.out and self.format == "alto":
                self._write_new(job, alto.new_line(name, size), [line])
            elif self.out and self.format == "page":
                root = page_xml.new_page(name, size, line.text, line.confidence, self.reads_lines)
                self._write_new(job, root, [line] if self.reads_lines else [])
            elif self.out:
                write_result(self._targets(job)[0], reading.text + "\n")
            if self.plots:
                pixels = decoded[index] if decoded else self.reader.canvas.read(job.file)
                self._plot(reading.pose.upright(pixels), job.output(self.plots, "_origins.png"))
        if pages:
            log.warning(
                f"This model reads an image as one line, and these look like pages: "
                f"{name_some(pages)}. Drop --find-lines never, or give their PAGE or ALTO files."
            )
        return records

    def _write_new(self, job: Job, root: Element, lines: Sequence[FilledLine]) -> None:
        path = self._targets(job)[0]
        read = alto.read_alto if name_of(root) == "alto" else page_xml.read_page
        fill_in(read(root, path), dict(enumerate(lines)), self.model_name)
        write_xml(path, root)

    def _read_xml(self, job: Job) -> list[Record]:
        document = read_document(job.file)
        if document is None or document.kind == "iam":
            log.warning(f"{job.file} is neither PAGE nor ALTO. It is skipped.")
            return []
        image = find_scan(document, self.image_root)
        if self.cutter and self.cutter.always:
            pixels, kind = self.reader.canvas.read(image), self.format or document.kind
            found, pose = self.cutter(pixels) or ([], Pose())
            lines = self._read_found(job, pixels, found, image.name, kind)
            return [_source(job) | line | pose._asdict() for line in lines]
        require(
            self.format in (None, "text", document.kind),
            f"{job.file} is {document.kind.upper()}, and is filled in as that. "
            f"Drop --format {self.format}.",
        )
        scan = Scan.open(document, image, self.reader.canvas.mode, self.cut)
        return self._fill(job, document, scan)

    def _fill(self, job: Job, document: Document, scan: Scan) -> list[Record]:
        strips, lines = {}, document.lines
        for number, line in enumerate(lines):
            if self.only_empty and line.text.strip():
                continue
            if flaw := scan.flaw(line):
                log.warning(f"{job.file}: line {line.id or number} {flaw}. It is left as it is.")
            else:
                strips[number] = scan.strip(line)
        if not lines:
            log.warning(f"{job.file} marks no lines. To have them found, pass --find-lines always.")
        if Judge(self.reader.glance).is_negative([strip.pixels for strip in strips.values()]):
            strips = {n: strip._replace(pixels=~strip.pixels) for n, strip in strips.items()}
        readings = self._read_strips(strips, scan.scale)

        if self.out and self.format == "text":
            texts = {n: line.text for n, line in enumerate(lines) if self.only_empty}
            texts |= {number: one.text for number, one in readings.items()}
            write_result(self._targets(job)[0], "".join(f"{text}\n" for text in texts.values()))
        elif self.out:
            if readings:
                fill_in(document, readings, self.model_name)
            write_xml(self._targets(job)[0], document.root)
        if self.plots:
            for number, strip in strips.items():
                self._plot(strip.pixels, job.output(self.plots, f"-{number:02d}_origins.png"))
        return [_source(job) | {"line": lines[n].id} | _describe(r) for n, r in readings.items()]

    def _read_strips(self, strips: Mapping[int, Strip], scale: np.ndarray) -> dict[int, FilledLine]:
        in_order = self.reader.locate([strip.pixels for strip in strips.values()]).values()
        pairs = zip(strips.items(), in_order, strict=True)
        return {number: _place(located, strip, scale) for (number, strip), located in pairs}

    def _plot(self, pixels: np.ndarray, path: Path) -> None:
        fitted = self.reader.canvas.fit(pixels)
        draw_origins(fitted, trace_characters(self.reader, fitted), path)


def _name_badly_read(records: Mapping[Job, list[Record]]) -> None:
    doubtful = []
    for job, rows in records.items():
        lines = [(row["text"], row["confidence"]) for row in rows]
        if any(text for text, _ in lines) and (sure := mean_confidence(lines)) < DOUBTFUL:
            doubtful.append((sure, f"{job.file}{f'#page{job.page}' if job.page else ''}"))
    if doubtful:
        names = name_some([f"{name} ({sure:.2f})" for sure, name in sorted(doubtful)], 10)
        log.warning(
            f"{len(doubtful):,} of {len(records):,} are probably read badly, by their confidence: "
            f"{names}. Transcribe five such pages, and fine-tune with --cfg finetune_pages."
        )


def _place(located: Located, strip: Strip, scale: np.ndarray) -> FilledLine:
    """A line's reading, with its words in the XML file's coordinates."""
    reading, words = located
    placed = [
        PlacedWord(text, confidence, strip.quadrilateral(left, right).clip(0) / scale)
        for text, confidence, left, right in words
    ]
    return FilledLine(reading.text, reading.confidence, placed)


def _source(job: Job) -> Record:
    return {"file": str(job.file)} | ({"page": job.page} if job.page else {})


def _describe(read: FilledLine, has_words: bool = True) -> Record:
    words = [
        {"text": text, "confidence": confidence, "outline": _points(outline)}
        for text, confidence, outline in read.words
    ]
    record: Record = {"text": read.text, "confidence": read.confidence}
    return record | ({"words": words} if has_words else {})


def _points(points: np.ndarray) -> list[list[int]]:
    return points.round().astype(int).tolist()
