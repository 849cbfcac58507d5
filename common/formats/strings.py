"""Millions of strings in little memory."""

import zlib
from array import array
from collections.abc import Iterable, Iterator

_BLOCK = 32


class PackedStrings:
    """A list of strings that can only grow, held in compressed blocks in one buffer.

    Reading a Python list touches each string's reference count, so every loader worker ends up
    with its own copy. This buffer is never written again, and stays shared.
    """

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self._buffer = bytearray()
        self._offsets = array("q", [0])
        self._tail: list[str] = []
        for string in strings:
            self.append(string)

    def append(self, string: str) -> None:
        self._tail.append(string)
        if len(self._tail) == _BLOCK:
            self._buffer += zlib.compress(_encode(self._tail), level=1)
            self._offsets.append(len(self._buffer))
            self._tail = []

    def __len__(self) -> int:
        return (len(self._offsets) - 1) * _BLOCK + len(self._tail)

    def __getitem__(self, index: int) -> str:
        blocks = len(self._offsets) - 1
        block, position = divmod(range(blocks * _BLOCK + len(self._tail))[index], _BLOCK)
        if block == blocks:
            return self._tail[position]
        return _decode(self._unpack(block).split(b"\0", position + 1)[position])

    def __iter__(self) -> Iterator[str]:
        for block in range(len(self._offsets) - 1):
            yield from _decode(self._unpack(block)).split("\0")
        yield from self._tail

    def _unpack(self, block: int) -> bytes:
        return zlib.decompress(self._buffer[self._offsets[block] : self._offsets[block + 1]])


def _decode(packed: bytes) -> str:
    return packed.decode(errors="surrogateescape")


def _encode(strings: list[str]) -> bytes:
    # No path holds a NUL; one that is not valid UTF-8 holds surrogates.
    return "\0".join(strings).encode(errors="surrogateescape")
