"""The data sets' label and split files."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from common.errors import UserError, require
from common.formats.folders import exists, find_entry
from common.formats.lists import LABEL_COLUMN, PATH_COLUMN, labelled_rows, missing_files
from common.formats.text import (
    is_comment,
    read_columns,
    read_json,
    read_lines,
    refuse_alike_labels,
    require_label,
    whole_number,
)
from common.formats.videos import VIDEO_SUFFIXES

from .catalogue import FAKE, FFPP_METHODS, REAL, SPLITS

REAL_NAMES = (REAL, "original", "pristine", "genuine", "authentic")
_OF_FAKES = re.compile(
    "fake|swap|synth|manipul|forge|lips|2lip|reenact|" + "|".join(FFPP_METHODS), re.I
)
_OF_REAL = re.compile(r"^(no[nt]?|un)[\W_]?(deep|fake|swap|manipul)|" + "|".join(REAL_NAMES), re.I)
_DFDC_HEADER = re.compile(r"\W*filename\W+label\W*", re.IGNORECASE)
_TITLE_LINES = 5
_UNCLEAR = (
    *("true", "false", "yes", "no", "nan", "na", "none", "null"),
    *("unknown", "unsure", "unclear", "unlabelled", "unlabeled", "missing", "todo", "tbd"),
)


def read_ffpp_splits(folder: Path) -> dict[str, str]:
    """The split of each id, and of each pair's two fakes, from the files that `folder` has."""
    splits: dict[str, str] = {}
    for split in SPLITS:
        if not (path := find_entry(folder, f"{split}.json")):
            continue
        pairs = read_json(path)
        for pair in pairs if isinstance(pairs, list) else [pairs]:
            ids = [whole_number(str(each)) for each in pair] if isinstance(pair, list) else []
            require(
                len(ids) == 2 and None not in ids,
                f'{path}: {str(pair)[:60]} is not a pair of ids. Write [["953", "974"], ...].',
            )
            a, b = (f"{each:03d}" for each in ids)
            for name in (a, b, f"{a}_{b}", f"{b}_{a}"):
                require(
                    splits.setdefault(name, split) == split,
                    f"{path}: the video {name} is in {splits[name]}.json too. Keep it in one.",
                )
    return splits


def read_celeb_test_list(path: Path) -> dict[str, bool]:
    """Whether each test video, as `folder/name` in lower case, is fake. Here 1 means real."""
    row = re.compile(r'"?([01])(?:\.0*)?[\s,;|"]+([^"]+?)\.mp4[\s,;|"]*', re.IGNORECASE)
    listed = {}
    for count, (number, line) in enumerate(read_columns(path, LABEL_COLUMN, PATH_COLUMN)):
        if match := row.fullmatch(line[:1000]):
            parts = PurePosixPath(match[2].replace("\\", "/").lower()).parts
            listed["/".join(parts[-2:])] = match[1] == "0"
        elif not is_comment(line):
            require(
                not listed and count < _TITLE_LINES and ".mp4" not in line.lower(),
                f"{path}, line {number}: cannot read `{line[:80]}`. Write 1 for real or 0 for "
                "fake and then the path, as in `1 YouTube-real/00170.mp4`.",
            )
    require(listed, f"{path} lists no videos. Copy or download it again.")
    return listed


def read_dfdc_metadata(path: Path) -> dict[str, tuple[str, str]]:
    """The method and the original of each video, by its name without the ending."""
    rows, labels = read_json(path), {}
    require(isinstance(rows, dict), f"{path} does not map file names to labels. Copy it again.")
    for file, row in rows.items():
        label = str(row.get("label")).strip().lower() if isinstance(row, dict) else None
        if label not in (REAL, FAKE):
            raise UserError(f'{path}: {file} needs a "label" of "REAL" or "FAKE".')
        labels[Path(file).stem] = label, Path(str(row.get("original") or file)).stem
    return labels


def read_dfdc_preview(path: Path) -> dict[str, tuple[str, str, str]]:
    """The method, the split and the original of each video, by its path."""
    rows, labels = read_json(path), {}
    require(isinstance(rows, dict), f"{path} does not map paths to labels. Copy it again.")
    for file, row in rows.items():
        facts = row if isinstance(row, dict) else {}
        label, split = (str(facts.get(key)).strip().lower() for key in ("label", "set"))
        require(
            label in (REAL, FAKE) and split in SPLITS,
            f'{path}: {file} needs a "label" (real or fake) and a "set" (train or test).',
        )
        name = PurePosixPath(file.replace("\\", "/"))
        require(
            not name.is_absolute() and ".." not in name.parts,
            f"{path}: {file} lies outside its folder. Write paths from there.",
        )
        labels[str(name)] = label, split, Path(str(facts.get("source_video") or name)).stem
    return labels


