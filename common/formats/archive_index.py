"""From a path that leads into archives to what it names, through an index that is built once.

The index is a few flat arrays. Unlike Python's objects, those are not written when read, so forked
workers keep sharing them.
"""

# Every sample passes through here, and os.path is several times as fast as pathlib.
# ruff: noqa: PTH100, PTH109, PTH110, PTH112, PTH113, PTH116, PTH118, PTH120

import bisect
import functools
import hashlib
import itertools
import json
import os
import struct
import threading
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..doubts import doubt
from ..errors import UserError
from ..logs import log, warn_once
from ..migrations import doubts_of_index
from ..results import not_data
from .archive_layout import ArchiveLister, Files, are_the_data
from .archives import LargeFile, Span, compressed_message
from .cached import Arrays, cached_arrays, in_users_cache
from .names import COMPRESSED_SUFFIXES, SAMPLE_SUFFIXES, archive_stem, is_archive, is_hidden

FORMAT_VERSION = 1
_ROW = struct.Struct("<Iqqqq?")  # a Span, with its file's number
_NAMES_AT_ONCE = 4096
_RULES = 2
"""Raised when the same archives would be listed otherwise, so that indexes are built again."""
_LARGE_FOLDER, _MOST_LOOKS = 100, 2000


def walking_order(path: str) -> str:
    """A key that sorts paths as a walk through sorted folders meets them."""
    return path.replace("/", "\0")


class Index:
    """Of one archive, or of `archives` in a folder. Paths in it have no slash at either end."""

    def __init__(self, place: str, archives: Sequence[str] = ()) -> None:
        paths = [f"{place}/{name}" for name in archives] or [place]
        self.files = [LargeFile.at(path) for path in paths]
        # The time of the last change of status cannot be set back, as the other can.
        stamps = [(*file[1:], Path(file.path).stat().st_ctime_ns) for file in self.files]
        self.key = hashlib.sha256(ascii((list(archives), stamps, _RULES)).encode()).hexdigest()
        real = Path(place).resolve()
        self._beside = real / ".archives" if archives else real.with_name(f".{real.name}")

        def build() -> Arrays:
            log.info(f"Indexing {place}. Later runs reuse the index.")
            unfolding, spans = ArchiveLister(), [Span(f, 0, f.size, f.size) for f in self.files]
            if archives:
                files = unfolding.several(place, dict(zip(archives, spans, strict=True)))
            else:
                files = unfolding.one(place, spans[0])
            facts = {
                "wrapper": unfolding.wrapper,
                "notes": unfolding.notes,
                "doubts": unfolding.doubts,
            }
            return _as_arrays(files, self.files) | {"facts": np.array(json.dumps(facts))}

        arrays = self.cached("", build)
        self._names, self._starts, self._rows, self._hashes, self._hashed = (
            arrays[name].data for name in ("names", "starts", "rows", "hashes", "hashed")
        )
        facts = json.loads(arrays["facts"].item())
        self.wrapper: str = facts["wrapper"]
        self.notes: list[str] = facts["notes"]
        self.doubts: list[str] = doubts_of_index(facts)

    def file(self, path: str) -> Span | None:
        wanted = _encode(path)
        at = bisect.bisect_left(self._hashes, checksum := zlib.crc32(wanted))
        while at < len(self._hashes) and self._hashes[at] == checksum:
            row = self._hashed[at]
            if self._names[self._starts[row] : self._starts[row + 1] - 1] == wanted:
                number, *place = _ROW.unpack_from(self._rows, row * _ROW.size)
                return Span(self.files[number], *place)
            at += 1
        return None

    def has_folder(self, folder: str) -> bool:
        return not folder or bool(self._within(folder))

    def walk(self, folder: str) -> Iterator[str]:
        """The paths of the files below a folder, from there, in walking order."""
        rows, cut = self._within(folder), len(folder) + bool(folder)
        for row in rows[::_NAMES_AT_ONCE]:
            for path in self._paths(row, min(row + _NAMES_AT_ONCE, rows.stop)):
                yield path[cut:]

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        """The names in a folder, sorted, and whether each is a folder."""
        rows, prefix = self._within(folder), f"{folder}/" if folder else ""
        row = rows.start
        while row < rows.stop:
            for path in self._paths(row, min(row + 64, rows.stop)):
                name, slash, _ = path[len(prefix) :].partition("/")
                yield name, bool(slash)
                if slash:
                    row = self._within(prefix + name).stop
                    break
                row += 1

    def _paths(self, start: int, stop: int) -> list[str]:
        packed = bytes(self._names[self._starts[start] : self._starts[stop] - 1])
        return packed.decode(errors="surrogateescape").split("\0")

    def _within(self, folder: str) -> range:
        rows = range(len(self._hashes))

        def first_after(bound: str) -> int:
            key = walking_order(folder) + bound
            return bisect.bisect_left(
                rows, key, key=lambda r: walking_order(*self._paths(r, r + 1))
            )

        return range(first_after("\0"), first_after("\1")) if folder else rows

    def cached(self, topic: str, build: Callable[[], Arrays]) -> Arrays:
        """What follows from these archives alone. One process builds it, while others wait."""
        name = ".".join(filter(None, (self._beside.name, topic, "index")))
        places = [beside := self._beside.with_name(name), in_users_cache(beside, "indexes")]
        return cached_arrays(places, self.key, FORMAT_VERSION, build)


