"""Keeping a data set's splits apart, and noticing the files that a model was trained on."""

import contextlib
import functools
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from ..doubts import doubt
from ..errors import UnreadableSample, UserError, name_some
from ..logs import log
from .folders import exists, is_folder, span_of, subfolders, top_files
from .names import SAMPLE_SUFFIXES, SPLIT_NAMES, WORK, split_named_in

_RARER = {
    **dict.fromkeys(("dev", "devel", "development"), "val"),
    **dict.fromkeys(("eval", "evaluation", "holdout", "heldout"), "test"),
}
"""These are also names and classes, so they count only beside a training split."""
_KINDS = SPLIT_NAMES | _RARER | {"trainval": "train"}
_FILLER = "(?:set|data|dataset|image|img|split|list|file|sample|line|page|video|clip|face|crop)s?"
_SPLIT_WORD = re.compile(f"({'|'.join(_KINDS)})(?:{_FILLER})?")
_MAY_NAME_ONE = re.compile("train|test|val|dev|h[eo]ldout", re.IGNORECASE)
_FEW = 4
_TABLES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".lst", ".list", ".mat", ".ln")
_NAMES_A_SPLIT = re.compile(
    r"(?<![a-z])(test(ing)?|val(id(ation)?)?|splits?|partition)(set|list)?(?![a-z])", re.I
)
_HOLDS_LISTS = re.compile("label|annot|meta|split|list|sets|protocol|eval|partition", re.I)
_MOST_MARKS, _PIECE, _MOST_NAMESAKES = 512, 16_384, 8


def _words(name: str) -> list[str]:
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    parts = (match[1] if (match := _SPLIT_WORD.fullmatch(word)) else word for word in words)
    return [part for part in parts if not re.fullmatch(_FILLER, part)]


def splits_among(names: Collection[str], in_pairs: bool = False) -> dict[str, str]:
    """The split of each of these neighbours that is one. With `in_pairs`, none is one alone.

    seg_train and seg_test are, since they differ in nothing else. bullet_train and test_tube are
    not. `test` is one alone, and so is `final_test` among a few.
    """
    named, kinds_of = {}, defaultdict(set)
    for name in filter(_MAY_NAME_ONE.search, names):
        words = _words(name)
        if places := [place for place, word in enumerate(words) if word in _KINDS]:
            word = words.pop(places[-1])
            named[name] = word, " ".join(words), places[-1] == len(words)
            kinds_of[" ".join(words)].add(_KINDS[word])
    return {
        name: _KINDS[word]
        for name, (word, rest, is_last) in named.items()
        if ("train" in kinds_of[rest] and len(kinds_of[rest]) > 1)
        or (not (in_pairs or word in _RARER) and (not rest or (is_last and len(names) <= _FEW)))
    }


def split_folders(names: Iterable[str]) -> list[str]:
    """Those of these folders that are splits, if there is one to train on and one that is not.

    The training split comes last.
    """
    splits = splits_among(list(names), in_pairs=True)
    return sorted(splits, key=lambda name: (splits[name] == "train", name))


def refuse_mixed_splits(data: Path, files: Iterable[str], fix: str) -> None:
    """Where these files of `data` are used as one set. `fix` says how to give a split by a list."""
    inside: dict[str, list[str]] = defaultdict(list)
    for folder, _, name in (file.rpartition("/") for file in files):
        inside[folder] += [name.rpartition(".")[0] or name] if _MAY_NAME_ONE.search(name) else []
    below: dict[str, set[str]] = defaultdict(set)
    for parts in (folder.split("/") for folder in inside if folder):
        for depth, part in enumerate(parts):
            below["/".join(parts[:depth])].add(part)
    splits = {folder: splits_among(names) for folder, names in below.items()}

    places: dict[str, str] = {}
    for folder in sorted(inside):
        parts, kind, place = folder.split("/"), "", folder
        for depth, part in enumerate(parts):
            if found := splits.get("/".join(parts[:depth]), {}).get(part):
                kind, place = found, "/".join(parts[: depth + 1])
        places.setdefault(kind, place)
        if pairs := splits_among(inside[folder], in_pairs=True):
            shown = {kind: name for name, kind in sorted(pairs.items(), reverse=True)}
            names = name_some(sorted(shown.values()))
            doubt(f"In {data / folder}, files such as {names} belong to several splits. {fix}")
    if len(places) > 1 and places.keys() & {"val", "test"}:
        training, names = places.get("train", ""), name_some(sorted(places[k] for k in places if k))
        if training and "/" not in training:
            fix = f"Give one of them, such as {data / training}."
        elif not training:
            fix = f"Move that out of it. Or: {fix}"
        doubt(f"{data} holds the split(s) {names}, and all of it would be used together. {fix}")


def refuse_unread_split_files(data: Path, fix: str) -> None:
    """At the top, or in a folder such as labels/. Not the texts that lie beside samples."""
    found, own = [], split_named_in(data.name)
    for folder in ["", *(f"{name}/" for name in subfolders(data) if _HOLDS_LISTS.search(name))]:
        names = top_files(data / folder, (*_TABLES, *SAMPLE_SUFFIXES))
        samples = {name.partition(".")[0] for name in names if not name.lower().endswith(_TABLES)}
        found += [
            folder + name
            for name in names
            if _NAMES_A_SPLIT.search(name) and name.partition(".")[0] not in samples
            if not own or split_named_in(name) != own
        ]
    if found:
        doubt(
            f"{name_some(found, 3)} in {data} look like split files, which are not read, so all "
            f"samples would be used together. {fix}"
        )


