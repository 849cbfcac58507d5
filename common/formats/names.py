"""The names of files and folders: what one says, and holding millions of them."""

import re
import unicodedata
import zlib
from array import array
from collections.abc import Iterable, Iterator

from ..errors import require

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif"),
    *(".tif", ".tiff", ".gif", ".pgm", ".ppm", ".pbm"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v"),
    *(".mpg", ".mpeg", ".wmv", ".flv", ".3gp", ".ogv", ".mts", ".m2ts", ".ts"),
)
SAMPLE_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".xml", ".pt")
"""What a data set has many of, unlike its lists and notes."""
SIDECAR_SUFFIXES = (".cls", ".json", ".txt")
"""Of the file that gives a sample of the same name its label, as in WebDataset."""
COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".rar", ".7z")
UNFINISHED_SUFFIXES = (".part", ".partial", ".crdownload", ".download", ".filepart", ".aria2")
WORK = ".preparing"
"""The folder of prepare.py's drafts and journals. It exists only while the work is unfinished."""

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_BLOCK = 32


def split_named_in(name: str) -> str | None:
    """The split that a file such as `imagenet-train-0007.tar` belongs to."""
    words = [word.removesuffix("set") for word in re.findall("[a-z]+", name.lower())]
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


def composed(name: str) -> str:
    """macOS writes an accent apart from its letter. It is the same name."""
    return unicodedata.normalize("NFC", name)


def is_archive(name: str) -> bool:
    name = name.lower()
    return name.endswith((".tar", ".zip")) and not name.endswith((".pth.tar", ".pt.tar"))


def archive_stem(name: str) -> str:
    suffixes = (".tar", ".zip", *COMPRESSED_SUFFIXES)
    return name[: -next(len(suffix) for suffix in suffixes if name.lower().endswith(suffix))]


def is_hidden(path: str) -> bool:
    """Hidden files, and what macOS adds to an archive."""
    return "/." in f"/{path}" or "/__MACOSX/" in f"/{path}/"


def is_note(path: str) -> bool:
    """A file for people to read, whatever its format."""
    return bool(re.match("read_?me|licen[cs]e|terms", path.rpartition("/")[2], re.IGNORECASE))


def folder_name(label: str) -> str:
    """A label is text from a data file, and must not choose where we write. Two stay two."""
    name = re.sub(
        r"^\.|^_(?=_MACOSX)|[%/\\\x00-\x1f]", lambda m: f"%{ord(m[0]):02X}", label.strip()
    )
    require(len(name.encode()) < 250, f"The label `{label[:60]}…` is too long for a class's name.")
    return name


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
