"""Turn transcribed scans, or a text and fonts, into training samples."""

import sys
from dataclasses import dataclass
from datetime import timedelta
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Literal

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from common.config import answer_help, parse_flags
from common.errors import UnreadableSample, require
from common.options import require_at_least
from common.script import run_script


@dataclass(frozen=True, kw_only=True)
class Options:
    """Cut pages, regions or lines from transcribed scans, or render them from a text.

    The same command continues an interrupted job. Under torchrun the ranks share the work.
    """

    data: Path
    """A PAGE, ALTO or IAM file, or a folder of them; or a .txt file to render."""
    out: Path
    """The folder for the images and their transcripts."""
    unit: Literal["pages", "regions", "lines"] = "lines"
    """What one sample shows."""
    max_height: int | None = None
    """Scale taller samples down to this height, so that training loads them quickly."""

    image_root: Path | None = None
    """The scans' folder. By default the XML file's own, the one above, or its forms/ or images/."""
    only: Path | None = None
    """A list of the pages to take, such as one of IAM's splits."""
    colour: bool = False
    """Keep the scans' colours."""
    skip_unreadable: bool = False
    """Leave out the files that cannot be used, and name them, instead of stopping."""

    fonts: tuple[Path, ...] = ()
    """Font files to render with, or folders of them. By default DejaVu Sans and Serif."""
    count: int = 1000
    """How many samples to render."""
    line_length: int = 50
    """The most characters in a rendered line."""
    page_lines: int = 8
    """The lines on a rendered page."""
    seed: int = 0
    """Decides the rendered passages and their looks."""


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

from collections.abc import Sequence
from dataclasses import field

from common.config import plain_values
from common.distributed import gather_objects, is_main, process_group, share_of
from common.errors import UserError, name_some
from common.files import atomic_write, write_text
from common.formats.images import write_image
from common.formats.prepared import claim_folder
from common.logs import log
from common.progress import progress_bar

from .canvas import resize
from .formats.cropping import Piece, cut_pieces, find_xml_files, match_images
from .rendering import Renderer


@dataclass
class SampleWriter:
    out: Path
    max_height: int | None
    written: int = 0
    kept: int = 0
    skipped: list[str] = field(default_factory=list)

    def keeps(self, name: str) -> bool:
        """Whether a sample is there already. Its transcript may have been corrected since."""
        exists = all((self.out / f"{name}{suffix}").exists() for suffix in (".png", ".txt"))
        self.kept += exists
        return exists

    def write(self, piece: Piece) -> None:
        name, pixels, text = piece
        height, width = pixels.shape[:2]
        if self.max_height and height > self.max_height:
            width = max(1, round(width * self.max_height / height))
            pixels = resize(pixels, self.max_height, width)
        if not (transcript := self.out / f"{name}.txt").exists():
            with atomic_write(transcript, sync=False) as file:
                file.write(f"{text}\n".encode())
        write_image(self.out / f"{name}.png", pixels)
        self.written += 1

    def finish(self, skipped_by_all: Sequence[str] = ()) -> None:
        """Sum up, and list what gave no sample. Every rank must call it."""
        writers = gather_objects(self)
        written, kept = sum(each.written for each in writers), sum(each.kept for each in writers)
        skipped = [*skipped_by_all, *(why for each in writers for why in each.skipped)]
        listing = self.out / "skipped.log"  # a .txt could be taken for a transcript
        if is_main():
            write_text(listing, "".join(f"{why}\n" for why in skipped))
        if not written + kept:
            raise UserError(f"Nothing gave a sample. {skipped[0]} {listing} names the rest.")
        log.info(f"{written + kept:,} samples are in {self.out}; {kept:,} were already.")
        if skipped:
            shown = name_some([why.rstrip(".") for why in skipped], 10)
            log.warning(f"Skipped {len(skipped):,}, as {listing} lists: {shown}.")


def prepare(options: Options) -> None:
    require(options.data.exists(), f"No file or folder {options.data}. Check the path.")
    require_at_least(options, 1, "max_height", "count", "line_length", "page_lines")
    require_at_least(options, 0, "seed")
    # The ranks wait for each other only at the end, perhaps for hours.
    with process_group("cpu", timeout=timedelta(days=2)):
        if options.data.is_file() and options.data.suffix.lower() == ".txt":
            render(options)
        else:
            require(not options.fonts, "--fonts is for rendering. Give a .txt file as --data.")
            crop(options)


def crop(options: Options) -> None:
    unused: list[str] = []
    xml_files = find_xml_files(options.data, options.only)
    sources = match_images(xml_files, options.image_root, options.skip_unreadable, unused)
    claim_folder(options.out, options.data, _settings(options, "colour", "only"))
    writer = SampleWriter(options.out, options.max_height)
    mode: Literal["RGB", "L"] = "RGB" if options.colour else "L"
    for index in progress_bar(share_of(len(sources)), unit="page"):
        try:
            for piece in cut_pieces(sources[index], options.unit, mode, writer.skipped):
                if not writer.keeps(piece.name):
                    writer.write(piece)
        except UnreadableSample as error:
            hint = "To go on without it, pass --skip-unreadable."
            require(options.skip_unreadable, f"{error} {hint}")
            writer.skipped.append(str(error))
    writer.finish(unused)


def render(options: Options) -> None:
    lines = 1 if options.unit == "lines" else options.page_lines
    renderer = Renderer(options.data, options.fonts, lines, options.line_length, options.seed)
    settings = _settings(options, "fonts", "line_length", "page_lines", "seed")
    claim_folder(options.out, options.data, settings)
    writer = SampleWriter(options.out, options.max_height)
    for number in progress_bar(share_of(options.count), unit="sample"):
        if not writer.keeps(name := f"rendered{number:06d}"):
            writer.write(Piece(name, *renderer(number)))
    writer.finish()


def _settings(options: Options, *names: str) -> dict[str, object]:
    """What must not change within one folder. Another source's pages could have the same names."""

    values = plain_values(options) | {"data": str(options.data.resolve())}
    return {name: values[name] for name in ("data", "unit", "max_height", *names)}


if __name__ == "__main__":
    run_script(lambda: prepare(parse_flags(Options)))
