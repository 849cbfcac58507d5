"""Finding files in folders, past the litter that operating systems and notebooks leave."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .errors import require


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
