"""Labelled files, from a folder for each class or from a list of `path label` lines."""

import os
import re
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..doubts import doubt
from ..errors import UserError, name_some, require
from ..logs import log, warn_once
from .folders import exists, require_folder, subfolders, top_files, walk_files
from .names import PackedStrings, composed
from .sidecars import read_sidecars
from .splits import refuse_mixed_splits, refuse_unread_split_files, split_folders
from .text import (
    is_comment,
    is_header,
    number_labels,
    read_columns,
    refuse_alike_labels,
    require_label,
    split_fields,
    whole_number,
)

LIST_EACH_SPLIT = "Give a list of `path label` lines for each split."
_LONGEST_ROW = 10_000
_LABEL_TABLE = re.compile(
    r"labels?\.(txt|[ct]sv|jsonl?)|(metadata|annotations?)\.([ct]sv|jsonl)", re.IGNORECASE
)
PATH_COLUMN = (
    *("path", "filepath", "imagepath", "videopath", "file", "filename", "image", "video"),
    *("imagename", "videoname", "img", "imageid", "folder", "directory"),
)
LABEL_COLUMN = (
    *("label", "class", "identity", "person", "target", "classname", "classid", "category"),
)
"""What a header may call them, the likeliest first."""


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

    def full_paths(self) -> Iterator[str]:
        return (os.path.join(self.root, path) for path in self.paths)  # noqa: PTH118


def fingerprint(labels: np.ndarray) -> str:
    """Describes a data set by its labels, which moving it leaves alone."""
    checksum = zlib.crc32(np.ascontiguousarray(labels, np.int32).data)
    return f"{len(labels):,} samples with label checksum {checksum:08x}"


def scan_class_folders(
    root: Path, suffixes: tuple[str, ...], compose: bool = False
) -> LabelledFiles:
    """A class for each subfolder of `root` that holds such files, at any depth.

    Samples that have their labels in files beside them, as in WebDataset, need no such folders.
    With `compose`, the classes' names and order do not depend on how accents are stored.
    """
    require_folder(root)
    if beside := read_sidecars(root, suffixes):
        return LabelledFiles(root, *beside)
    paths, counts, classes = PackedStrings(), [], []
    links: list[Path] = []
    ends: list[str] = []  # of each folder's files, which are enough to show a split's name
    for name in sorted(subfolders(root), key=composed if compose else None):
        if (root / name).is_symlink():
            links.append(root / name)
        before, folder = len(paths), None
        for file in walk_files(root / name, suffixes, links, root):
            paths.append(f"{name}/{file}")
            if folder != (folder := file.rpartition("/")[0]):
                ends.append(f"{name}/{file}")
        if len(paths) > before:
            ends.append(paths[-1])
            classes.append(name)
            counts.append(len(paths) - before)
    require(
        classes,
        f"{root} has no subfolders with {', '.join(suffixes[:4])} or similar files. "
        "Give the folder that holds one folder for each class, or a list of `path label` lines.",
    )
    _refuse_links_between_classes(root, classes, links)
    _check_class_folders(root, classes, suffixes)
    refuse_mixed_splits(root, ends, LIST_EACH_SPLIT)
    refuse_unread_split_files(root, LIST_EACH_SPLIT)
    labels = np.repeat(np.arange(len(classes), dtype=np.int32), counts)
    names = list(map(composed, classes)) if compose else classes
    twins = [name for name, count in Counter(names).items() if count > 1]
    require(
        not twins,
        f"{root} has {name_some(twins)} twice, with accents stored in two ways. Merge them.",
    )
    refuse_alike_labels(names, root)
    return LabelledFiles(root, paths, labels, names)


def _refuse_links_between_classes(root: Path, classes: list[str], links: list[Path]) -> None:
    real_root, known = root.resolve(), set(classes)
    for link in links:
        if (target := link.resolve()).is_relative_to(real_root):
            other = target.relative_to(real_root).parts[0]
            require(
                other not in known or other == link.relative_to(root).parts[0],
                f"{link} is a link into the class {other}, whose files would have two labels. "
                "Remove the link.",
            )


def _check_class_folders(root: Path, classes: list[str], suffixes: tuple[str, ...]) -> None:
    splits = split_folders(classes)
    # Among many, "test" may be a class. Beside a few others, or with classes inside, it is not.
    if splits and (len(classes) <= len(splits) + 1 or any(subfolders(root / s) for s in splits)):
        raise UserError(
            f"{root} holds the splits {name_some(sorted(splits))}, which would be taken for "
            f"classes. Give one of them, such as {root / splits[-1]}."
        )
    if not (root / classes[0]).is_dir():  # it may be an archive's name
        tables = list(filter(_LABEL_TABLE.fullmatch, top_files(root / classes[0], ("",))))
        require(
            not tables,
            f"{root / classes[0]} holds {name_some(tables)}, so its name may be no class. Unpack "
            "it, and give a list of `path label` lines; or remove that file.",
        )
    if loose := top_files(root, suffixes):
        warn_once(
            f"{len(loose):,} file(s) in {root} lie in no class's folder, and are ignored: "
            f"{name_some(loose, 3)}."
        )
    others = sorted(set(subfolders(root)).difference(classes))
    if empty := [name for name in others if _is_empty(root / name)]:
        doubt(
            f"The folder(s) {name_some(empty, 3)} in {root} are empty, so classes may be missing. "
            "Restore their files, or remove them."
        )
    elif others:
        log.info(f"No {suffixes[0]} or similar sample, and so no class: {name_some(others, 3)}.")


