"""One tar or zip, read in place: what it holds, and a member's bytes by offset.

Forked workers and threads share the descriptors. Tasks reach archives through folders.py.
"""

import contextlib
import functools
import io
import itertools
import os
import re
import resource
import shlex
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from ..errors import UnreadableSample, UserError, require
from ..files import cannot_read
from ..logs import progress_bar
from .names import COMPRESSED_SUFFIXES, SAMPLE_SUFFIXES, archive_stem, composed, is_hidden

MOST_OPEN_FILES = 4096
MOST_INFLATED = 256_000_000
"""Bytes. A compressed member cannot be read by offset, so it is inflated whole, in memory."""
_READ_WHOLE = 1 << 20
FIRST_PACK = "pack-00000.tar"
PACK_RECORD = ".pack.json"
"""The first member of the archives that prepare.py writes."""
_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd"}
_PROGRAM_OF = {"gz": "gzip", "tgz": "gzip", "bz2": "bzip2", "xz": "xz", "zst": "zstd"}
_MOST_PADDING = 4 << 20
_ZIP_HEADER = struct.Struct("<4s22xHH")  # the magic; the lengths of the name and of the extras
_ENCRYPTED, _UTF8_NAME = 1, 1 << 11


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


def list_archive(name: str, archive: Span, notes: list[str], doubts: list[str]) -> dict[str, Span]:
    """Its files by their paths. Of two with one path, the later counts, as when unpacking.

    Its oddities are added to `notes`, and signs of a loss to `doubts`.
    """
    require(archive.size, f"{name} is empty. Copy or download it again.")
    require(
        not archive.is_deflated,
        f"{name} is compressed inside a zip, so it cannot be read at random. Unzip the outer "
        "archive, and give the folder.",
    )
    files = {}
    with archive.open(name) as file:
        start = file.read(262)
        is_tar = start[257:] == b"ustar"
        for magic, program in () if is_tar else _DECOMPRESSORS.items():
            require(not start.startswith(magic), compressed_message(name, program))
        file.seek(0)
        is_zip = not is_tar and (start.startswith(b"PK") or name.lower().endswith(".zip"))
        list_members, said = (_zip_members, notes) if is_zip else (_tar_members, doubts)
        members = list_members(name, archive, file, said)
        for path, span in progress_bar(members, desc="Indexing", unit=" files", delay=2):
            parts = [part for part in path.split("/") if part not in ("", ".")]
            require(
                ".." not in parts and not re.match("/|[A-Za-z]:/", path),
                f"{name} holds {path!r}, a path that leads out of it. Pack the files again, from "
                "the folder that holds them.",
            )
            if (path := "/".join(parts)) and (path == PACK_RECORD or not is_hidden(path)):
                if isinstance(span, str):
                    raise UserError(f"In {name}, {path} {span}")
                if span.is_deflated and path.lower().endswith(SAMPLE_SUFFIXES):
                    refuse_too_large(f"{name}/{path}", span)
                files[path] = span
    return files


def compressed_message(path: str, program: str | None = None) -> str:
    problem = f"{path} is compressed as a whole, so it cannot be read at random."
    if not (program := program or _PROGRAM_OF.get(path.lower().rpartition(".")[2])):
        return f"{problem} Unpack it, and pack the folder again: tar -cf NAME.tar FOLDER"
    is_named_so = path.lower().endswith(COMPRESSED_SUFFIXES)
    target = archive_stem(path) + (".tar" if is_named_so else "_plain.tar")
    return f"{problem} Convert it: {program} -dc < {shlex.quote(path)} > {shlex.quote(target)}"


def _damaged(name: str) -> UserError:
    return UserError(f"{name} is truncated, damaged or not an archive. Copy or download it again.")


def _tar_members(
    name: str, archive: Span, file: BinaryIO, doubts: list[str]
) -> Iterator[tuple[str, Span | str]]:
    """Each file with its place, or with what is wrong with it."""
    try:
        tar = tarfile.TarFile(fileobj=file, encoding="utf-8")
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # a million would take a gigabyte
            if member.size < 0 or member.offset_data + member.size > archive.size:
                raise _damaged(name)
            if member.isfile() and not member.issparse():
                offset = archive.offset + member.offset_data
                yield member.name, Span(archive.file, offset, member.size, member.size)
            elif member.issym() or member.islnk():
                fix = "Pack the files themselves, with `tar --dereference --hard-dereference`."
                yield member.name, f"is a link. {fix}"
            elif not member.isdir():
                yield member.name, "is a sparse or special file. Pack plain files, without -S."
    except (tarfile.TarError, ValueError, OverflowError, RecursionError):
        raise _damaged(name) from None
    # tarfile takes a cut or damaged header for the end. A whole tar ends in a few blocks of zeros.
    file.seek(tar.offset)
    rest = file.read(_MOST_PADDING)
    if not rest.startswith(bytes(tarfile.BLOCKSIZE)):
        raise _damaged(name)
    require(
        not rest.strip(b"\0") and len(rest) < _MOST_PADDING,
        f"{name} goes on after its end mark, so files would be missed. If it is damaged, copy it "
        "again. If tars were joined with cat, give a folder that holds them instead.",
    )
    # tar pads to 20 blocks, or to as many as it was told: in practice, a power of two.
    record = 1 << (len(rest) - 2 * tarfile.BLOCKSIZE - 1).bit_length()
    if len(rest) > tarfile.RECORDSIZE + 2 * tarfile.BLOCKSIZE and archive.size % record:
        doubts += [
            f"{name} ends in {len(rest):,} zeros, as an unfinished download does, so samples may "
            "be missing. Download it again."
        ]


