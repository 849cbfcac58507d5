"""Writing files so that nobody sees half of one, locks, the cache, and a file's kind."""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import re
import shutil
import tarfile
import tempfile
import uuid
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from .errors import Forbidden, OutOfReach, UnreadableSample, UserError, require
from .logs import log

_NOT_OUT_OF_REACH = (None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EINVAL)
"""A damaged file's offsets give EINVAL, and a library's own complaint has no number."""


@contextlib.contextmanager
def drafted(path: Path, shared: bool = False) -> Iterator[Path]:
    """Yield a name to write a file or a folder under, which then becomes `path` in one step.

    `shared` is for a place where others may write the same at once, since locks may be lacking.
    """
    draft = path.with_name(f".{uuid.uuid4().hex if shared else path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        draft.replace(path)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


@contextlib.contextmanager
def atomic_write(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """After a failure `path` is as it was.

    `sync=False` is for many small files: it is safe against a killed job, not a power cut.
    """
    with writing(path), drafted(path) as draft, draft.open("wb") as file:
        yield file
        if sync:
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Inside, a failed write becomes a message that names `path`."""
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error) from error


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(
        f"Cannot write {path}: {error.strerror or error}. "
        "Choose a place that is writable and has free space."
    )


def cannot_read(path: object, cause: object, kind: type[OutOfReach] = OutOfReach) -> OutOfReach:
    return kind(
        f"{path} cannot be read just now: {cause}. That is no sign of damage. Check the memory, "
        "the disk and the permissions, and run the same command again."
    )


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Inside, a fault of the system becomes `OutOfReach`, however a library has wrapped it."""
    try:
        yield
    except OutOfReach:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, MemoryError):
                raise cannot_read(path, "there is too little memory") from None
            if isinstance(cause, OSError) and cause.errno not in _NOT_OUT_OF_REACH:
                kind = Forbidden if isinstance(cause, PermissionError) else OutOfReach
                raise cannot_read(path, cause.strerror, kind) from None
            cause = cause.__context__
        raise


def refuse_empty(path: Path) -> None:
    if path.is_file() and not path.stat().st_size:
        raise UnreadableSample(f"{path} is empty. Copy or download it again.")


def is_there(path: Path) -> bool:
    """`Path.exists`, which since Python 3.14 takes any error for a no."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), reading(path):
        return bool(path.stat())
    return False


def sha256_of(path: Path) -> str | None:
    """None unless it is a file."""
    if not (is_there(path) and path.is_file()):
        return None
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def set_aside(damaged: Path) -> None:
    """Before its name is used again. Somebody may yet rescue a part of it."""
    names = (damaged.with_name(f"{damaged.name}.damaged{n or ''}") for n in itertools.count())
    damaged.rename(kept := next(name for name in names if not is_there(name)))
    log.warning(f"{damaged} is damaged, and is kept as {kept.name}.")


def write_text(path: Path, text: str, *, sync: bool = True) -> None:
    with atomic_write(path, sync=sync) as file:
        file.write(text.encode("utf-8", errors="backslashreplace"))


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_text(path, as_json(value))


def is_record(path: Path) -> bool:
    """Whether a JSON file is one of our stored formats, all of which start with their version."""
    with contextlib.suppress(FileNotFoundError), reading(path), path.open("rb") as file:
        return b'"format_version"' in file.read(100)
    return False


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_write(target) as copy:
        shutil.copyfileobj(original, copy, length=16 << 20)


def kind_of(path: Path) -> str | None:
    """What a library opens a file as, such as "a tar archive", for an error's message."""
    import av
    from PIL import Image

    if path.is_file() and not path.stat().st_size:
        return "an empty file"
    with contextlib.suppress(Exception), Image.open(path):
        return "an image"
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        known = {"data.pkl": "a PyTorch file", "workbook.xml": "a spreadsheet"}
        names = (name.rpartition("/")[2] for name in archive.namelist())
        return next(filter(None, map(known.get, names)), "a zip archive")
    for read, kind in ((tarfile.TarFile, "a tar archive"), (tarfile.open, "a compressed archive")):
        with contextlib.suppress(Exception), read(path) as tar:
            return kind if tar.next() else None
    only_files = {"protocol_whitelist": "file"}  # a playlist must not open addresses
    with contextlib.suppress(Exception), av.open(f"file:{path}", options=only_files) as container:
        codec = container.streams.video[0].codec_context
        if codec.width and codec.name != "ansi":  # which any text passes for
            return "a video"
    return {".onnx": "an ONNX network", ".parquet": "a Parquet table"}.get(path.suffix.lower())


@contextlib.contextmanager
def utf8_path(path: Path) -> Iterator[Path]:
    """The path, or a link to it if it is not UTF-8, which libraries in C++ and Rust cannot take."""
    if not re.search("[\ud800-\udfff]", str(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, f"file{path.suffix}" if path.suffix.isascii() else "file")
        link.symlink_to(path.absolute())
        yield link


def _lock(path: Path) -> filelock.BaseFileLock:
    # A lock that is only a file would outlive a kill, and keep the requeued job out.
    return filelock.FileLock(path, fallback_to_soft=False)


@contextlib.contextmanager
def taking_turns(lock: Path) -> Iterator[None]:
    """One process at a time. Where it cannot be locked, they only repeat each other's work."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(_lock(lock))
        yield


@contextlib.contextmanager
def locked_folder(folder: Path, user: str) -> Iterator[None]:
    """Make the folder and keep any other `user` out."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".lock").open("a").close()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_lock(folder / ".lock").acquire(blocking=False))
        except filelock.Timeout:
            raise UserError(
                f"Another {user} is using {folder}. Wait for it, or choose another --out."
            ) from None
        except OSError:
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
        with taking_turns(folder.parent / f".{name}.lock"):
            if not folder.exists():
                with drafted(folder, shared=True) as draft:
                    draft.mkdir()
                    write(draft)
    except OSError as error:
        if not folder.exists():
            raise UserError(
                f"Cannot write {folder}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder."
            ) from error
    return folder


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