def _encode(path: str) -> bytes:
    return path.encode(errors="surrogateescape")


def _as_arrays(files: Files, archives: Sequence[LargeFile]) -> Arrays:
    paths, numbers = sorted(files, key=walking_order), {f: n for n, f in enumerate(archives)}
    rows = b"".join(_ROW.pack(numbers[files[path].file], *files[path][1:]) for path in paths)
    names = [_encode(path) for path in paths]
    hashes = np.fromiter(map(zlib.crc32, names), np.uint32, len(names))
    hashed = np.argsort(hashes, kind="stable").astype(np.uint32)
    return {
        "names": np.frombuffer(b"\0".join([*names, b""]), np.uint8),
        "starts": np.cumsum([0, *(len(name) + 1 for name in names)], dtype=np.int64),
        "rows": np.frombuffer(rows, np.uint8),
        "hashes": hashes[hashed],
        "hashed": hashed,
    }


class Mount(NamedTuple):
    """An archive, or a folder's archives, seen as a folder."""

    contents: Index
    stamp: tuple[int, ...]
    on_disk: frozenset[str] = frozenset()
    """The folder's other entries. They hide members of the same name."""

    def find(self, path: str) -> tuple[str, Span | None] | None:
        """A member's name in the index, with its bytes unless it is a folder."""
        if self.on_disk and (path in self.on_disk or path.partition("/")[0] in self.on_disk):
            return None
        if span := self.contents.file(name := self.contents.wrapper + path):
            return name, span
        for name in self._spellings(path):
            if (span := self.contents.file(name)) or self.contents.has_folder(name):
                return name, span
        return None

    def _spellings(self, path: str) -> Iterator[str]:
        """A path may name the wrapper or an inner archive, and have its accents either way."""
        *folders, last = path.split("/")
        spellings = [
            path,
            "/".join(archive_stem(p) if is_archive(p) else p for p in (*folders, last)),
        ]
        spellings += [unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]
        wrapper = self.contents.wrapper.split("/")[:-1]
        for depth in range(len(wrapper), -1, -1):
            for spelling in dict.fromkeys(spellings):
                yield "/".join([*wrapper[:depth], spelling]).rstrip("/")


class Found(NamedTuple):
    contents: Index
    name: str
    span: Span | None
    """None for a folder."""


_mounts: dict[str, Mount] = {}
_mounting = threading.RLock()


def known_member(path: Path | str) -> Found | None:
    """Among the archives that were opened already. It asks the file system nothing."""
    if not _mounts:
        return None
    place = _mounted_above(full := _absolute(path))
    return _find(_mounts[place], place, full) if place else None


def find_member(path: Path | str) -> Found | None:
    """What archives hold under this path, if anything."""
    place = _mounted_above(full := _absolute(path))
    if place and (found := _find(mount_at(place), place, full)):
        return found
    place = full
    while not os.path.exists(place):
        place = os.path.dirname(place)
    return _find(mount_at(place), place, full)


def _mounted_above(place: str) -> str:
    while place and place not in _mounts:
        place = place.rpartition("/")[0]
    return place


def _find(mount: Mount | None, place: str, path: str) -> Found | None:
    found = mount and mount.find(path[len(place) + 1 :])
    return Found(mount.contents, *found) if mount and found else None


