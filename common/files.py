"""Finding files past the litter in folders, and writing them so that nobody sees half of one."""

import contextlib
import csv
import fcntl
import io
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from .errors import UserError, require


@contextlib.contextmanager
def atomic_write(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Write under a temporary name, sync and rename. After a failure `path` is as it was.

    `sync=False` is for many small files: it is safe against a killed job, not a power cut.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(
        f"Cannot write {path}: {error.strerror or error}. "
        "Choose a place that is writable and has free space."
    )


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_write(target) as copy:
        shutil.copyfileobj(original, copy, length=16 << 20)


def require_folder(path: Path) -> None:
    require(path.exists(), f"No file or folder {path}. Check the path.")
    require(path.is_dir(), f"{path} is a file. Give a folder.")


def subfolders(root: Path) -> list[str]:
    """The names of the folders in `root`, sorted."""
    return [entry.name for entry in _entries(root) if entry.is_dir()]


def find_entry(folder: Path, name: str) -> Path | None:
    """The file or folder `name` in `folder`, in any letter case."""
    if (folder / name).exists():
        return folder / name
    entries = _entries(folder) if folder.is_dir() else []
    return next((Path(e.path) for e in entries if e.name.lower() == name.lower()), None)


def walk_files(root: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    """The relative paths of the files at any depth that end in a suffix, in any case, sorted."""

    def walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in above:  # a link back to a parent
            return
        for entry in _entries(folder):
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
            elif entry.name.lower().endswith(suffixes):
                yield prefix + entry.name

    return walk(str(root), "", ())


def expand_paths(paths: Iterable[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """The files that were named, and those found in the folders that were named."""
    files = []
    for path in paths:
        require(path.exists(), f"No file or folder {path}. Check the path.")
        found = [path / name for name in walk_files(path, suffixes)] if path.is_dir() else [path]
        require(found, f"{path} holds no {', '.join(suffixes)} files. Check the path.")
        files += found
    return files


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        wanted = [e for e in entries if not e.name.startswith(".") and e.name != "__MACOSX"]
    return sorted(wanted, key=lambda entry: entry.name)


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


def write_csv(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], **dialect: Any
) -> None:
    """Write UTF-8 CSV. Text that a spreadsheet would run as a formula gets a leading `'`."""
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(map(_as_text, row) for row in (header, *rows))
    write_text(path, text.getvalue())


def _as_text(value: object) -> object:
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


class UniqueNames:
    """Gives `a`, and then `a~2` for another `a`. Some file systems take `A` for the same name."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def __call__(self, name: str) -> str:
        self._uses[name.lower()] += 1
        uses = self._uses[name.lower()]
        return name if uses == 1 else self(f"{name}~{uses}")


def refuse_newer_format(path: Path, version: int, known: int) -> None:
    require(
        version <= known,
        f"{path} has format version {version}, and this code reads up to {known}. "
        "Update vision-recipes.",
    )
