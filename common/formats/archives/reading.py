"""Reading parts of large files by offset. Forked workers and threads share the descriptors."""

import contextlib
import functools
import io
import os
import resource
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, Self

from ...errors import UnreadableSample, UserError
from ...files import cannot_read

MOST_OPEN_FILES = 4096
MOST_INFLATED = 256_000_000
"""Bytes. A compressed member cannot be read by offset, so it is inflated whole, in memory."""
_READ_WHOLE = 1 << 20


class LargeFile(NamedTuple):
    """A file on disk as it was when we first saw it. Offsets hold for nothing else."""

    path: str
    size: int
    changed_at: int

    @classmethod
    def at(cls, path: str) -> Self:
        found = os.stat(path)  # noqa: PTH116
        return cls(path, found.st_size, found.st_mtime_ns)

    def read(self, offset: int, length: int) -> bytes:
        # Not through a mapping: if the file is cut meanwhile, that kills the process.
        try:
            file = _opener()(self)
            content, now = os.pread(file.number, length, offset), os.fstat(file.number)
        except OSError as error:
            if isinstance(error, FileNotFoundError):
                raise UserError(f"{self.path} cannot be read: it is gone. Restore it.") from None
            raise cannot_read(self.path, error.strerror) from None
        if now.st_size != self.size or now.st_mtime_ns != self.changed_at:
            how = "become shorter" if now.st_size < self.size else "changed"
            raise UserError(f"{self.path} has {how} since it was opened. Restore it.")
        return content


class _Descriptor:
    """It closes when the last reader lets go, which may be after the cache has dropped it."""

    number = -1

    def __init__(self, file: LargeFile) -> None:
        self.number = os.open(file.path, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


@functools.cache
def _opener() -> Callable[[LargeFile], _Descriptor]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = min(limit for limit in (hard, 2 * MOST_OPEN_FILES) if limit >= 0)
    if 0 <= soft < allowed:  # the usual 1,024 would not hold ImageNet's 1,000 class tars
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            soft = allowed
    return functools.lru_cache(min(allowed, soft if soft >= 0 else allowed) // 2)(_Descriptor)


class Span(NamedTuple):
    """Where a member's bytes lie. A whole file is a span too."""

    file: LargeFile
    offset: int
    stored: int
    size: int
    crc: int = -1
    """Only a zip has one."""
    is_deflated: bool = False

    @classmethod
    def whole(cls, path: str) -> Self:
        file = LargeFile.at(path)
        return cls(file, 0, file.size, file.size)

    def read(self, name: object) -> bytes:
        """All of it. `name` is for messages."""
        if self.is_deflated:
            refuse_too_large(name, self)
        content = self.file.read(self.offset, self.stored)
        if self.is_deflated:
            try:  # the stated size may be a lie
                content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, self.size + 1)
            except zlib.error:
                content = b""
            if len(content) > self.size:
                raise UnreadableSample(
                    f"{name} inflates past the {self.size:,} bytes that its zip states. "
                    "Copy or download the archive again."
                )
        if len(content) != self.size or (self.crc >= 0 and zlib.crc32(content) != self.crc):
            raise UnreadableSample(f"{name} is damaged. Copy or download its archive again.")
        return content

    def read_part(self, name: object, start: int, length: int) -> bytes:
        if self.is_deflated:
            return _inflated(self, name)[start : start + length]
        return self.file.read(self.offset + start, max(0, min(length, self.size - start)))

    def open(self, name: object) -> BinaryIO:
        if self.is_deflated or self.size <= _READ_WHOLE:
            return io.BytesIO(self.read(name))
        return io.BufferedReader(_Window(self))


_inflated = functools.lru_cache(maxsize=2)(Span.read)


def refuse_too_large(name: object, span: Span) -> None:
    if span.is_deflated and span.size > MOST_INFLATED:
        raise UserError(
            f"{name} inflates to {span.size:,} bytes, past the limit of {MOST_INFLATED:,} for a "
            "compressed member. Unzip it, or pack it without compression, with tar or `zip -0`."
        )


class _Window(io.RawIOBase):
    def __init__(self, span: Span) -> None:
        self._span, self._position = span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._span.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._span.read_part("", self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
