"""Converting Parquet tables into image files, which can be read at random. No pixel changes."""

import contextlib
import io
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from PIL import Image

from ...distributed import is_main, object_from_main
from ...errors import UserError
from ...files import UniqueNames, write_text, writing
from ...formats.lists import LABEL_COLUMN
from ...formats.names import IMAGE_SUFFIXES, folder_name, split_named_in
from ...formats.parquet import TEXT_COLUMN, Row, check_table, read_table
from ...formats.prepared import record_settings
from ...logs import log
from .engine import Preparing
from .jobs import Job, Work
from .records import Record

_SUFFIXES = {"PNG": ".png", "WEBP": ".webp", "GIF": ".gif", "BMP": ".bmp", "TIFF": ".tif"}


class Edits(Protocol):
    """Texts that people have corrected, which must outlast their table's next conversion."""

    def collect(self, records: list[Record]) -> None: ...

    def text_of(self, image: bytes, stated: str) -> str: ...


def convert_tables(
    tables: Sequence[Path],
    data: Path,
    out: Path,
    class_folder: Callable[[str], str] | None = str,
    pack: bool = False,
    remove_missing: bool = False,
    edits: Edits | None = None,
) -> None:
    """Write `[SPLIT/]CLASS/NAME.jpg`; or with no `class_folder`, NAME.jpg beside NAME.txt.

    `class_folder` gives a label's folder. Every rank must call it.
    """
    column = (*LABEL_COLUMN, "labels", "finelabel", "cls") if class_folder else TEXT_COLUMN
    for table in tables:
        check_table(table, column)
    record_settings(out, data, {"source": "parquet"}, record_name="converted.json")
    root = data.parent if tables == [data] else data
    paths = [table.relative_to(root).with_suffix("").as_posix() for table in tables]
    splits, unique = [split_named_in(path) or "other" for path in paths], UniqueNames()
    folders = [f"{split}/" if len(set(splits)) > 1 else "" for split in splits]
    stems = [unique(table.stem.lstrip(".")) for table in tables]

    def make(index: int, draft: Path) -> dict[str, int]:
        counts = Counter[str]()
        for row in preparing.until_stopped(read_table(tables[index], column)):
            if lack := _lack(row):
                counts[lack] += 1
                continue
            assert row.image and row.value
            folder = folders[index] + (
                f"{folder_name(class_folder(row.value))}/" if class_folder else ""
            )
            path = draft / f"{folder}{stems[index]}-r{row.number:07d}{_suffix(row.image)}"
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(row.image)
            if not class_folder:
                text = edits.text_of(row.image, row.value) if edits else row.value
                write_text(path.with_suffix(".txt"), f"{text}\n", sync=False)
            counts[""] += 1
        return counts

    jobs = [
        Job(p, (table,), f + s)
        for p, table, f, s in zip(paths, tables, folders, stems, strict=True)
    ]
    with Preparing(out, data, remove_missing) as preparing:
        work = Work("table", jobs, make, IMAGE_SUFFIXES, pack=pack)
        if edits:
            work = replace(work, editable=(".txt",), before_removal=edits.collect)
        records = preparing.update(work).records
    counts = Counter[str]()
    for name, record in records.items() if is_main() else ():
        counts.update(record.facts)
        for lack in record.facts.keys() - {""}:
            log.warning(f"{record.facts[lack]:,} row(s) of {name} {lack}, and are left out.")
    if not (count := object_from_main(counts[""])):
        raise UserError(f"No row of {data} has an image with a label. Give another split.")
    parts = " and ".join(str(out / folder) for folder in sorted(set(folders)))
    log.info(f"{count:,} images are in {parts}.")


def _lack(row: Row) -> str:
    if not row.image:
        return "hold no image"
    return "have no label" if (row.value or "").strip() in ("", "-1", "nan") else ""


def _suffix(image: bytes) -> str:
    """A damaged image is written too, and named by whoever reads it."""
    with contextlib.suppress(Exception), Image.open(io.BytesIO(image)) as opened:
        return _SUFFIXES.get(opened.format or "", ".jpg")
    return ".jpg"
