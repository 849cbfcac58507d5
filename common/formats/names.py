"""What a name says about a file or a folder."""

import re
import unicodedata
from collections.abc import Iterable

from ..errors import require

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif"),
    *(".tif", ".tiff", ".gif", ".pgm", ".ppm", ".pbm"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v"),
    *(".mpg", ".mpeg", ".wmv", ".flv", ".3gp", ".ogv", ".mts"),
)
SAMPLE_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".xml", ".pt")
"""What a data set has many of, unlike its lists and notes."""
SIDECAR_SUFFIXES = (".cls", ".json", ".txt")
"""Of the file that gives a sample of the same name its label, as in WebDataset."""
COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".rar", ".7z")
UNFINISHED_SUFFIXES = (".part", ".partial", ".crdownload", ".download", ".filepart", ".aria2")

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named_in(name: str) -> str | None:
    """The split that a file such as `imagenet-train-0007.tar` belongs to."""
    words = [word.removesuffix("set") for word in re.findall("[a-z]+", name.lower())]
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


def composed(name: str) -> str:
    """macOS writes an accent apart from its letter. It is the same name."""
    return unicodedata.normalize("NFC", name)


def are_composed(names: Iterable[str] | None) -> bool:
    """False for the classes of a release's run or maps that kept such names, and their order."""
    return all(unicodedata.is_normalized("NFC", name) for name in names or ())


def is_archive(name: str) -> bool:
    name = name.lower()
    return name.endswith((".tar", ".zip")) and not name.endswith((".pth.tar", ".pt.tar"))


def archive_stem(name: str) -> str:
    suffixes = (".tar", ".zip", *COMPRESSED_SUFFIXES)
    return name[: -next(len(suffix) for suffix in suffixes if name.lower().endswith(suffix))]


def is_hidden(path: str) -> bool:
    """Hidden files, and what macOS adds to an archive."""
    return "/." in f"/{path}" or "/__MACOSX/" in f"/{path}/"


def folder_name(label: str) -> str:
    """A label is text from a data file, and must not choose where we write. Two stay two."""
    name = re.sub(
        r"^\.|^_(?=_MACOSX)|[%/\\\x00-\x1f]", lambda m: f"%{ord(m[0]):02X}", label.strip()
    )
    require(len(name.encode()) < 250, f"The label `{label[:60]}…` is too long for a class's name.")
    return name
