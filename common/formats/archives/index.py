"""The table of what archives hold. It is built once, and cached as a few flat arrays.

Arrays, unlike Python's objects, are not written when read, so forked workers keep sharing them.
"""

import bisect
import hashlib
import json
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ...logs import log
from ..cached import Arrays, cached_arrays, in_users_cache
from .layout import ArchiveLister, Files
from .reading import LargeFile, Span

FORMAT_VERSION = 1
_ROW = struct.Struct("<Iqqqq?")  # a Span, with its file's number
_NAMES_AT_ONCE = 4096
_RULES = 2
"""Raised when the same archives would be listed otherwise, so that indexes are built again."""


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
            facts = {"wrapper": unfolding.wrapper, "notes": unfolding.notes}
            return _as_arrays(files, self.files) | {"facts": np.array(json.dumps(facts))}

        arrays = self.cached("", build)
        self._names, self._starts, self._rows, self._hashes, self._hashed = (
            arrays[name].data for name in ("names", "starts", "rows", "hashes", "hashed")
        )
        facts = json.loads(arrays["facts"].item())
        self.wrapper: str = facts["wrapper"]
        self.notes: list[str] = facts["notes"]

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
