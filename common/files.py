"""Finding files past the litter in folders, and writing them so that nobody sees half of one."""

import contextlib
import csv
import errno
import fcntl
import functools
import io
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from .errors import UserError, name_some, require
from .logs import log, warn_once

_KINDS = {
    rb"(?s).{257}ustar": "a tar archive",
    rb"(?s)PK.{28}[^\0]*data\.pkl|\x80\x02\x8a\x0al": "a PyTorch file",
    rb"(?s)PK.*(\[Content_Types\]|xl/|opendocument)": "a spreadsheet or an office document",
    rb"PK\x03\x04": "a zip archive",
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd": "a compressed archive",
    rb"(?s)\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP": "an image",
    rb"(?s)....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI": "a video",
    rb"\x08[\x01-\x14][\x12\x3a]": "an ONNX network",
    rb'(?s)....\0\0\0\0\{"': "a safetensors file",
    rb"\x0a\x23\xd7\xce": "a RecordIO file",
    rb"\x93NUMPY": "a NumPy array",
    rb"PAR1": "a Parquet table",
    rb"%PDF": "a PDF document",
    rb"(?i)\s*<(!doctype )?html": "a web page",
    rb"version https://git-lfs": "a Git LFS pointer",
}
# Beside the files that we read, these would be taken by a user for part of the data.
_UNREAD = {
    ".jpg": (".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".pdf"),
    ".mp4": (".ts", ".m2ts", ".vob", ".mxf", ".dv", ".gif"),
}
_LARGE_FOLDER = 100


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


def write_text(path: Path, text: str, *, sync: bool = True) -> None:
    with atomic_write(path, sync=sync) as file:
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


def top_files(root: Path, suffixes: tuple[str, ...]) -> list[str]:
    """The names of the files in `root` itself that end in a suffix, in any case, sorted."""
    return [e.name for e in _entries(root) if e.name.lower().endswith(suffixes) and not e.is_dir()]


def find_entry(folder: Path, name: str) -> Path | None:
    """The file or folder `name` in `folder`, in any letter case."""
    if (folder / name).exists():
        return folder / name
    if not folder.is_dir():
        return None
    # Listing a large folder for each of many missing names would take quadratic time.
    listing = (os.path.abspath(folder), folder.stat().st_mtime_ns)  # noqa: PTH100
    names = _names_in(*listing)
    names = names if len(names) > _LARGE_FOLDER else _names_in.__wrapped__(*listing)
    return folder / names[name.lower()] if name.lower() in names else None


@functools.lru_cache(maxsize=16)
def _names_in(folder: str, changed_at: int) -> dict[str, str]:
    return {entry.name.lower(): entry.name for entry in reversed(_entries(folder))}


def walk_files(
    root: Path, suffixes: tuple[str, ...], links: list[Path] | None = None
) -> Iterator[str]:
    """The relative paths of the files at any depth that end in a suffix, in any case, sorted.

    The links to folders that it follows are added to `links`.
    """
    unread_suffixes = tuple(s for usual in _UNREAD if usual in suffixes for s in _UNREAD[usual])
    unread = []

    def walk(folder: str, prefix: str) -> Iterator[str]:
        for entry in _entries(folder):
            if entry.is_dir():
                if links is not None and entry.is_symlink():
                    links.append(Path(entry.path))
                yield from walk(entry.path, f"{prefix}{entry.name}/")
            elif entry.name.lower().endswith(suffixes):
                yield prefix + entry.name
            elif entry.name.lower().endswith(unread_suffixes):
                unread.append(prefix + entry.name)

    yield from walk(str(root), "")
    if unread:
        warn_once(
            f"{len(unread):,} file(s) in {root} are ignored, since that format is not read: "
            f"{name_some(unread, 3)}. To use them, convert them to {suffixes[0]}."
        )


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
    wanted = [entry for entry in wanted if not entry.is_symlink() or _leads_on(entry.path)]
    return sorted(wanted, key=lambda entry: entry.name)


def _leads_on(link: str) -> bool:
    """False for a link back to a folder above it, through which all would be found again."""
    if not os.path.isdir(link):  # noqa: PTH112
        # A broken link to a file stays, and its reader names it.
        if os.path.exists(link) or Path(link).suffix:  # noqa: PTH110
            return True
        warn_once(f"The link {link} leads nowhere, and is ignored.")
        return False
    target, above = Path(link).resolve(), Path(os.path.abspath(link)).parents  # noqa: PTH100
    if leads_back := any(folder.resolve().is_relative_to(target) for folder in above):
        warn_once(f"The link {link} leads back to a folder above it, and is ignored.")
    return not leads_back


def kind_of(path: Path) -> str | None:
    """What a file's first bytes say it is, such as "a tar archive", for an error's message."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(2000)
        return next((kind for pattern, kind in _KINDS.items() if re.match(pattern, start)), None)
    return None


@contextlib.contextmanager
def utf8_path(path: Path) -> Iterator[Path]:
    """The path, or a link to it if it is not UTF-8, which libraries in C++ and Rust cannot take."""
    if not re.search("[\ud800-\udfff]", str(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "file" + path.suffix * path.suffix.isascii())).symlink_to(
            path.absolute()
        )
        yield link


@contextlib.contextmanager
def locked_folder(folder: Path, user: str) -> Iterator[None]:
    """Make the folder and keep any other `user` out. The lock ends with this process, however."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a")
    except OSError as error:
        raise cannot_write(folder, error) from error
    with file:
        try:
            # Unlike flock, lockf is not inherited by loader workers that outlive a kill.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(
                    f"Another {user} is using {folder}. Wait for it, or choose another --out."
                ) from None
            log.warning(f"{folder} cannot be locked. Start only one {user} in it.")
        yield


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
