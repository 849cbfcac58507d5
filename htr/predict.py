"""Transcribe images and documents, or fill in the lines of PAGE and ALTO files."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from common.config import parse_flags
from common.distributed import pick_device
from common.errors import require
from common.logs import log
from common.script import run_script
from common.scripts.outputs import publish_predictions
from common.scripts.predicting import Predictor, Row

from .inference.jobs import Job, find_jobs
from .inference.loading import ReadingOptions, load_reader
from .inference.transcriber import Format, Transcriber
from .text.reader import mean_confidence


@dataclass(frozen=True, kw_only=True)
class Options(ReadingOptions):
    """Transcribe scans, or with a line model fill in the lines of PAGE and ALTO files."""

    OUTPUTS = ReadingOptions.OUTPUTS | {"out": "folder"}

    paths: Positional[tuple[Path, ...]]
    """Images, PDFs, PAGE or ALTO files, or folders. For a line model an export means its XML."""
    out: Path | None = None
    """Write a file for each input into this folder."""
    format: Format | None = None
    """By default an image gives plain text, and an XML file a filled-in copy."""
    only_empty: bool = False
    """In XML files, read only the lines that have no text yet."""
    plots: Path | None = None
    """Draw the lines that were found, or else where each character was read from, into this."""
    image_root: Path | None = None
    """The folder with the XML files' scans, or with the images of an --alphabet list."""


class TextPredictor(Predictor):
    def __init__(self, options: Options) -> None:
        _, reader, cut, cutter = load_reader(
            options, options.image_root, pick_device(options.device)
        )
        self.transcribe = Transcriber(
            reader,
            out=options.out,
            format=options.format,
            plots=options.plots,
            image_root=options.image_root,
            only_empty=options.only_empty,
            model_name="/".join(options.checkpoint.parts[-3:]),  # none of the user's folders
            cut=cut,
            cutter=cutter,
        )

    def rows(self, files: Sequence[Path]) -> list[Row]:
        return self.transcribe([Job(file, Path(file.stem)) for file in files])

    def join(self, file: Path, rows: list[Row]) -> Row:
        parts = [{key: value for key, value in row.items() if key != "file"} for row in rows]
        if file.suffix.lower() == ".xml":
            return {"text": "\n".join(line["text"] for line in parts), "lines": parts}
        if "page" not in rows[0]:
            return rows[0]
        confidence = mean_confidence([(page["text"], page["confidence"]) for page in parts])
        whole = {"text": "\n\n".join(page["text"] for page in parts), "confidence": confidence}
        if "words" in rows[0]:
            whole["words"] = [word for page in parts for word in page["words"]]
        return whole | {"pages": parts}


def load_predictor(checkpoint: Path | str, device: str = "auto", **options: Any) -> TextPredictor:
    """A function from images to their `text`. `options` are this script's, as `language_model`."""
    return TextPredictor.load(Options, checkpoint, device, options)


def predict(options: Options) -> None:
    require(options.paths, "Name at least one image, XML file or folder, after the options.")
    require(options.out or not options.format, "--format is that of the files in --out. Add --out.")
    require(
        not (options.only_empty and options.find_lines == "always"),
        "--only-empty keeps the marked lines, and --find-lines always ignores them. Keep one.",
    )
    transcribe = TextPredictor(options).transcribe
    finds_lines = transcribe.cutter is not None
    jobs = find_jobs(options.paths, transcribe.reads_lines, options.image_root, finds_lines)
    records = transcribe(jobs)

    publish_predictions(records, (line for row in records for line in _printed(row)), options.json)
    if options.out:
        log.info(f"The transcripts are in {options.out}.")


def _printed(record: Row) -> Iterator[str]:
    """A bare page is printed line by line, as a marked one is."""
    page = f"#page{record['page']}" if "page" in record else ""
    for row in record.get("lines") or [record]:
        place = record["file"] + page + (f"#{row['line']}" if "line" in row else "")
        yield "\t".join([place, f"{row['confidence']:.2f}", row["text"].replace("\n", " ⏎ ")])


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
