"""Turn transcribed scans, or a text and fonts, into training samples."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from common.config import parse_flags
from common.distributed import is_main, object_from_main, process_group
from common.errors import HOW_TO_SKIP, UserError, require
from common.files import write_text
from common.formats.folders import exists, is_file, is_folder, read_bytes
from common.formats.images import IMAGE_SUFFIXES, Mode, read_image, write_image
from common.formats.parquet import find_tables
from common.formats.prepared import record_settings
from common.formats.splits import refuse_mixed_splits, refuse_unread_split_files
from common.logs import log
from common.options import plain_values, unless
from common.results import is_result, write_result
from common.script import run_script
from common.scripts.options import PreparingOptions
from common.scripts.preparing import LONG_WAIT, Job, Preparing, Work, report_skipped
from common.scripts.preparing.tables import convert_tables

from . import migrations
from .formats.corrections import Corrections, TableCorrections, describe
from .formats.cropping import (
    Piece,
    Remark,
    Unit,
    cut_pieces,
    find_xml_files,
    match_images,
    read_split,
)
from .formats.iam import is_line_table, read_line_table
from .formats.rendering import Renderer
from .formats.samples import recorded_cut, write_origins
from .pages.canvas import no_taller


@dataclass(frozen=True, kw_only=True)
class Options(PreparingOptions):
    """Cut pages, regions or lines from transcribed scans, or render them from a text.

    The same command continues the job, or follows changes in --data.
    Under torchrun the ranks share the work.
    """

    data: Path
    """PAGE, ALTO or IAM files, IAM's lines.txt, Parquet tables, or a .txt file to render."""
    out: Path
    """The folder for the images and their transcripts."""
    pack: bool = False
    """Write a few large tars in place of many files. Every script reads them as the folder."""
    unit: Unit = "lines"
    """What one sample shows."""
    cut: Literal["auto", "even", "outline"] = "auto"
    """Cut lines at the size of their writing, or by their outlines. auto: even in a new folder."""
    max_height: PositiveInt | None = None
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
    count: PositiveInt = 1000
    """How many samples to render."""
    line_length: PositiveInt = 50
    """The most characters in a rendered line."""
    page_lines: PositiveInt = 8
    """The lines on a rendered page."""
    seed: NonNegativeInt = 0
    """Decides the rendered passages and their looks."""

    @property
    def renders(self) -> bool:
        return self._is_text and not self.is_iam_table

    @property
    def is_iam_table(self) -> bool:
        return self._is_text and is_line_table(self.data)

    @property
    def _is_text(self) -> bool:
        return self.data.suffix.lower() == ".txt" and is_file(self.data)

    def unused(self) -> dict[str, str]:
        if not self.renders:
            of_texts = ("count", "line_length", "page_lines", "seed")
            unused = dict.fromkeys(of_texts, "a .txt as --data")
            return unused | unless(self.unit == "lines", "--unit lines", "cut")
        of_scans = ("image_root", "only", "colour", "cut", "skip_unreadable")
        unused = dict.fromkeys(of_scans, "scans as --data")
        return unused | unless(self.unit != "lines", "--unit pages", "page_lines")


def prepare(options: Options) -> None:
    require(exists(options.data), f"No file or folder {options.data}. Check the path.")
    with process_group("cpu", timeout=LONG_WAIT):
        if options.renders:
            render(options)
        elif options.is_iam_table:
            copy_iam_lines(options)
        elif tables := find_tables(options.data):
            require(
                not options.max_height,
                "A table's images are copied as they are. Drop --max-height.",
            )
            convert_tables(
                tables,
                options.data,
                options.out,
                class_folder=None,
                pack=options.pack,
                remove_missing=options.remove_missing,
                edits=TableCorrections(options.out),
            )
        else:
            require(not options.fonts, "--fonts is for rendering. Give a .txt file as --data.")
            crop(options)


def crop(options: Options) -> None:
    xml_files = find_xml_files(options.data, options.only)
    if is_folder(options.data) and not options.only:
        names = (file.relative_to(options.data).as_posix() for file in xml_files)
        refuse_mixed_splits(options.data, names, fix := "List one split's pages for --only.")
        refuse_unread_split_files(options.data, fix)
    sources, unused, unreadable = match_images(xml_files, options.image_root, skip_unreadable=True)
    if not sources:  # most often --image-root is missing, which must not empty the folder
        raise UserError(f"Nothing gave a sample. {(unreadable or unused)[0]}")
    rule = (recorded_cut(options.out) or "even") if options.cut == "auto" else options.cut
    rule = object_from_main(rule) if options.unit == "lines" else "outline"
    _record_settings(options, "colour", "only", cut=rule)
    root = options.data if is_folder(options.data) else options.data.parent
    jobs = [Job(s.name, (s.xml_file, s.image), str(s.xml_file.relative_to(root))) for s in sources]

    def cut(index: int, notes: list[str]) -> Iterable[Piece]:
        mode: Mode = "RGB" if options.colour else "L"
        return cut_pieces(sources[index], options.unit, mode, notes, rule)

    _update(options, "page", jobs, [job.recipe for job in jobs], cut, unused, unreadable)


