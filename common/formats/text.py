"""The text reader: lines and rows of a file, however it was saved."""

import csv
import functools
import io
import itertools
import json
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from ..doubts import doubt
from ..errors import UserError, name_some, require
from ..files import kind_of
from ..logs import log
from .folders import is_file, is_folder, open_file, span_of
from .names import split_named_in

_DELIMITERS = "\t;,|"
_SPLIT_COLUMN = ("split", "set", "subset", "partition", "usage", "dataset", "datasets", "phase")
_MOST_TITLE_LINES = 5
_NEARLY = 0.85
_LONGEST_LINE = 100_000
MAX_JSON_BYTES = 100_000_000

# What spreadsheets, pandas, R and SQL write into an empty cell. "none" and "Nan" can be names.
_NO_VALUE = re.compile(r"|[-?\u2013\u2014]+|NA|<NA>|NaN|nan|NULL|null|\\N|(?i:#?n/a|#[a-z/0]+[!?])")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The number and stripped text of each line that holds more than separators."""
    try:
        with _open_text(path) as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:  # UTF-16 without its mark, or not text at all
                    raise _not_text(path)
                line = line.strip()
                if line.strip(' "' + _DELIMITERS):
                    yield number, line
    except UnicodeDecodeError:
        raise _not_text(path) from None


def read_table_lines(path: Path) -> Iterator[tuple[int, str]]:
    """`read_lines`, with a limit: splitting a row of megabytes takes long, and gives nothing."""
    number = 0
    for number, line in read_lines(path):
        if len(line) > _LONGEST_LINE:
            raise UserError(
                f"{path}, line {number} has {len(line):,} characters, and the limit is "
                f"{_LONGEST_LINE:,}. Check that it is the right file, with one row on each line."
            )
        if not line.startswith("```"):  # copied from a page, or from a chat
            yield number, line
    require(number, f"{path} is empty. Write its rows in, or copy it again.")


def read_text(path: Path) -> str:
    """A whole file, with its line ends as "\\n"."""
    try:
        with _open_text(path) as file:
            return file.read()
    except UnicodeDecodeError:
        raise _not_text(path) from None


def _open_text(path: Path) -> io.TextIOWrapper:
    if not is_file(path):
        inside = f"{path} is a folder or an archive. Name a file in it, as {path / 'NAME.txt'}."
        raise UserError(inside if is_folder(path) else f"No file {path}. Check the path.")
    return io.TextIOWrapper(open_file(path), encoding="utf-8-sig")


def _not_text(path: Path) -> UserError:
    if not (kind := kind_of(path)):
        return UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    fix = {
        "a tar archive": "To read it as a folder, end its name with .tar",
        "a zip archive": "To read it as a folder, end its name with .zip",
        "a compressed archive": "Unpack it, and give the folder",
        "a Parquet table": "Convert it with prepare.py, and give its --out",
    }.get(kind, "Give a .txt or .csv file")
    return UserError(f"{path} is {kind}, and a text file belongs here. {fix}.")


def read_json(path: Path) -> Any:
    require(
        not is_file(path) or span_of(path).size <= MAX_JSON_BYTES,
        f"{path} has more than {MAX_JSON_BYTES:,} bytes, which is the most for JSON. "
        "Check that it is the right file, or split the data set.",
    )
    require((text := read_text(path)).strip(), f"{path} is empty. Copy or download it again.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Copy or download it again.") from None


def read_columns(
    path: Path, *columns: tuple[str, ...], optional: int = 0, is_one_set: bool = False
) -> Iterator[tuple[int, str]]:
    """`read_lines`, for a table whose header may put the columns in any order, among others.

    Each of `columns` gives the names that one goes by, in lower-case letters and digits. Below a
    header that names them all, the rows come as if the file had just these, in this order.
    It need not name the last `optional` ones. If the table `is_one_set`, no other column may put
    its rows into several splits.
    """
    lines = read_table_lines(path)
    top = list(itertools.islice(lines, _MOST_TITLE_LINES + 1))
    for above, (_, line) in enumerate(top[:_MOST_TITLE_LINES]):
        below = next((row for _, row in top[above + 1 :] if not is_comment(row)), "")
        names = [re.sub("[^a-z0-9]", "", name.lower()) for name in split_fields(line.lstrip("# "))]
        places = [next((names.index(n) for n in known if n in names), -1) for known in columns]
        # In `file,who`, the second column is the label, whatever it is called.
        is_by_position = -1 in places and places[0] == 0 and len(names) == len(places)
        if -1 in places[: len(places) - optional] or is_by_position:
            continue
        places = [at for at in places if at >= 0]
        if len(names) > len(places) and not _is_above_its_rows(line, below, len(places)):
            continue
        rows: Iterable[tuple[int, str]] = itertools.chain(top[above + 1 :], lines)
        if places == list(range(len(names))):
            return iter(rows)
        delimiter = _delimiter(line)
        for at in range(len(names)) if is_one_set else ():
            if names[at] in _SPLIT_COLUMN and at not in places:
                rows = _of_one_split(path, rows, at, delimiter)
        return (_pick(path, *r, places, names, delimiter) for r in rows if not is_comment(r[1]))
    return itertools.chain(top, lines)


def _of_one_split(
    path: Path, rows: Iterable[tuple[int, str]], column: int, delimiter: str
) -> Iterator[tuple[int, str]]:
    kinds, kind_of_cell = set(), functools.cache(split_named_in)
    for number, line in rows:
        kind = kind_of_cell("".join(_split(line, delimiter)[column:][:1]))
        if kind and kind not in kinds:
            kinds.add(kind)
            if len(kinds) == 2:
                doubt(
                    f"{path}, line {number}: a column puts the rows into the splits "
                    f"{' and '.join(sorted(kinds))}. Save each split's rows as a file."
                )
        yield number, line


def _is_above_its_rows(line: str, below: str, known_names: int) -> bool:
    """Tells a header with further columns from `My image list`, and from `my image 1.jpg`."""
    if is_comment(line) or re.search(r"\.\w{3,4}\b", line):
        return False
    if _delimiter(line) != " ":
        return _delimiter(line) in below
    return known_names > 1 and len(split_fields(line)) == len(split_fields(below))


def _pick(
    path: Path, number: int, line: str, places: list[int], names: list[str], delimiter: str
) -> tuple[int, str]:
    delimiter = delimiter if delimiter in line else _delimiter(line)
    fields, has_spaces = _split(line, delimiter), delimiter == " "
    lacking = [names[at] for at in places if at >= len(fields) or not fields[at]]
    if lacking or (has_spaces and len(fields) > len(names)):
        problem = f"has no {lacking[0]}" if lacking else "has more columns than the header"
        raise UserError(
            f"{path}, line {number}: `{line[:120]}` {problem}. Fill in each of the header's "
            "columns, with commas or tabs between them."
        )
    cells = (f'"{f}"' if re.search(r"[\t;,|]", f) else f for f in map(fields.__getitem__, places))
    return number, "\t".join(cells)


def require_label(label: str, path: Path, number: int) -> None:
    if _NO_VALUE.fullmatch(label):
        found = f"`{label}` stands for a missing label" if label else "the label is missing"
        raise UserError(f"{path}, line {number}: {found}. Write it in, or remove the row.")


def refuse_alike_labels(labels: Iterable[str], path: Path, lines: Mapping[str, int] = {}) -> None:
    """`Cat` beside `cat` is a slip, though `A` and `a` are two letters. `lines` place them."""
    first_alike: dict[str, str] = {}
    for label in labels:
        spelling = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        spelling = " ".join(spelling.replace("_", " ").split())
        if (first := first_alike.setdefault(spelling, label)) != label and len(spelling) > 1:
            where = f"{path}, line {lines[label]}" if label in lines else path
            doubt(f"{where}: {first!a} and {label!a} would be two classes. Spell them alike.")
            return


def pass_over_rows(path: Path, names: Mapping[int, str], known: Collection[str]) -> None:
    """For the lines that name no class of the data. One that nearly does is a slip."""
    folded = [name.casefold() for name in known]
    for number, name in names.items():
        spelling = unicodedata.normalize("NFKC", name).casefold()
        if not re.search(r"\d", name) and (near := get_close_matches(spelling, folded, 1, _NEARLY)):
            doubt(f"{path}, line {number}: there is no class `{name[:80]}`. Write {near[0]}.")
    if names:
        log.warning(f"{path}: line {name_some(list(names))} names no class of the data: unused.")


def number_labels(labels: Collection[str]) -> tuple[np.ndarray, list[str]]:
    """Each label's position among the sorted classes, and those. "07" is 7, and 10 follows 9."""
    numbers = {label: whole_number(label) for label in set(labels)}
    numeric = None not in numbers.values()
    names = {label: str(number) if numeric else label for label, number in numbers.items()}
    classes = sorted(set(names.values()), key=int if numeric else None)
    position = {name: index for index, name in enumerate(classes)}
    return np.array([position[names[label]] for label in labels], np.int32), classes


