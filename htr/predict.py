"""Transcribe images and documents, or fill in the lines of PAGE and ALTO files."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from common.config import parse_flags
from common.distributed import pick_device
from common.errors import require
from common.inference import Inference
from common.logs import log
from common.script import run_script
from common.scripts.outputs import FOLDER, publish_predictions
from common.scripts.predicting import Predictor, Row

from .finder.cutting import LineCutter
from .formats.scans import Cut
from .formats.transcripts import Spelling
from .inference.jobs import Job, find_jobs
from .inference.language_model import BeamSearch, read_language_model
from .inference.options import ReadingOptions
from .inference.transcriber import Transcriber
from .pages.framing import canvas_of
from .text.reader import Reader, mean_confidence
from .weights import Trained, choose_alphabet, load_trained


@dataclass(frozen=True, kw_only=True)
class Options(ReadingOptions):
    """Transcribe scans, or with a line model fill in the lines of PAGE and ALTO files."""

    OUTPUTS = ReadingOptions.OUTPUTS | {"out": FOLDER}

    paths: Positional[tuple[Path, ...]]
    """Images, PDFs, PAGE or ALTO files, or folders. For a line model an export means its XML."""
    out: Path | None = None
    """Write a file for each input into this folder."""
    format: Literal["text", "page", "alto"] | None = None
    """By default an image gives plain text, and an XML file a filled-in copy."""
    only_empty: bool = False
    """In XML files, read only the lines that have no text yet."""
    plots: Path | None = None
    """Draw the lines that were found, or else where each character was read from, into this."""
    image_root: Path | None = None
    """The folder with the XML files' scans, or with the images of an --alphabet list."""


class TextPredictor(Predictor):
    def __init__(self, options: Options) -> None:
        inference = Inference.of(options, pick_device(options.device))
        trained = load_trained(options.checkpoint, options.cfg)
        trained.model.requires_grad_(False)
        reader = build_reader(trained, inference, options.alphabet, options.image_root, options)
        outputs = (options.out, options.format, options.plots)
        name = "/".join(options.checkpoint.parts[-3:])  # the run, and none of the user's folders
        cutting = (cut_of(trained), build_cutter(trained, reader, options))
        self.transcribe = Transcriber(
            reader, *outputs, options.image_root, options.only_empty, name, *cutting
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
        words = (
            {"words": [w for page in parts for w in page["words"]]} if "words" in rows[0] else {}
        )
        return whole | words | {"pages": parts}


def cut_of(trained: Trained) -> Cut:
    return "even" if trained.cfg.cut == "even" else "outline"


def build_cutter(trained: Trained, reader: Reader, options: ReadingOptions) -> LineCutter | None:
    always = options.find_lines == "always"
    if trained.model.layout.reads_pages:
        require(not always, f"{options.checkpoint} reads whole pages. Drop --find-lines always.")
        return None
    device, right_to_left = reader.inference.device, reader.alphabet.right_to_left
    cutter = LineCutter(options.finder, device, always, cut_of(trained), right_to_left)
    if options.finder != ReadingOptions.finder:
        cutter.finder  # noqa: B018 (a wrong file is refused before any work)
    return None if options.find_lines == "never" else cutter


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
    finder = options.finder if options else ReadingOptions.finder
    canvas = canvas_of(cfg, None if options and options.find_lines == "never" else finder)
    return Reader(trained.model.to(inference.device), alphabet, canvas, inference, search)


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
    finding = (transcribe.reads_lines, options.image_root, transcribe.cutter is not None)
    records = transcribe(find_jobs(options.paths, *finding))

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
