"""The files that name a data set's parts: UCF101's, HMDB51's, Kinetics's, and plain lists."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from common.errors import UserError, require
from common.formats.folders import find_beside, find_entry, subfolders, top_files
from common.formats.lists import labelled_rows
from common.formats.splits import SPLIT_NAMES
from common.formats.text import (
    is_comment,
    read_columns,
    read_lines,
    refuse_alike_labels,
    require_label,
    split_fields,
    whole_number,
)
from common.formats.videos import VIDEO_SUFFIXES

_UCF = re.compile(r"(train|test)list(\d{1,3})\.txt", re.IGNORECASE)
_HMDB = re.compile(r"(.+)_test_split(\d{1,3})\.txt", re.IGNORECASE)
_HMDB_CODES: dict[int | None, str] = {0: "", 1: "train", 2: "test"}
_MMACTION = re.compile(r"kinetics\d+_(train|val|test)_list_videos\.txt", re.IGNORECASE)
_UCF_VIDEO = re.compile(r"v_\w+_g\d\d_c\d\d")
_KINETICS_COLUMNS = ["label", "youtubeid", "timestart", "timeend", "split"]


class Listed(NamedTuple):
    name: str
    """The end of the video's path, without its suffix."""
    label: str
    """Its class, or "" if it has none."""
    split: str
    """train, val, test, or "" if the file does not say."""
    may_lack: bool = False
    other_names: tuple[str, ...] = ()
    """What other copies of its data set call it."""


def find_split_files(folder: Path, fold: int | None) -> list[Path]:
    """The official files of one fold, or of all, in a folder and the folders just below it."""
    folders = [folder, *(folder / name for name in subfolders(folder))]
    tables = (each / name for each in folders for name in top_files(each, (".txt", ".csv")))
    found, folds = [], set()
    for path in tables:
        if match := _UCF.fullmatch(path.name) or _HMDB.fullmatch(path.name):
            folds.add(int(match[2]))
            if fold in (None, int(match[2])):
                found.append(path)
        elif _MMACTION.fullmatch(path.name) or (
            path.suffix.lower() == ".csv" and _is_kinetics(path)
        ):
            found.append(path)
    require(found or not folds, f"{folder} has no --fold {fold}. Choose from {sorted(folds)}.")
    return found


def is_ucf101(names: list[str]) -> bool:
    return all(_UCF_VIDEO.match(name.rpartition("/")[2]) for name in names)


def lists_beside(data: Path, names: list[str]) -> Path | None:
    """UCF101's lists are a download of their own, which people unpack beside the videos."""
    if not is_ucf101(names):
        return None
    lists = "ucfTrainTestlist"
    wrapped = find_beside(data, "UCF101TrainTestSplits-RecognitionTask")
    return find_beside(data, lists) or (find_entry(wrapped, lists) if wrapped else None)


def read_split_file(path: Path) -> list[Listed]:
    if match := _HMDB.fullmatch(path.name):
        rows = list(_hmdb_rows(path, match[1]))
    elif match := _MMACTION.fullmatch(path.name):
        part = match[1].lower()
        rows = [
            Listed(f"videos_{part}/{row.name}", row.label, part, may_lack=True)
            for row in _list_rows(path)
        ]
    elif _is_kinetics(path):
        rows = list(_kinetics_rows(path))
    else:
        rows = list(_list_rows(path))
    require(rows, f"{path} lists no videos. Write a video's path on each line.")
    refuse_alike_labels((row.label for row in rows), path)
    return rows


def _list_rows(path: Path) -> Iterator[Listed]:
    official, numbered = _UCF.fullmatch(path.name), None
    rows = list(labelled_rows(path, VIDEO_SUFFIXES, label_optional=True))
    has_labels = not official and any(label for _, _, label in rows)
    for number, file, label in rows:
        if has_labels:
            require_label(label, path, number)
        if official or not label:  # UCF101's test list has no labels, so its folders serve both
            label = PurePosixPath(file).parent.name or label
        if (index := whole_number(label)) is not None and not official:
            numbered = _class_index(path.parent) if numbered is None else numbered
            require(
                not numbered or index in numbered,
                f"{path}, line {number}: classInd.txt has no class {label}. Correct one of them.",
            )
            label = numbered.get(index, str(index))
        yield Listed(file.rpartition(".")[0], label, official[1].lower() if official else "")


def _class_index(folder: Path) -> dict[int, str]:
    path = find_entry(folder, "classInd.txt")
    columns = ("index", "id", "number", "classid"), ("class", "name", "label", "classname")
    rows = [split_fields(line) for _, line in read_columns(path, *columns)] if path else []
    numbers = [(whole_number(row[0]), " ".join(row[1:])) for row in rows if len(row) > 1]
    return {number: name for number, name in numbers if number is not None}


def _hmdb_rows(path: Path, label: str) -> Iterator[Listed]:
    for number, file, code in labelled_rows(path, VIDEO_SUFFIXES):
        split = _HMDB_CODES.get(whole_number(code))
        require(
            split is not None,
            f"{path}, line {number}: cannot read `{code[:40]}`. Write 1 for train, 2 for test, "
            "or 0 for neither.",
        )
        if split:
            yield Listed(f"{label}/{file.rpartition('.')[0]}", label, split)


def _column_names(line: str) -> list[str]:
    return [re.sub("[^a-z]", "", name.lower()) for name in split_fields(line)]


def _is_kinetics(path: Path) -> bool:
    for _, line in islice(read_lines(path), 6):
        fields = split_fields(line)
        times = [whole_number(field) for field in fields[2:4]]
        is_row = len(times) == 2 and None not in times and len(fields[1]) == 11
        if is_row or "youtubeid" in _column_names(line):
            return True
    return False


def _kinetics_rows(path: Path) -> Iterator[Listed]:
    top = [(number, _column_names(line)) for number, line in islice(read_lines(path), 6)]
    header, columns = next(((n, c) for n, c in top if "youtubeid" in c), (0, _KINETICS_COLUMNS))
    words = re.findall("[a-z]+", path.stem.lower())
    named = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "")
    for number, line in read_lines(path):
        if number <= header or is_comment(line):
            continue
        row = dict(zip(columns, split_fields(line), strict=False))
        start, end = (whole_number(row.get(name, "")) for name in ("timestart", "timeend"))
        if start is None or end is None or not row.get("youtubeid"):
            raise UserError(
                f"{path}, line {number}: cannot read `{line[:120]}`. Write "
                "label,youtube_id,time_start,time_end,split, with commas and whole seconds."
            )
        stated = row.get("split", "").lower()
        require(
            stated in ("", *SPLIT_NAMES),
            f"{path}, line {number}: there is no split `{stated[:40]}`. Write train, val or test.",
        )
        split = SPLIT_NAMES.get(stated, named)
        name = f"{row['youtubeid']}_{start:06d}_{end:06d}"
        if "label" in columns and (row.get("label") or split != "test"):
            require_label(row.get("label", ""), path, number)
        yield Listed(name, row.get("label", ""), split, True, (row["youtubeid"],))
