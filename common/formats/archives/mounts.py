"""From a path that leads into an archive, or into a folder of archives, to what it names."""

# Every sample passes through here, and os.path is several times as fast as pathlib.
# ruff: noqa: PTH100, PTH109, PTH110, PTH112, PTH113, PTH116, PTH118, PTH120

import functools
import itertools
import os
import threading
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import require
from ...logs import warn_once
from ..names import COMPRESSED_SUFFIXES, SAMPLE_SUFFIXES, archive_stem, is_archive, is_hidden
from .index import Index
from .layout import are_the_data
from .listing import compressed_message
from .reading import LargeFile, Span

_LARGE_FOLDER, _MOST_LOOKS = 100, 2000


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
    place = full = _absolute(path)
    while place and place not in _mounts:
        place = place.rpartition("/")[0]
    return _find(_mounts[place], place, full) if place else None


def find_member(path: Path | str) -> Found | None:
    """What archives hold under this path, if anything."""
    place = full = _absolute(path)
    while place and place not in _mounts:
        place = place.rpartition("/")[0]
    if place and (found := _find(mount_at(place), place, full)):
        return found
    place = full
    while not os.path.exists(place):
        place = os.path.dirname(place)
    return _find(mount_at(place), place, full)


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
        if os.path.isdir(place):
            mount = _mount_folder(place, stamp, known)
        elif os.path.isfile(place):
            refuse_compressed(place)
            is_same = known and known.stamp == stamp
            mount = known if is_same else Mount(Index(place), stamp) if is_archive(place) else None
        else:
            mount = None
        if mount:
            _mounts[place] = mount
            for note in mount.contents.notes:
                warn_once(f"{place}: {note}")
        return mount


def refuse_compressed(file: Path | str) -> None:
    if str(file).lower().endswith(COMPRESSED_SUFFIXES):
        require(False, compressed_message(str(file)))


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
        return [name for name in os.listdir(folder) if not is_hidden(name)]  # noqa: PTH208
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
        walk = (n for _, inside, files in os.walk(f"{folder}/{name}") for n in (*files, *inside))
        return any(
            count >= _MOST_LOOKS or (each.lower().endswith(SAMPLE_SUFFIXES) and each[0] != ".")
            for count, each in enumerate(
                itertools.filterfalse(is_archive, itertools.chain([name], walk))
            )
        )

    return set(filter(holds_samples, names))
