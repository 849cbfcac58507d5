"""Noticing that a path means another split than the one that a script would take it for."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import name_some
from ..logs import log, warn_once
from .folders import exists, is_folder, subfolders
from .names import SPLIT_NAMES

_UNSEEN = re.compile(r"(.*[_.-])?(test|testing|val|valid|validation)([_-]?(set|list)\d*)?", re.I)


def split_folders(names: Iterable[str]) -> list[str]:
    """Those of these folders that are splits, if there is one to train on and one that is not."""
    splits = {name: SPLIT_NAMES[name.lower()] for name in names if name.lower() in SPLIT_NAMES}
    kinds = set(splits.values())
    return list(splits) if "train" in kinds and len(kinds) > 1 else []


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
