"""Brings what earlier releases stored up to date. No other file of this task asks for its age."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common.doubts import doubt
from common.errors import name_some
from common.formats.lists import LabelledFiles
from common.formats.text import read_json
from common.logs import log
from common.migrations import are_composed

from .formats.label_maps import KEYS, MANIFEST, PARTS, PLAN


def composes_classes(stored: Sequence[str] | None) -> bool:
    """False beside maps or a run whose classes kept decomposed accents, and so another order."""
    return are_composed(stored)


def default_size(training_size: int, settings: Mapping[str, Any], out: Path) -> int:
    """The default was once twice the training size, and such folders continue with that."""
    if settings.get("size") != (doubled := 2 * training_size):
        return training_size
    log.warning(
        f"{out} keeps its --size {doubled}. A new --out gets {training_size}, and sharper maps."
    )
    return doubled


def lacks_keys(out: Path, description: Mapping[str, Any]) -> bool:
    """Whether a folder's maps go by their position alone. It then takes no other images."""
    return not (out / KEYS).exists() and ((out / MANIFEST).exists() or "part_size" in description)


def keys_of_numbered_parts(out: Path, keys: list[str]) -> dict[Path, list[str]]:
    """An unfinished folder without keys named each of its parts by its first image."""
    size = (out / PLAN).exists() and read_json(out / PLAN).get("part_size")
    parts = (out / PARTS).glob("[0-9]*.npy") if size else ()
    return {part: keys[int(part.stem) :][:size] for part in parts}


def refuse_older_maps(out: Path, files: LabelledFiles) -> None:
    """In a finished folder without keys, only the files' times can tell."""
    made = (out / MANIFEST).stat().st_mtime_ns
    paths = (files.root / name for name in files.paths)
    if stale := [each for each in paths if each.exists() and each.stat().st_mtime_ns > made]:
        doubt(
            f"{len(stale):,} map(s) in {out} look stale, since their image is newer: "
            f"{name_some(stale, 20)}. It has no record of its sources. Choose another --out."
        )
