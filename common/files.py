"""Writing files so that nobody sees half of one, locks, the cache, and a file's kind."""

import contextlib
import csv
import errno
import fcntl
import io
import itertools
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from .errors import OutOfReach, UserError, require
from .logs import log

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

_FAULTS_OF_THE_SYSTEM = (
    *(errno.EIO, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EACCES, errno.EPERM),
    *(errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EAGAIN, errno.EHOSTDOWN),
)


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


def cannot_read(path: object, cause: object) -> OutOfReach:
    return OutOfReach(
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
            for code in _FAULTS_OF_THE_SYSTEM:
                if getattr(cause, "errno", None) == code or os.strerror(code) in str(cause):
                    raise cannot_read(path, os.strerror(code)) from None
            cause = cause.__context__
        raise


def is_there(path: Path) -> bool:
    """`Path.exists`, which since Python 3.14 takes any error for a no."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), reading(path):
        return bool(path.stat())
    return False


def set_aside(damaged: Path) -> None:
    """Before its name is used again. Somebody may yet rescue a part of it."""
    names = (damaged.with_name(f"{damaged.name}.damaged{n or ''}") for n in itertools.count())
    damaged.rename(kept := next(name for name in names if not is_there(name)))
    log.warning(f"{damaged} is damaged, and is kept as {kept.name}.")


def write_text(path: Path, text: str, *, sync: bool = True) -> None:
    with atomic_write(path, sync=sync) as file:
        file.write(text.encode("utf-8", errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_write(target) as copy:
        shutil.copyfileobj(original, copy, length=16 << 20)


def kind_of(path: Path) -> str | None:
    """What a file's first bytes say it is, such as "a tar archive", for an error's message."""
    with contextlib.suppress(OSError), reading(path), path.open("rb") as file:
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
def file_lock(path: Path, wait: bool = True) -> Iterator[OSError | None]:
    """Lock `path`, until this process ends at the latest. Yields None, or why it is not locked.

    Without `wait`, that is a `BlockingIOError` if another process has the lock.
    """
    with contextlib.ExitStack() as stack:
        file = failure = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a"))
            # Unlike flock, lockf is not inherited by loader workers that outlive a kill.
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            failure = BlockingIOError() if file and error.errno == errno.EACCES else error
        yield failure


@contextlib.contextmanager
def locked_folder(folder: Path, user: str) -> Iterator[None]:
    """Make the folder and keep any other `user` out."""
    with file_lock(folder / ".lock", wait=False) as failure:
        require(
            not isinstance(failure, BlockingIOError),
            f"Another {user} is using {folder}. Wait for it, or choose another --out.",
        )
        if failure and failure.filename:  # it could not even be opened
            raise cannot_write(folder, failure) from failure
        if failure:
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
        with file_lock(folder.parent / f".{name}.lock"):  # without it, others only repeat the work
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
