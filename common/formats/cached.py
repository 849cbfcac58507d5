"""Arrays that are slow to work out, kept in a file for as long as their key stays the same."""

import contextlib
import hashlib
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..files import cache_root, drafted, reading, set_aside, taking_turns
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
        return first_saved(places, key=key, format_version=version)

    if arrays := load():
        return arrays
    with contextlib.ExitStack() as stack:
        for place in places:
            stack.enter_context(taking_turns(lock := place.with_name(f"{place.name}.lock")))
            stack.callback(_remove, lock)
        if arrays := load():
            return arrays
        save_arrays(places, (arrays := build()) | {"format_version": version, "key": key})
        return arrays


def first_saved(places: Sequence[Path], **expected: object) -> Arrays | None:
    return next(filter(None, (load_arrays(p, **expected) for p in _permitted(places))), None)


def _permitted(places: Sequence[Path]) -> Iterator[Path]:
    """Beside shared data, the file may be another user's."""
    for place in places:
        nearest = next(each for each in (place, *place.absolute().parents) if os.path.lexists(each))
        if os.access(nearest, os.R_OK if nearest == place else os.X_OK):
            yield place
        else:
            warn_once(f"There is no permission to read {place}, so it is not used.")


def load_arrays(path: Path, **expected: object) -> Arrays | None:
    """None if the file is missing or damaged, or has other values than those expected."""
    faults = (OSError, ValueError, KeyError, EOFError, TypeError, IndexError, zipfile.BadZipFile)
    with contextlib.suppress(*faults), reading(path), path.open("rb") as file:
        stored: Mapping[str, Any] = np.load(file)
        if all(stored[name] == value for name, value in expected.items()):
            return dict(stored)
    return None


def save_arrays(places: Sequence[Path], arrays: Mapping[str, Any]) -> None:
    """Into the first place that can be written."""
    for path in _permitted(places):
        with contextlib.suppress(OSError):
            with drafted(path, shared=True) as draft, draft.open("wb") as file:
                np.savez(file, **arrays)
                if path.exists() and load_arrays(path) is None:
                    set_aside(path)
            return
    warn_once(
        f"Cannot write {' or '.join(map(str, places))}, so each run repeats that work. "
        "Set XDG_CACHE_HOME to a writable folder."
    )


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
