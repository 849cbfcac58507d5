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

from common.errors import require
from common.flags import parse_flags
from common.logs import log
from common.script import run_script

from .options import ReadingOptions


@dataclass(frozen=True, kw_only=True)
class Options(ReadingOptions):
    """Transcribe images, or with a line model fill in the lines of PAGE and ALTO files."""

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


def predict(options: Options) -> None:
    from common.distributed import pick_device
    from common.files import write_json
    from common.inference import Inference

    from .model import build_reader, load_trained
    from .transcription import Transcriber, find_jobs

    require(options.paths, "Name at least one image, XML file or folder, after the options.")
    require(options.out or not options.format, "--format is that of the files in --out. Add --out.")
    jobs, device = find_jobs(options.paths), pick_device(options.device)
    inference = Inference(device, options.batch_size, options.workers, options.skip_unreadable)
    trained = load_trained(options.checkpoint, options.cfg)
    trained.model.requires_grad_(False)
    reader = build_reader(trained, inference, options.alphabet, options.image_root)
    transcribe = Transcriber(reader, options.out, options.format, options.plots, options.image_root)
    records = transcribe(jobs)

    if options.json:
        write_json(options.json, records)
        log.info(f"Wrote {len(records):,} result(s) to {options.json}.")
    else:
        for record in records:
            place = f"{record['file']}#{record['line']}" if "line" in record else record["file"]
            print(
                place, f"{record['confidence']:.2f}", record["text"].replace("\n", " ⏎ "), sep="\t"
            )
    if options.out:
        log.info(f"The transcripts are in {options.out}.")


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
