"""Parquet tables as the model hub ships image data sets: an image in each row, with a label."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, name_some, require
from ..files import reading
from ..logs import warn_once
from .folders import all_files, is_file, is_folder, open_file
from .names import SAMPLE_SUFFIXES, split_named_in

IMAGE_COLUMN = ("image", "img", "jpg", "png")
TEXT_COLUMN = ("text", "transcription", "transcript", "label", "txt")
_ROWS_AT_ONCE = 64
_MOST_ILLUSTRATIONS = 20


class Row(NamedTuple):
    number: int
    image: bytes | None
    value: str | None
    """Its class, by name if the table has names, or its text. None if it has none."""


def find_tables(data: Path) -> list[Path]:
    """Empty unless `data` is a table, or a folder whose samples are in tables."""
    if not is_folder(data):
        return [data] if data.suffix.lower() == ".parquet" and is_file(data) else []
    tables, pictures = list[str](), list[str]()
    for name in all_files(data):
        if not name.lower().endswith((".parquet", *SAMPLE_SUFFIXES)):
            continue
        (tables if name.lower().endswith(".parquet") else pictures).append(name)
        if len(pictures) > _MOST_ILLUSTRATIONS:
            return []
    if pictures:  # the tables are then labels, unless they are named as the hub names them
        tables = [name for name in tables if split_named_in(name) and "metadata" not in name]
    if pictures and tables:
        warn_once(f"{data} holds tables, so {name_some(pictures, 3)} beside them is ignored.")
    folders = (name.split("/")[:-1] for name in tables)
    versions = sorted({"/".join(p for p in parts if not split_named_in(p)) for parts in folders})
    if len(versions) > 1:
        raise UserError(
            f"{data} holds tables in several folders, which may be versions of the same images. "
            f"Give one, such as {data / versions[-1]}, or move the tables into one."
        )
    return [data / name for name in tables]


def read_table(path: Path, value_column: tuple[str, ...]) -> Iterator[Row]:
    """`value_column` gives the names that the label's or the text's column goes by."""
    with _opened(path) as table:
        columns = [_column(path, table, names) for names in (IMAGE_COLUMN, value_column)]
        class_names, number = _class_names(table, columns[1]), 0
        for batch in table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
            for image, value in zip(*(batch[name].to_pylist() for name in columns), strict=True):
                image = image.get("bytes") if isinstance(image, dict) else image
                require(
                    not isinstance(value, list | dict | bytes),
                    f"{path}: the column {columns[1]} holds more than one label or text in a row.",
                )
                if class_names and isinstance(value, int):
                    value = class_names[value] if 0 <= value < len(class_names) else None
                image = image if isinstance(image, bytes) else None
                yield Row(number, image, None if value is None else str(value))
                number += 1


def check_table(path: Path, value_column: tuple[str, ...]) -> None:
    with _opened(path) as table:
        for names in (IMAGE_COLUMN, value_column):
            _column(path, table, names)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"Reading {path} needs pyarrow. Run: pip install pyarrow") from None
    with open_file(path) as file:
        try:
            with reading(path):
                yield pyarrow.parquet.ParquetFile(file)
        except (pyarrow.ArrowException, OSError):
            raise UserError(f"{path} is truncated or not Parquet. Download it again.") from None


def _column(path: Path, table: Any, names: tuple[str, ...]) -> str:
    present = {name.lower().replace("_", ""): name for name in table.schema_arrow.names}
    if not (found := [present[name] for name in names if name in present]):
        raise UserError(
            f"{path} has no column called {' or '.join(names[:3])}, only "
            f"{name_some(list(present.values()), 10)}. Rename the one that is meant."
        )
    return found[0]


def _class_names(table: Any, column: str) -> list[str]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        features = json.loads(table.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        uses = Counter(names := [str(name).strip() for name in features[column]["names"]])
        # ImageNet has two classes called crane.
        return [name if uses[name] == 1 else f"{name} ({n})" for n, name in enumerate(names)]
    return []