def _absolute(path: Path | str) -> str:
    if ".." not in (path := str(path)):
        return os.path.abspath(path)
    # After a link, `..` leads elsewhere. Later links stay, since their names mark archives.
    before, up, after = f"{os.path.join(os.getcwd(), path)}/".rpartition("/../")
    return os.path.normpath(os.path.join(os.path.realpath(before + up), after))


def mount_at(place: Path | str, recheck: bool = False) -> Mount | None:
    """None unless `place` is an archive, or a folder whose archives are its data.

    A folder's own time stands for its archives', unless `recheck` is given.
    """
    place = _absolute(place)
    with _mounting:
        known, stamp = _mounts.get(place), _stamp(place)
        if known and known.stamp == stamp and not recheck:
            return known
        _mounts.pop(place, None)
        mount = _mount_folder(place, stamp, known) if os.path.isdir(place) else None
        if os.path.isfile(place):
            refuse_compressed(place)
            if is_archive(place):
                mount = known if known and known.stamp == stamp else Mount(Index(place), stamp)
        if mount:
            for message in mount.contents.doubts[:1]:
                doubt(f"{place}: {message}")
            _mounts[place] = mount
            for note in mount.contents.notes:
                warn_once(f"{place}: {note}")
        return mount


def refuse_compressed(file: Path | str) -> None:
    if str(file).lower().endswith(COMPRESSED_SUFFIXES):
        raise UserError(compressed_message(str(file)))


def _stamp(place: str) -> tuple[int, ...]:
    try:
        found = os.stat(place)
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _mount_folder(folder: str, stamp: tuple[int, ...], before: Mount | None) -> Mount | None:
    # Listing a large folder for each of many missing files would take quadratic time.
    count, archives = _archives_in(folder, stamp)
    archives = archives if count > _LARGE_FOLDER else _archives_in.__wrapped__(folder, stamp)[1]
    if not archives:
        return None
    others = sorted(set(_names_in(folder)).difference(archives))
    if not are_the_data(archives, unpacked := unpacked_in(folder, others)):
        return None
    files = [LargeFile.at(f"{folder}/{name}") for name in archives]
    index = (
        before.contents if before and before.contents.files == files else Index(folder, archives)
    )
    tops = {name for name, _ in index.entries(index.wrapper.rstrip("/"))}
    # A class's unpacked folder stands for it. A shard's would be taken for a class.
    on_disk = {
        name
        for name in others
        if (name in unpacked) == (name in tops) or os.path.isfile(f"{folder}/{name}")
    }
    for name in tops.intersection(others) - on_disk:  # such as corrected transcripts
        inside = Path(folder, name).rglob("*")
        on_disk |= {path.relative_to(folder).as_posix() for path in inside if path.is_file()}
    return Mount(index, _stamp(folder), frozenset(on_disk))


def _names_in(folder: str) -> list[str]:
    try:
        names = set(os.listdir(folder))  # noqa: PTH208
        return [name for name in names - not_data(folder, names) if not is_hidden(name)]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


@functools.lru_cache(maxsize=64)
def _archives_in(folder: str, stamp: tuple[int, ...]) -> tuple[int, list[str]]:
    """The number of entries, and the archives among them, unless loose samples rule them out."""
    names = _names_in(folder)
    archives = [name for name in names if is_archive(name) and os.path.isfile(f"{folder}/{name}")]
    is_loose = archives and any(name.lower().endswith(SAMPLE_SUFFIXES) for name in names)
    return len(names), [] if is_loose else sorted(archives)


def unpacked_in(folder: str, names: list[str]) -> set[str]:
    """Those of these entries that are samples, or folders of samples."""

    def holds_samples(name: str) -> bool:
        walk = _names_below(f"{folder}/{name}")
        return any(
            count >= _MOST_LOOKS or (each.lower().endswith(SAMPLE_SUFFIXES) and each[0] != ".")
            for count, each in enumerate(
                itertools.filterfalse(is_archive, itertools.chain([name], walk))
            )
        )

    return set(filter(holds_samples, names))


def _names_below(root: str) -> Iterator[str]:
    for folder, inside, files in os.walk(root):
        ours = not_data(folder, {*files, *inside})
        inside[:] = set(inside) - ours
        yield from (name for name in (*files, *inside) if name not in ours)
