"""Millions of strings in little memory."""

import zlib
from array import array
from collections.abc import Iterable, Iterator

_BLOCK = 64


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
        block, position = divmod(range(len(self))[index], _BLOCK)
        return self._block(block)[position]

    def __iter__(self) -> Iterator[str]:
        for block in range(len(self._offsets)):
            yield from self._block(block)

    def _block(self, block: int) -> list[str]:
        if block == len(self._offsets) - 1:
            return self._tail
        packed = self._buffer[self._offsets[block] : self._offsets[block + 1]]
        return zlib.decompress(packed).decode(errors="surrogateescape").split("\0")


def _encode(strings: list[str]) -> bytes:
    # No path holds a NUL; one that is not valid UTF-8 holds surrogates.
    return "\0".join(strings).encode(errors="surrogateescape")