def _is_empty(folder: Path) -> bool:
    names = (name.lower() for _, _, files in os.walk(folder) for name in files)
    is_litter = (name.startswith(".") or name in ("thumbs.db", "desktop.ini") for name in names)
    return folder.is_dir() and all(is_litter)


def read_labelled_list(
    path: Path, suffixes: tuple[str, ...], root: Path | None = None
) -> LabelledFiles:
    """Read `path label` lines. Paths are relative to `root`, by default the list's folder."""
    paths, seen_order, first_seen = PackedStrings(), array("i"), dict[str, int]()
    first_line_of_kind, first_minus_one, lines = dict[bool, int](), 0, dict[str, int]()
    for number, file, label in labelled_rows(path, suffixes):
        if label not in first_seen:
            first_seen[label], lines[label] = len(first_seen), number
            if not first_minus_one and whole_number(label) == -1:
                first_minus_one = number
            first_line_of_kind.setdefault(whole_number(label) is None, number)
        paths.append(file)
        seen_order.append(first_seen[label])
    require(first_seen, f"{path} lists no files. Write one `path label` on each line.")
    if len(first_line_of_kind) > 1:
        raise UserError(
            f"{path}: the label in line {first_line_of_kind[False]} is a whole number, and that "
            f"in line {first_line_of_kind[True]} is not. Use numbers throughout, or names."
        )

    if True in first_line_of_kind:
        refuse_alike_labels(lines, path, lines)
    numbers, classes = number_labels(first_seen)
    require(
        not first_minus_one or classes == ["-1", "1"],
        f"{path}, line {first_minus_one}: -1 stands for a missing label. Write it in, or remove "
        "the row.",
    )
    labels = numbers[np.frombuffer(seen_order, np.intc)]
    files = LabelledFiles(root or path.parent, paths, labels, classes)
    # Checking millions of files would take minutes; a few tell whether the root is right.
    if not any(exists(files.path(i)) for i in range(0, len(files), max(1, len(files) // 20))):
        raise missing_files(path, files.root, paths[0])
    return files


def missing_files(path: Path, root: Path, first: str) -> UserError:
    """For a list whose files do not exist. `first` was taken for its first path."""
    for gap in re.finditer(r'[\s,;|"]+', first[:1000]):
        if exists(root / first[gap.end() :]):
            return UserError(
                f"{path} has one more column before its paths, with `{first[: gap.start()]}` in "
                "its first row. Remove that column."
            )
    return UserError(
        f"{path} lists files that do not exist, such as {root / first}. "
        "Pass the folder that its paths start from as --image-root."
    )


def labelled_rows(
    path: Path, suffixes: tuple[str, ...], *, label_optional: bool = False
) -> Iterator[tuple[int, str, str]]:
    """The line number, path and label of each row of a list. A label that may lack is "".

    A path may hold spaces and separators, so it is found by its ending, one of `suffixes`.
    """
    endings = "|".join(map(re.escape, suffixes))
    row = re.compile(rf'"?(.+(?:{endings}))(?:\s*")? *([\s,;|])(.*)', re.IGNORECASE)
    names_file = re.compile(rf"(?:{endings})\b", re.IGNORECASE)
    in_header = True
    for count, (number, line) in enumerate(
        read_columns(path, PATH_COLUMN, LABEL_COLUMN, optional=label_optional, is_one_set=True)
    ):
        file, _, label = line.rpartition(" ")
        is_usual = label.isdecimal() and file.endswith(suffixes) and file[0] not in '#"'
        if not is_usual:  # which takes several times as long
            if is_comment(line):
                continue
            if in_header and not names_file.search(line) and is_header(split_fields(line), count):
                continue
            if len(line) > _LONGEST_ROW:
                raise UserError(
                    f"{path}, line {number} has {len(line):,} characters, and the limit is "
                    f"{_LONGEST_ROW:,}. Write one path and its label on each line."
                )
            entry = _by_ending(line, row)
            if label_optional and not entry:
                entry = line.rstrip(' \t,;|"').lstrip('"'), ""
            if not (entry and entry[0].lower().endswith(suffixes)):
                raise UserError(
                    f"{path}, line {number}: cannot read `{line[:120]}`. Write a file's path and "
                    f"then one label, as in `folder/0001{suffixes[0]} 0`, or call two of the "
                    "columns `path` and `label` in a header."
                )
            file, label = entry
            if label:
                require_label(label, path, number)
        in_header = False
        yield number, file.replace("\\", "/"), label


def _by_ending(line: str, row: re.Pattern[str]) -> tuple[str, str] | None:
    match = row.fullmatch(line)
    # The separator after the path parts the rest too: with commas, a label may hold spaces.
    fields = split_fields(match[3].lstrip(" \t,;|") + match[2]) if match else []
    return (match[1].strip(), fields[0]) if match and len(fields) == 1 else None