def _zip_members(
    name: str, archive: Span, file: BinaryIO, notes: list[str]
) -> Iterator[tuple[str, Span | str]]:
    try:
        members = zipfile.ZipFile(file).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        raise _damaged(name) from None
    # After a damaged length, zipfile drops the rest of the table without a word.
    tail = archive.read_part(name, max(0, archive.size - (1 << 17)), 1 << 17)
    end = tail.rpartition(b"PK\5\6")[2]
    if int.from_bytes(end[6:8], "little") not in (0xFFFF, len(members) & 0xFFFF):
        raise _damaged(name)
    paths = _zip_paths(name, members, notes)
    for member, path in zip(members, paths, strict=True):
        raw_name = member.orig_filename.encode(
            "utf-8" if member.flag_bits & _UTF8_NAME else "cp437"
        )
        header = archive.read_part(
            name, max(0, member.header_offset), _ZIP_HEADER.size + len(raw_name)
        )
        magic, *lengths = _ZIP_HEADER.unpack_from(header.ljust(_ZIP_HEADER.size))
        start = member.header_offset + _ZIP_HEADER.size + sum(lengths)
        is_inside = 0 <= start <= archive.size - member.compress_size
        names = {each.replace(b"\\", b"/") for each in (raw_name, header[_ZIP_HEADER.size :])}
        if magic != b"PK\3\4" or len(names) > 1 or not is_inside:
            raise _damaged(name)
        if path.endswith("/"):
            continue
        is_deflated = member.compress_type == zipfile.ZIP_DEFLATED
        if member.flag_bits & _ENCRYPTED:
            yield path, "is encrypted. Unzip it with its password, and pack it again without one."
        elif member.external_attr >> 28 == 0o12:
            yield path, "is a link. Pack the files themselves, without zip's -y."
        elif not is_deflated and member.compress_type != zipfile.ZIP_STORED:
            yield path, "is compressed by an unusual method. Unzip it, and pack it with tar."
        else:
            offset, size = archive.offset + start, min(member.file_size, 2**62)
            span = Span(archive.file, offset, member.compress_size, size, member.CRC, is_deflated)
            yield path, span


def _zip_paths(name: str, members: list[zipfile.ZipInfo], notes: list[str]) -> list[str]:
    """Windows may write backslashes for slashes. In Big5 and GBK, one may be half of a letter."""
    paths, is_known = zip(*map(_zip_name, members), strict=True) if members else ((), ())
    require(
        len(set(paths)) == len({member.orig_filename for member in members}),
        f"{name} holds one name twice, with its accents stored in two ways. Unzip it, rename "
        "one, and pack it again.",
    )
    unknown = [path for path, known in zip(paths, is_known, strict=True) if not known]
    if unknown:
        notes += [
            f"{name} has names in a code page that it does not state, such as {unknown[0]}, so its "
            "classes may have other names and another order than its folder's. Pack it with tar."
        ]
    if not any(re.search(r"[^\0-\x7f]\\", path) for path in unknown):
        return [path.replace("\\", "/") for path in paths]
    if any("/" in path for path in paths):
        return list(paths)
    require(  # if all samples lie equally deep, none has a backslash too many
        len({path.count("\\") for path in paths if path.lower().endswith(SAMPLE_SUFFIXES)}) < 2,
        f"In {name}, a backslash may part folders or be half of a letter, as in {unknown[0]}. "
        "Unzip it with its code page, as `unzip -O big5` does, and give the folder.",
    )
    return [path.replace("\\", "/") for path in paths]


def _zip_name(member: zipfile.ZipInfo) -> tuple[str, bool]:
    """And whether its encoding is known. macOS writes UTF-8 without saying so."""
    name = member.orig_filename.partition("\0")[0]
    if name.isascii() or member.flag_bits & _UTF8_NAME:
        return composed(name), True
    raw = name.encode("cp437")
    # Info-ZIP's field repeats a code page's name in UTF-8.
    checksum = re.escape(zlib.crc32(raw).to_bytes(4, "little"))
    if field := re.search(rb"(?s)up(..)\x01" + checksum, member.extra):
        raw = member.extra[field.end() :][: int.from_bytes(field[1], "little") - 5]
    with contextlib.suppress(UnicodeError):
        return composed(raw.decode()), True
    return name, False


@functools.lru_cache(maxsize=4096)
def some_sample(archive: Path, version: int) -> str | None:
    """The path of a sample near its start. Empty if there is none, and None if that is unknown."""
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:  # damage raises anything
        names: Iterable[str]
        if archive.suffix.lower() == ".zip":
            names = stack.enter_context(zipfile.ZipFile(archive)).namelist()
        else:
            members = stack.enter_context(tarfile.open(archive))
            names = (member.name for member in itertools.islice(members, 200))
        samples = (name for name in names if name.lower().endswith((*SAMPLE_SUFFIXES, ".tar")))
        return next((name for name in samples if not is_hidden(name.removeprefix("./"))), "")
    return None


@functools.lru_cache(maxsize=4096)
def last_member(archive: Path, version: int) -> str | None:
    """The path that is unpacked last, if that can be told without reading all of the archive."""
    with contextlib.suppress(OSError, ValueError, IndexError, zipfile.BadZipFile):
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as members:
                return [name for name in members.namelist() if not name.endswith("/")][-1]
        with archive.open("rb") as file:
            end = file.seek(0, os.SEEK_END) // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE
            for start in range(end, max(0, end - _MOST_PADDING), -tarfile.BLOCKSIZE):
                file.seek(start - tarfile.BLOCKSIZE)
                if (header := file.read(tarfile.BLOCKSIZE))[257:262] == b"ustar":
                    name = header[:100].rstrip(b"\0")
                    return name.decode() if len(name) < 99 and not header[345] else None
    return None
