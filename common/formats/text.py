"""The text reader: lines and rows of a file, however it was saved."""

import csv
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..errors import UserError, require

_DELIMITERS = "\t;,|"
_MOST_TITLE_LINES = 5


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The number and stripped text of each line that holds more than separators."""
    require(path.is_file(), f"No file {path}. Check the path.")
    not_utf8 = UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:  # UTF-16 without its mark, or not text at all
                    raise not_utf8
                line = line.strip()
                if line.strip(' "' + _DELIMITERS):
                    yield number, line
    except UnicodeDecodeError:
        raise not_utf8 from None


def read_text(path: Path) -> str:
    """A whole file, with its line ends as "\\n"."""
    require(path.is_file(), f"No file {path}. Check the path.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def split_fields(line: str) -> list[str]:
    """A row's fields, split at tabs, semicolons, commas or bars if it has any, else at spaces.

    Quotes protect separators, as in CSV. Empty fields at the end are dropped.
    """
    unquoted = re.sub(r'"[^"]*"', "", line) if '"' in line else line
    delimiter = next((each for each in _DELIMITERS if each in unquoted), " ")
    if '"' in line and len(line) <= csv.field_size_limit():
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        fields = line.split(None if delimiter == " " else delimiter)
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def is_comment(line: str) -> bool:
    return line == "#" or line.startswith(("# ", "##", "#\t"))


def whole_number(field: str) -> int | None:
    """The value of "12", a spreadsheet's "12.0" or NumPy's "1.2e+01"; None for anything else."""
    if match := re.fullmatch(r"([-+]?[0-9]{1,18})(\.0*)?", field):
        return int(match[1])
    if re.fullmatch(r"[-+]?[0-9]\.[0-9]+[eE]\+(0?[0-9]|1[0-4])", field):
        return int(float(field)) if float(field).is_integer() else None
    return None


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and fields of each row of a table with numbers in it, below any header."""
    in_header = True
    for count, (number, line) in enumerate(read_lines(path)):
        if is_comment(line):
            continue
        fields = split_fields(line)
        in_header = in_header and is_header(fields, count)
        if not in_header:
            yield number, fields


def is_header(fields: list[str], lines_above: int) -> bool:
    """A title or a row of column names: near the top, and not ending in a number."""
    ends_in_number = bool(fields) and re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?", fields[-1])
    return lines_above < _MOST_TITLE_LINES and not ends_in_number


def read_integer_table(path: Path, columns: tuple[str, ...]) -> np.ndarray:
    """A table of whole numbers as an int64 array of rows × columns."""
    try:  # NumPy reads a clean file of millions of rows twenty times as fast
        with warnings.catch_warnings(action="error"):
            table = np.loadtxt(path, np.int64, comments=None, ndmin=2, encoding="utf-8-sig")
        if table.shape[1] == len(columns):
            return table
    except (ValueError, OSError, Warning):
        pass

    def numbers() -> Iterator[int | None]:
        for number, fields in read_rows(path):
            values = [whole_number(field) for field in fields]
            require(
                len(values) == len(columns) and None not in values,
                f"{path}, line {number}: cannot read `{' '.join(fields)[:80]}`. "
                f"Write each row as whole numbers: {', '.join(columns)}.",
            )
            yield from values

    table = np.fromiter(numbers(), np.int64).reshape(-1, len(columns))
    require(len(table), f"{path} has no rows. Copy or download it again.")
    return table