def copy_iam_lines(options: Options) -> None:
    require(options.unit == "lines", f"{options.data} has lines. For pages, give IAM's folder.")
    lines = read_line_table(options.data, options.image_root)
    if options.only:
        present = {name for line in lines for name in (line.name, line.form)}
        wanted = read_split(options.only, options.data, present)
        lines = [line for line in lines if line.name in wanted or line.form in wanted]
    found = [line for line in lines if exists(line.image)]
    require(found, f"There is no {lines[0].image}. Pass IAM's lines/ as --image-root.")
    lost = [f"{line.image} does not exist." for line in lines if not exists(line.image)]
    _record_settings(options, "colour", "only")
    jobs = [Job(line.name, (line.image,), line.text) for line in found]

    def copy(index: int, _: list[str]) -> Iterable[Piece]:
        name, _form, image, text = found[index]
        return [Piece(name, read_image(image, "RGB" if options.colour else "L"), text)]

    _update(options, "line", jobs, [line.name for line in found], copy, unreadable=lost)


def render(options: Options) -> None:
    lines = 1 if options.unit == "lines" else options.page_lines
    renderer = Renderer(options.data, options.fonts, lines, options.line_length, options.seed)
    _record_settings(options, "fonts", "line_length", "page_lines", "seed")
    recipe = str([zlib.crc32(read_bytes(path)) for path in (options.data, *renderer.words_of)])
    names = [f"rendered{number:06d}" for number in range(options.count)]
    jobs = [Job(name, (), recipe) for name in names]
    _update(options, "sample", jobs, names, lambda n, _: [Piece(names[n], *renderer(n))])


def _update(
    options: Options,
    unit: str,
    jobs: Sequence[Job],
    pages: Sequence[str],
    pieces_of: Callable[[int, list[str]], Iterable[Piece]],
    unused: Sequence[str] = (),
    unreadable: Sequence[str] = (),
) -> None:
    """Bring the samples up to date, and list what gave none. `pages` name the jobs' sources."""
    out, corrections = options.out, Corrections(options.out, pages)
    listing = out / "skipped.log"  # a .txt could be taken for a transcript

    def make(index: int, draft: Path) -> dict[str, Any]:
        notes: list[str] = []
        pieces = list(pieces_of(index, notes))
        taken = corrections.take(pages[index], samples := list(map(describe, pieces)))
        for name, pixels, text in pieces:
            write_image(draft / f"{name}.png", no_taller(pixels, options.max_height))
            write_text(draft / f"{name}.txt", f"{taken.get(name, (0, text))[1]}\n", sync=False)
        identities = [identity for identity, _ in taken.values()]
        remarks = [note for note in notes if isinstance(note, Remark)]
        notes = [note for note in notes if not isinstance(note, Remark)]
        facts = {"page": pages[index], "samples": samples, "notes": notes, "taken": identities}
        return facts | ({"remarks": remarks} if remarks else {})

    with Preparing(out, options.data, options.remove_missing) as preparing:
        records, problems, blocked = preparing.update(
            Work(
                unit,
                jobs,
                make,
                IMAGE_SUFFIXES,
                editable=(".txt",),
                before_removal=corrections.collect,
                pack=options.pack,
                in_threads=unit != "sample",  # FreeType's fonts have state
                source_of=lambda record: record.facts["page"],
            )
        )
        facts = [records[job.name].facts for job in jobs if job.name in records]
        notes = (note for each in facts for note in each["notes"])
        skipped = [*unreadable, *problems.values(), *unused, *notes]
        if is_main():
            _name_remarks([line for each in facts for line in each.get("remarks", ())], out)
            corrections.conclude(records.values())
            if unit == "page":
                names = {each["page"]: [s[0] for s in each["samples"]] for each in facts}
                write_origins(out, names)
    count, skipped = object_from_main((sum(len(each["samples"]) for each in facts), skipped))

    if count:
        log.info(f"{count:,} samples are in {out}.")
    bad = [] if options.skip_unreadable else [*unreadable, *problems.values()]
    report_skipped(listing, skipped, unit, is_all=not (count or blocked or bad))
    if bad:
        more = f" {listing} names {len(bad) - 1:,} more." if len(bad) > 1 else ""
        raise UserError(f"{bad[0]} {HOW_TO_SKIP}{more}")


def _name_remarks(remarks: list[str], out: Path) -> None:
    if is_result(listing := out / "to_check.log"):
        listing.unlink()
    if remarks:
        write_result(listing, "".join(f"{remark}\n" for remark in remarks), is_report=True)
        log.warning(
            f"Check {len(remarks):,} sample(s), as {listing} lists: {' '.join(remarks[:5])}"
        )


def _record_settings(options: Options, *names: str, cut: str = migrations.UNRECORDED_CUT) -> None:
    """What must not change within one folder. Another source's pages could have the same names."""
    values = plain_values(options) | {"data": str(options.data.resolve())}
    settings = {name: values[name] for name in ("data", "unit", "max_height", *names)}
    record_settings(options.out, options.data, settings | migrations.cut_as_settings(cut))


if __name__ == "__main__":
    run_script(lambda: prepare(parse_flags(Options)))
