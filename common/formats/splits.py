"""Noticing that a path means another split than the one that a script would take it for."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import name_some
from ..logs import log, warn_once
from .folders import exists, is_folder, subfolders, top_files
from .names import SAMPLE_SUFFIXES, SPLIT_NAMES, WORK, split_named_in

_UNSEEN = re.compile(r"(.*[_.-])?(test|testing|val|valid|validation)([_-]?(set|list)\d*)?", re.I)
_TABLES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".lst", ".list", ".mat", ".ln")
_NAMES_A_SPLIT = re.compile(
    r"(?<![a-z])(test(ing)?|val(id(ation)?)?|splits?|partition)(set|list)?(?![a-z])", re.I
)
_AROUND_A_SPLIT = re.compile(r"^(data|images?)[_-]|[_-]?(set|data|images?|split)?(\d{4})?$")
_HOLDS_LISTS = re.compile("label|annot|meta|split|list|sets|protocol|eval|partition", re.I)


def split_folders(names: Iterable[str]) -> list[str]:
    """Those of these folders that are splits, if there is one to train on and one that is not."""
    splits = {name: SPLIT_NAMES[name.lower()] for name in names if name.lower() in SPLIT_NAMES}
    kinds = set(splits.values())
    return list(splits) if "train" in kinds and len(kinds) > 1 else []


def warn_of_unread_splits(data: Path, folders: Iterable[str], fix: str) -> None:
    """Where all samples of `data` are used as one set. `folders` are those that hold them.

    `fix` says what to pass if the splits stand in files.
    """
    places: dict[str, str] = {}
    for parts in sorted(folder.split("/") for folder in set(folders)):
        for depth, part in enumerate(parts, 1):
            if split := SPLIT_NAMES.get(_AROUND_A_SPLIT.sub("", part.lower())):
                places.setdefault(split, "/".join(parts[:depth]))
    if len(places) > 1:
        names = sorted(places.values())
        at_top = all("/" not in name for name in names)
        warn_once(
            f"{data} holds the splits {name_some(names)}, and all of them are used together. "
            + (f"For one alone, give its folder, such as {data / names[-1]}." if at_top else fix)
        )
    elif tables := _split_tables(data):
        warn_once(
            f"{name_some(tables, 3)} in {data} look like split files, and are not read: all "
            f"samples are used together. {fix}"
        )


def _split_tables(data: Path) -> list[str]:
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
    return found


def warn_if_unfinished(data: Path) -> None:
    for folder in (data, data.parent):
        if (folder / WORK).is_dir():
            warn_once(f"prepare.py has not finished {folder}. Run its command again, to the end.")


def warn_if_named_unseen(data: Path) -> None:
    inside = subfolders(data) if is_folder(data) else []
    if _UNSEEN.fullmatch(data.stem) or (inside and all(map(_UNSEEN.fullmatch, inside))):
        warn_once(f"By its names, {data} is a test or validation split. It is trained on.")


def warn_if_trained_on(data: Path, training_data: Path | None) -> None:
    """For evaluate.py. `training_data` is the checkpoint's --data."""
    if training_data is None or not (exists(data) and exists(training_data)):
        return
    scored, trained = data.resolve(), training_data.resolve()
    is_part = is_folder(scored) and scored.is_relative_to(trained)
    if is_part and any(map(_UNSEEN.fullmatch, scored.relative_to(trained).parts)):
        return
    if is_part or trained.is_relative_to(scored):
        log.warning(
            f"The model was trained on {training_data}, so {data} holds its training samples. "
            "These figures do not tell how it does on new data."
        )


def warn_of_shared_files(
    name: str, unseen: Sequence[Path | str], training: Iterable[Path | str]
) -> None:
    """The training set may be large, so only its files of the same names are looked up."""
    if not unseen:
        return
    file_names = {os.path.basename(file) for file in unseen}  # noqa: PTH119
    folders: dict[str, str] = {}

    def place(file: Path | str) -> tuple[str, str]:
        folder, file_name = os.path.split(file)
        if folder not in folders:
            folders[folder] = os.path.realpath(folder)
        return folders[folder], file_name

    trained = {place(f) for f in training if os.path.basename(f) in file_names}  # noqa: PTH119
    if shared := [file for file in unseen if place(file) in trained]:
        log.warning(
            f"{len(shared):,} of the {len(unseen):,} files of {name} are also trained on: "
            f"{name_some(shared, 3)}. Its figures do not tell how the model does on new data."
        )