def split_fields(line: str) -> list[str]:
    """A row's fields, split at tabs, semicolons, commas or bars if it has any, else at spaces.

    Quotes protect separators, as in CSV. Empty fields at the end are dropped.
    """
    return _split(line, _delimiter(line))


def _delimiter(line: str) -> str:
    unquoted = re.sub(r'"[^"]*"', "", line) if '"' in line else line
    return next((each for each in _DELIMITERS if each in unquoted), " ")


def _split(line: str, delimiter: str) -> list[str]:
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
    if re.fullmatch(r"[-+]?[0-9](\.[0-9]+)?[eE]\+(0?[0-9]|1[0-4])", field):
        return int(float(field)) if float(field).is_integer() else None
    return None


def read_rows(path: Path, *columns: tuple[str, ...]) -> Iterator[tuple[int, list[str]]]:
    """The number and fields of each row of a table with numbers in it, below any header."""
    in_header, lines = True, read_columns(path, *columns) if columns else read_table_lines(path)
    for count, (number, line) in enumerate(lines):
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
    """A table of whole numbers as an int64 array of rows × columns. A header may reorder them."""
    try:  # NumPy reads a clean file of millions of rows twenty times as fast
        with _open_text(path) as file, warnings.catch_warnings(action="error"):
            table = np.loadtxt(file, np.int64, comments=None, ndmin=2)
        if table.shape[1] == len(columns):
            return table
    except (ValueError, OSError, Warning):
        pass

    def numbers() -> Iterator[int | None]:
        for number, fields in read_rows(path, *((name,) for name in columns)):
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
