"""Tables for people to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from .files import write_text


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write UTF-8 CSV. Text that a spreadsheet would run as a formula gets a leading `'`."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in (header, *rows))
    write_text(path, text.getvalue())


def _as_text(value: object) -> object:
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
