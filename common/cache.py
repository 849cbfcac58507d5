"""Data that is generated once, into the user's cache folder."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from .errors import UserError


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vision-recipes")


def is_cached(path: Path) -> bool:
    return path.resolve().is_relative_to(cache_root().resolve())


def cached_folder(name: str, write: Callable[[Path], None]) -> Path:
    """The cache's folder `name`, filled by `write` if it is new. It appears whole or not at all."""
    folder = cache_root() / name
    if folder.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / f".{name}.lock").open("a") as lock:
            with contextlib.suppress(OSError):  # without locks, processes only repeat the work
                fcntl.lockf(lock, fcntl.LOCK_EX)
            if not folder.exists():
                with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial") as scratch:
                    draft = Path(scratch, name)
                    draft.mkdir()
                    write(draft)
                    draft.rename(folder)
    except OSError as error:
        if not folder.exists():
            raise UserError(
                f"Cannot write {folder}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder."
            ) from error
    return folder