def refuse_unfinished(data: Path) -> None:
    for folder in (data, data.parent):
        if (folder / WORK).is_dir():
            doubt(f"prepare.py has not finished {folder}. Run its command again, to the end.")


def _is_unseen(path: Path) -> bool:
    is_listed = path.parent.is_dir() and _MAY_NAME_ONE.search(path.name)
    beside = [Path(name).stem for name in os.listdir(path.parent)] if is_listed else []  # noqa: PTH208
    splits = splits_among(beside, in_pairs=True) | splits_among([path.stem])
    return splits.get(path.stem) in ("val", "test")


def refuse_training_on_unseen(data: Path) -> None:
    """By its name, or by the name of the folder around a plain `images`, or of all inside it."""
    named = Path(os.path.abspath(data))  # noqa: PTH100
    if re.fullmatch(_FILLER, named.stem.lower()) and len(_words(named.parent.name)) == 1:
        named = named.parent if is_folder(data) else named
    inside = subfolders(data) if is_folder(data) else []
    holds_only_unseen = 0 < len(inside) <= _FEW and all(_is_unseen(data / name) for name in inside)
    if _is_unseen(named) or (holds_only_unseen and not top_files(data, SAMPLE_SUFFIXES)):
        doubt(f"By its names, {data} is a test or validation split. Train on the training split.")


# Files that are both trained on and scored


Source = Path | str | bytes
"""A file, or the content of one that is packed."""


def _size_of(file: Source) -> int:
    with contextlib.suppress(OSError):
        return len(file) if isinstance(file, bytes) else span_of(file).size
    return 0


def _mark_of(file: Source) -> str:
    """It stands for a file's content, and tells nothing of its name. Empty for a missing file."""
    if not (size := _size_of(file)):
        return ""
    starts = sorted({0, max(0, size - _PIECE) // 2, max(0, size - _PIECE)})
    with contextlib.suppress(OSError, UserError):
        if isinstance(file, bytes):
            pieces = [file[at : at + _PIECE] for at in starts]
        else:
            pieces = [span_of(file).read_part(file, at, _PIECE) for at in starts]
        return f"{size}-{zlib.crc32(b''.join(pieces)):08x}"
    return ""


def files_to_leave_out(training: Iterable[Path | str], unseen: Iterable[Path | str]) -> list[int]:
    """The positions of the training files that are validated on, or whose copies are.

    The training set may be large, so only its files of the same names are looked at.
    """
    by_name, by_end = defaultdict(list), defaultdict(list)
    for file in dict.fromkeys(map(str, unseen)):
        for path in {file, os.path.realpath(file) if Path(file).is_symlink() else file}:
            by_name[path.rpartition("/")[2]].append(file)
            by_end[tuple(path.split("/")[-2:])].append(file)
    if not by_name:
        return []
    size_of, mark_of = functools.lru_cache(4096)(_size_of), functools.lru_cache(4096)(_mark_of)
    shared, count = {}, 0
    for count, file in enumerate(map(str, training), 1):
        namesakes = by_name.get(file.rpartition("/")[2], [])
        if len(namesakes) > _MOST_NAMESAKES:  # every class has its 0001.jpg
            namesakes = by_end.get(tuple(file.split("/")[-2:]), [])
        if any(size_of(file) == size_of(n) > 0 and mark_of(file) == mark_of(n) for n in namesakes):
            shared[count - 1] = file
    if shared and len(shared) == count:
        doubt("--val-data holds all of --data. Give it other samples, or use --val-fraction.")
        return []
    if shared:
        log.warning(
            f"{len(shared):,} of the {count:,} training files are in --val-data too, and are left "
            f"out of training: {name_some(list(shared.values()), 3)}."
        )
    return list(shared)


def marks_of_training(count: int, file_of: Callable[[int], Source]) -> dict[str, object]:
    """What a checkpoint keeps of its training files: the marks of all, or of an even choice."""
    chosen = {count * number // _MOST_MARKS for number in range(_MOST_MARKS)}
    marks = []
    for index in chosen:
        with contextlib.suppress(UnreadableSample):  # the loader names it
            marks.append(_mark_of(file_of(index)))
    marks = sorted(set(marks) - {""})
    return {"marks": marks, "are_all": bool(marks) and count <= _MOST_MARKS}


def holds_trained_files(
    data: Path, files: Iterable[Source], marks: dict | None, training_data: Path | None
) -> bool:
    """For the scored `files` of `data`. Where the marks may miss them, the paths tell."""
    known = set(marks["marks"] if marks else ())
    sizes = {int(mark.partition("-")[0]) for mark in known}
    if known and any(_size_of(file) in sizes and _mark_of(file) in known for file in files):
        return True
    if (marks and marks["are_all"]) or not (training_data and exists(training_data)):
        return False
    scored, trained = data.resolve(), training_data.resolve()
    if is_folder(scored) and scored != trained and scored.is_relative_to(trained):
        parts = scored.relative_to(trained).parts
        return not (marks and any(_is_unseen(trained / part) for part in parts))
    return trained.is_relative_to(scored)
