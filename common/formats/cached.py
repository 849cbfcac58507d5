"""Arrays that are slow to work out, kept in a file for as long as their key stays the same."""

import contextlib
import hashlib
import os
import uuid
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..files import cache_root, file_lock
from ..logs import warn_once

Arrays = dict[str, np.ndarray]


def in_users_cache(path: Path, folder: str) -> Path:
    """A place that stands for `path`, whose own folder may be read-only."""
    digest = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:24]
    return cache_root() / folder / f"{digest}{path.suffix}"


def cached_arrays(
    places: Sequence[Path], key: str, version: int, build: Callable[[], Arrays]
) -> Arrays:
    """From the first place that has them. Else one process builds them, while the others wait."""

    def load() -> Arrays | None:
        found = (load_arrays(place, key=key, format_version=version) for place in places)
        return next(filter(None, found), None)

    if arrays := load():
        return arrays
    with contextlib.ExitStack() as stack:
        for place in places:  # where that cannot be done, processes only repeat the work
            stack.enter_context(file_lock(lock := place.with_name(f"{place.name}.lock")))
            stack.callback(_remove, lock)
        if arrays := load():
            return arrays
        save_arrays(places, (arrays := build()) | {"format_version": version, "key": key})
        return arrays


def load_arrays(path: Path, **expected: object) -> Arrays | None:
    """None if the file is missing or damaged, or has other values than those expected."""
    faults = (OSError, ValueError, KeyError, EOFError, TypeError, IndexError, zipfile.BadZipFile)
    with contextlib.suppress(*faults), path.open("rb") as file:
        stored: Mapping[str, Any] = np.load(file)
        if all(stored[name] == value for name, value in expected.items()):
            return dict(stored)
    return None


def save_arrays(places: Sequence[Path], arrays: Mapping[str, Any]) -> None:
    """Into the first place that can be written."""
    for path in places:
        draft = path.with_name(f".{uuid.uuid4().hex}.partial")  # a file system may lack locks
        try:
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with draft.open("wb") as file:
                    np.savez(file, **arrays)
                draft.replace(path)
                return
        finally:
            _remove(draft)
    warn_once(
        f"Cannot write {' or '.join(map(str, places))}, so each run repeats that work. "
        "Set XDG_CACHE_HOME to a writable folder."
    )


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
