"""Labelled files, from a folder for each class or from a list of `path label` lines."""

import re
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import UserError, require
from ..files import require_folder, subfolders, walk_files
from .strings import PackedStrings
from .text import is_comment, is_header, read_lines, split_fields, whole_number

_LONGEST_ROW = 10_000
_COLUMN_NAMES = (
    ("path", "filepath", "imagepath", "file", "filename", "image", "video"),
    ("label", "class", "identity", "person", "target"),
)


@dataclass(frozen=True)
class LabelledFiles:
    root: Path
    paths: PackedStrings
    """Relative to `root`, unless a list gave them as absolute."""
    labels: np.ndarray
    """int32 positions in `classes`, so without gaps."""
    classes: list[str]
    """The sorted folder names, or the list's own labels."""

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> Path:
        return self.root / self.paths[index]


def fingerprint(labels: np.ndarray) -> str:
    """Describes a data set by its labels, which moving it leaves alone."""
    checksum = zlib.crc32(np.ascontiguousarray(labels, np.int32).data)
    return f"{len(labels):,} samples with label checksum {checksum:08x}"


def scan_class_folders(root: Path, suffixes: tuple[str, ...]) -> LabelledFiles:
    """A class for each subfolder of `root` that holds such files, at any depth."""
    require_folder(root)
    paths, counts, classes = PackedStrings(), [], []
    for name in subfolders(root):
        before = len(paths)
        for file in walk_files(root / name, suffixes):
            paths.append(f"{name}/{file}")
        if len(paths) > before:
            classes.append(name)
            counts.append(len(paths) - before)
    require(
        classes,
        f"{root} has no subfolders with {', '.join(suffixes[:4])} or similar files. "
        "Give the folder that holds one folder for each class, or a list of `path label` lines.",
    )
    labels = np.repeat(np.arange(len(classes), dtype=np.int32), counts)
    return LabelledFiles(root, paths, labels, classes)


def read_labelled_list(
    path: Path, suffixes: tuple[str, ...], root: Path | None = None
) -> LabelledFiles:
    """Read `path label` lines. Paths are relative to `root`, by default the list's folder."""
    paths, seen_order, first_seen = PackedStrings(), array("i"), dict[str, int]()
    first_line_of_kind: dict[bool, int] = {}
    for number, file, label in labelled_rows(path, suffixes):
        if label not in first_seen:
            first_seen[label] = len(first_seen)
            first_line_of_kind.setdefault(whole_number(label) is None, number)
        paths.append(file)
        seen_order.append(first_seen[label])
    require(first_seen, f"{path} lists no files. Write one `path label` on each line.")
    if len(first_line_of_kind) > 1:
        raise UserError(
            f"{path}: the label in line {first_line_of_kind[False]} is a whole number, and that "
            f"in line {first_line_of_kind[True]} is not. Use numbers throughout, or names."
        )

    # "7", "07" and "7.0" are one class, and 10 comes after 9.
    keys: list = [
        label if True in first_line_of_kind else whole_number(label) for label in first_seen
    ]
    position = {key: index for index, key in enumerate(sorted(set(keys)))}
    labels = np.array([position[key] for key in keys], np.int32)[np.frombuffer(seen_order, np.intc)]
    files = LabelledFiles(root or path.parent, paths, labels, [str(key) for key in position])
    # Checking millions of files would take minutes; a few tell whether the root is right.
    require(
        any(files.path(i).exists() for i in range(0, len(files), max(1, len(files) // 20))),
        f"{path} lists files that do not exist, such as {files.path(0)}. "
        "Pass the folder that its paths start from as --image-root.",
    )
    return files


def labelled_rows(
    path: Path, suffixes: tuple[str, ...], *, label_optional: bool = False
) -> Iterator[tuple[int, str, str]]:
    """The line number, path and label of each row of a list. A label that may lack is "".

    A path may hold spaces and separators, so it is found by its ending, one of `suffixes`.
    """
    endings = "|".join(map(re.escape, suffixes))
    row = re.compile(rf'"?(.+(?:{endings}))(?:\s*")? *([\s,;|])(.*)', re.IGNORECASE)
    names_file = re.compile(rf"(?:{endings})\b", re.IGNORECASE)
    in_header, columns = True, None
    for count, (number, line) in enumerate(read_lines(path)):
        file, _, label = line.rpartition(" ")
        is_usual = label.isdecimal() and file.endswith(suffixes) and file[0] not in '#"'
        if columns or not is_usual:  # which takes several times as long
            if is_comment(line):
                continue
            if in_header and not names_file.search(line) and is_header(split_fields(line), count):
                columns = _named_columns(split_fields(line))
                continue
            entry = _by_columns(line, columns) if columns else _by_ending(line, row)
            if label_optional and not (entry or columns):
                entry = line.rstrip(' \t,;|"').lstrip('"'), ""
            if not (entry and entry[0].lower().endswith(suffixes)):
                raise UserError(
                    f"{path}, line {number}: cannot read `{line[:120]}`. Write a file's path and "
                    f"then one label, as in `folder/0001{suffixes[0]} 0`, or call two of the "
                    "columns `path` and `label` in a header."
                )
            file, label = entry
        in_header = False
        yield number, file.replace("\\", "/"), label


def _by_ending(line: str, row: re.Pattern[str]) -> tuple[str, str] | None:
    match = row.fullmatch(line) if len(line) <= _LONGEST_ROW else None
    # The separator after the path parts the rest too: with commas, a label may hold spaces.
    fields = split_fields(match[3].lstrip(" \t,;|") + match[2]) if match else []
    return (match[1].strip(), fields[0]) if match and len(fields) == 1 else None


def _named_columns(header: list[str]) -> tuple[int, int] | None:
    """Where a header puts the path and the label, if it does and they are not simply the two."""
    names = [re.sub("[^a-z]", "", name.lower()) for name in header]
    paths, labels = (
        [names.index(name) for name in known if name in names] for known in _COLUMN_NAMES
    )
    if not (paths and labels) or (paths[0], labels[0], len(names)) == (0, 1, 2):
        return None
    return paths[0], labels[0]


def _by_columns(line: str, columns: tuple[int, int]) -> tuple[str, str] | None:
    fields = split_fields(line)
    complete = max(columns) < len(fields) and fields[columns[1]]
    return (fields[columns[0]], fields[columns[1]]) if complete else None