def read_dfdc_labels(path: Path, real_label: int | None) -> dict[str, tuple[str, str]]:
    """The same from rows of a file and its label. Under DFDC's own header, 0 is real."""
    if real_label is None and any(_DFDC_HEADER.fullmatch(line) for _, line in read_lines(path)):
        real_label = 0
    labels: dict[str, tuple[str, str]] = {}
    for number, file, label in labelled_rows(path, VIDEO_SUFFIXES):
        method, name = _method(label, real_label, path), Path(file).stem
        if method not in (REAL, FAKE):
            raise UserError(f"{path}, line {number}: write real or fake, not {label}.")
        require(
            labels.setdefault(name, (method, name))[0] == method,
            f"{path}, line {number}: {file} is listed as both real and fake. Keep one row.",
        )
    require(labels, f"{path} lists no videos. Copy or download it again.")
    return labels


def read_folder_list(path: Path, root: Path, real_label: int | None) -> Iterator[tuple[str, str]]:
    """The path and method of each `folder label` row. A label may be a method or a number."""
    row = re.compile(r'"?(.+?)[\s,;|"]+([^\s,;|"]+)[\s,;|"]*')
    seen, first_of_method = dict[Path, int](), dict[str, tuple[int, str]]()
    lines = read_columns(path, PATH_COLUMN, (*LABEL_COLUMN, "method"), is_one_set=True)
    for count, (number, line) in enumerate(lines):
        if is_comment(line):
            continue
        where = f"{path}, line {number}"
        folder, label = match.groups() if (match := row.fullmatch(line[:1000])) else (line, "")
        folder = folder.replace("\\", "/").rstrip("/")
        is_there = len(folder) < 1000 and exists(root / folder)
        is_bare = len(line) < 1000 and exists(root / line.strip(' \t,;|"'))
        is_label = _method(label, 0, path) in (REAL, FAKE)  # whichever number is real
        is_row = is_there or is_bare or "/" in folder or is_label
        if not (is_row or seen) and count < _TITLE_LINES:
            continue
        if label:
            require_label(label, path, number)
        method = _method(label, real_label, path)
        require(method, f"{where}: write a folder and then real, fake or a method.")
        if not (is_there or seen) and re.search(r"[,;|\t]", folder):
            raise missing_files(path, root, folder)
        require(
            is_there,
            f"{where}: no folder {root / folder}. Pass the folder that the paths start from as "
            "--image-root.",
        )
        first = seen.setdefault(root / folder, number)
        require(first == number, f"{where}: {folder} is in line {first} too. Keep one row.")
        first_of_method.setdefault(method, (number, folder))
        yield folder, method
    require(seen, f"{path} lists no folders. Write one `folder label` on each line.")
    refuse_alike_labels(first_of_method, path)
    for method, (number, folder) in first_of_method.items():
        # Any word would count as fake. Beside plain 1s, a method needs more to go by than that.
        known = [name.lower() for name in (REAL, FAKE, *FFPP_METHODS, *folder.split("/")[:-1])]
        is_typo = difflib.get_close_matches(method.lower(), REAL_NAMES, cutoff=0.75)
        is_known = method.lower() in known or re.fullmatch(r"method\d+", method)
        require(
            is_known or not (is_typo or FAKE in first_of_method),
            f"{path}, line {number}: the label `{method}` is unknown. Write real or fake, "
            "or else name the method of every fake.",
        )


def class_folder(label: str, real_label: int | None, source: Path) -> str:
    """real, fake or a method, for a label that comes with its sample."""
    method = _method(label, real_label, source)
    require(method, f"{source}: the label `{label}` is unclear. Use real and fake.")
    return method


def says_fake(name: str) -> bool:
    return bool(_OF_FAKES.search(name) and not _OF_REAL.search(name))


def _method(label: str, real_label: int | None, source: Path) -> str:
    """Empty for a label that could mean either class, such as `true` or -1."""
    if (number := whole_number(label)) is not None and number >= 0:
        require(
            real_label is not None,
            f"The labels in {source} are numbers, and data sets differ in which one is real. "
            "Pass --real-label 0 or --real-label 1.",
        )
        is_other = {number, real_label} == {0, 1}
        return REAL if number == real_label else FAKE if is_other else f"method{number}"
    if label.lower() in _UNCLEAR or not label[:1].isalpha():
        return ""
    return REAL if label.lower() in REAL_NAMES else FAKE if label.lower() == FAKE else label
