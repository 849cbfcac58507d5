"""Finding and reading a data set's files, past the litter, on disk or inside archives.

To these functions a tar or a zip is a folder, so `data.zip/train/1.jpg` is a file's path. Use them
in place of `Path.exists`, `is_dir`, `is_file`, `open` and `read_bytes` for a user's data.
"""

import contextlib
import errno
import functools
import hashlib
import heapq
import itertools
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from ..doubts import doubt
from ..errors import name_some, require
from ..logs import warn_once
from ..results import not_data
from .archive_index import (
    Found,
    find_member,
    known_member,
    mount_at,
    refuse_compressed,
    unpacked_in,
    walking_order,
)
from .archive_layout import are_the_data, ignored_archives
from .archives import FIRST_PACK, Span, compressed_message, last_member, some_sample
from .names import (
    COMPRESSED_SUFFIXES,
    SAMPLE_SUFFIXES,
    UNFINISHED_SUFFIXES,
    archive_stem,
    is_archive,
    is_hidden,
    is_note,
    split_named_in,
)

# Beside the files that we read, these would be taken by a user for part of the data.
_UNREAD = {
    ".jpg": (".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".pdf"),
    ".mp4": (".vob", ".mxf", ".dv", ".gif"),
}
_LARGE_FOLDER = 100
_unseen = ContextVar("unseen", default=frozenset[Path]())


# One file


def exists(path: Path) -> bool:
    return path.exists() or find_member(path) is not None


def is_file(path: Path) -> bool:
    if path.is_file():
        refuse_compressed(path)
        return not is_archive(path.name)
    return bool(not path.is_dir() and (found := find_member(path)) and found.span)


def is_folder(path: Path) -> bool:
    if path.is_file():
        refuse_compressed(path)
        return is_archive(path.name)
    return path.is_dir() or bool((found := find_member(path)) and not found.span)


def span_of(path: Path | str) -> Span:
    """Where a file's bytes lie, for its size and for reading parts of it."""
    found = known_member(path) or (None if os.path.isfile(path) else find_member(path))  # noqa: PTH113
    if found and found.span:
        return found.span
    if not os.path.isfile(path):  # noqa: PTH113
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return Span.whole(os.path.abspath(path))  # noqa: PTH100


def open_file(path: Path | str) -> BinaryIO:
    if not ((found := known_member(path)) and found.span):
        try:
            return open(path, "rb")  # noqa: PTH123
        except (FileNotFoundError, NotADirectoryError):
            pass
    return span_of(path).open(path)


def read_bytes(path: Path | str) -> bytes:
    with open_file(path) as file:
        return file.read()


# Folders


def require_folder(path: Path) -> None:
    require(exists(path), f"No file or folder {path}. Check the path.")
    convert = f"{path} holds Parquet tables. Convert them with prepare.py, and give its --out."
    require(path.suffix.lower() != ".parquet" or is_folder(path), convert)
    require(is_folder(path), f"{path} is a file. Give a folder, or a .tar or .zip of one.")
    if mount_at(path, recheck=True) or not path.is_dir():
        return
    with os.scandir(path) as entries:
        names = (e.name for e in entries if e.name[0] != "." and not e.name.endswith(".md"))
        packed = []
        for name in names:
            if not name.lower().endswith((".parquet", *COMPRESSED_SUFFIXES)):
                return
            packed.append(name)
    for name in sorted(packed):
        refuse_compressed(path / name)
    require(not packed, convert)


def subfolders(root: Path) -> list[str]:
    """The names of the folders in `root`, sorted."""
    return [name for name, is_dir in _names(root) if is_dir]


def top_files(root: Path, suffixes: tuple[str, ...]) -> list[str]:
    """The names of the files in `root` itself that end in a suffix, in any case, sorted."""
    return [name for name, is_dir in _names(root) if name.lower().endswith(suffixes) and not is_dir]


def find_entry(folder: Path, name: str) -> Path | None:
    """The file or folder `name` in `folder`, in any letter case."""
    if exists(folder / name):
        return folder / name
    if not is_folder(folder):
        return None
    # Listing a large folder for each of many missing names would take quadratic time.
    found = find_member(folder)
    version = found and found.contents.key, folder.exists() and folder.stat().st_mtime_ns
    names = _lower_case_names(folder.absolute(), version)
    names = names if len(names) > _LARGE_FOLDER else _lower_case_names.__wrapped__(folder, version)
    return folder / names[name.lower()] if name.lower() in names else None


def find_beside(path: Path, name: str) -> Path | None:
    """The file, folder or archive `name` beside a path.

    Beside what lies on disk it looks into no archive, which would index all that are there.
    """
    is_there = Path.exists if path.exists() else exists
    places = (path.absolute().parent / f"{name}{ending}" for ending in ("", ".tar", ".zip"))
    return next(filter(is_there, places), None)


@functools.lru_cache(maxsize=16)
def _lower_case_names(folder: Path, version: object) -> dict[str, str]:
    return {name.lower(): name for name, _ in reversed(_names(folder))}


def walk_files(
    root: Path, suffixes: tuple[str, ...], links: list[Path] | None = None, data: Path | None = None
) -> Iterator[str]:
    """The relative paths of the files at any depth that end in a suffix, in any case, sorted.

    The links to folders that it follows are added to `links`. `data` is the data set, if `root` is
    only a part of it. Samples in a format that we do not read are refused.
    """
    unread_suffixes = tuple(s for usual in _UNREAD if usual in suffixes for s in _UNREAD[usual])
    unread: list[str] = []
    for path in all_files(root, links, data):
        if path.lower().endswith(suffixes):
            yield path
        elif path.lower().endswith(unread_suffixes) and not is_note(path):
            twins = (
                (root / path).with_suffix(s) for each in suffixes for s in (each, each.upper())
            )
            if len(unread) > _LARGE_FOLDER or not any(map(exists, twins)):  # as a camera's RAW has
                unread.append(path)
    if unread:
        doubt(
            f"{len(unread):,} file(s) in {root} are in a format that is not read: "
            f"{name_some(unread, 3)}. Convert them to {suffixes[0]}, or move them out."
        )


def holds_files(root: Path, suffixes: tuple[str, ...]) -> bool:
    return any(path.lower().endswith(suffixes) for path in all_files(root))


@contextlib.contextmanager
def hiding(paths: Iterable[Path]) -> Iterator[None]:
    """Inside, a folder is listed without these: a training set, without its validation sets."""
    before = _unseen.set(frozenset(path.resolve() for path in paths))
    try:
        yield
    finally:
        _unseen.reset(before)


def all_files(
    root: Path, links: list[Path] | None = None, data: Path | None = None
) -> Iterator[str]:
    """`walk_files`, of every kind."""

    def on_disk(entries: list[os.DirEntry[str]], prefix: str) -> Iterator[str]:
        for entry in entries:
            if not entry.is_dir():
                yield prefix + entry.name
                continue
            if links is not None and entry.is_symlink():
                links.append(Path(entry.path))
            yield from walk(entry.path, f"{prefix}{entry.name}/")

    def walk(folder: str, prefix: str) -> Iterator[str]:
        entries, packed = _open_folder(folder, str(data or root))
        if not packed:
            return on_disk(entries, prefix)
        unpacked, members = {entry.name for entry in entries}, packed.contents.walk(packed.name)
        if not unpacked:
            return (prefix + path for path in members)
        members = (prefix + path for path in members if path.partition("/")[0] not in unpacked)
        return heapq.merge(on_disk(entries, prefix), members, key=walking_order)

    return walk(str(root), "")


def expand_paths(paths: Iterable[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """The files that were named, and those found in the folders that were named."""
    files = []
    for path in paths:
        require(exists(path), f"No file or folder {path}. Check the path.")
        found = [path / name for name in walk_files(path, suffixes)] if is_folder(path) else [path]
        require(found, f"{path} holds no {', '.join(suffixes)} files. Check the path.")
        files += found
    return files


def _names(folder: Path) -> list[tuple[str, bool]]:
    entries, packed = _open_folder(str(folder))
    names = dict(packed.contents.entries(packed.name)) if packed else {}
    return sorted((names | {entry.name: entry.is_dir() for entry in entries}).items())


def _open_folder(folder: str, data: str = "") -> tuple[list[os.DirEntry[str]], Found | None]:
    """What it holds on disk, sorted, and where archives hold the rest."""
    if known_member(folder) or not os.path.isdir(folder):  # noqa: PTH112
        found = find_member(folder)
        if found and not found.span and not (os.path.isdir(folder) and mount_at(folder)):  # noqa: PTH112
            return [], found
    with os.scandir(folder) as listing:
        by_name = {entry.name: entry for entry in listing}
    hidden = not_data(folder, by_name) | {"__MACOSX"}
    hidden |= {p.name for p in _unseen.get() if p.name in by_name and p.parent.samefile(folder)}
    entries = [e for name, e in by_name.items() if name[0] != "." and name not in hidden]
    entries = [entry for entry in entries if not entry.is_symlink() or _leads_on(entry.path)]
    entries.sort(key=lambda entry: entry.name)
    endings = (".tar", ".zip", *COMPRESSED_SUFFIXES)
    for entry in entries:
        if entry.name.endswith(UNFINISHED_SUFFIXES):
            doubt(f"{entry.path} is an unfinished download. Finish it, or remove it.")
    packed = [e.name for e in entries if e.name.lower().endswith(endings) and e.is_file()]
    if not packed:
        return _beside_packs(folder, entries)

    archives, names = list(filter(is_archive, packed)), [entry.name for entry in entries]
    present = {*names, *map(archive_stem, archives)}
    for name in archives:
        if archive_stem(name) in names:
            _refuse_half_unpacked(Path(folder, name))
    for name in packed:
        if name.lower().endswith(COMPRESSED_SUFFIXES) and archive_stem(name) not in present:
            _pass_over(Path(folder, name), compressed_message(f"{folder}/{name}"), data)
    unpacked = unpacked_in(folder, names) if archives else set()
    is_inner = data not in ("", folder) and not split_named_in(folder.removeprefix(data))
    if archives and is_inner and not unpacked:  # among unpacked data, it is a backup as a rule
        unpacked = _unpacked_in_data(data, Path(data).stat().st_mtime_ns)
    if are_the_data(archives, unpacked) and (mount := mount_at(folder)):
        return [entry for entry in entries if entry.name in mount.on_disk], find_member(folder)
    for name in archives:
        for complaint in ignored_archives(folder, [name], unpacked):
            _pass_over(Path(folder, name), complaint, data)
    return entries, None


def _is_unpacked(member: str, folder: Path) -> bool:
    """Also without the folders around it, or converted."""
    parts = [part for part in member.split("/") if part != "."]
    places = [folder.joinpath(*parts[start:]) for start in range(len(parts))]
    converted = (place.with_suffix(suffix) for place in places for suffix in SAMPLE_SUFFIXES)
    return any(map(Path.exists, itertools.chain(places, converted)))


def _refuse_half_unpacked(archive: Path) -> None:
    last = last_member(archive, archive.stat().st_mtime_ns) or ""
    unpacked = archive.with_name(archive_stem(archive.name))
    is_sample = last.isascii() and last.lower().endswith(SAMPLE_SUFFIXES)
    is_begun = unpacked.is_dir() and any(unpacked.iterdir())
    if (
        is_sample
        and is_begun
        and not (is_hidden(last.removeprefix("./")) or _is_unpacked(last, unpacked))
    ):
        doubt(
            f"{unpacked} lacks {Path(last).name} of {archive.name}, so it may be half unpacked. "
            "Unpack it again, or remove the folder or the archive."
        )


def _pass_over(archive: Path, complaint: str, data: str) -> None:
    """An archive that is not read must hold no samples, or be the copy of those around it."""
    member = some_sample(archive, archive.stat().st_mtime_ns)
    places = [up for up in archive.parents if up.is_relative_to(data or archive.parent)]
    if member != "" and not (member and any(_is_unpacked(member, place) for place in places)):
        doubt(f"{complaint} Or move it out of the data.")


@functools.lru_cache(maxsize=4)
def _unpacked_in_data(data: str, version: int) -> set[str]:
    names = {path.name for path in Path(data).iterdir()}
    return unpacked_in(
        data, [name for name in names - not_data(data, names) if not is_hidden(name)]
    )


def _beside_packs(
    folder: str, entries: list[os.DirEntry[str]]
) -> tuple[list[os.DirEntry[str]], Found | None]:
    """A folder that was made for corrections does not hide the packed one of its name."""
    if all(entry.name.lower().endswith(".txt") for entry in entries):
        above = (
            place for place in Path(folder).absolute().parents if (place / FIRST_PACK).exists()
        )
        if (place := next(above, None)) and mount_at(place) and (found := known_member(folder)):
            return [], found
    return entries, None


def _leads_on(link: str) -> bool:
    """False for a link back to a folder above it, through which all would be found again."""
    if not os.path.isdir(link):  # noqa: PTH112
        # A broken link to a file stays, and its reader names it.
        if os.path.exists(link) or Path(link).suffix:  # noqa: PTH110
            return True
        doubt(f"The link {link} leads nowhere. Restore its folder, or remove it.")
        return False
    target, above = Path(link).resolve(), Path(os.path.abspath(link)).parents  # noqa: PTH100
    if leads_back := any(folder.resolve().is_relative_to(target) for folder in above):
        warn_once(f"The link {link} leads back to a folder above it, and is ignored.")
    return not leads_back


def changed_since(record: Path, files: Iterable[Path | str]) -> list[bool]:
    """For each file on disk, whether it was written or moved after `record` was."""
    made, changes = record.stat().st_ctime_ns, []
    for file in files:
        with contextlib.suppress(OSError):
            changes.append(False)
            changes[-1] = os.stat(file).st_ctime_ns > made  # noqa: PTH116
    return changes


def stamp_of_files(files: Iterable[Path | str], settings: str = "") -> str:
    """It changes with the settings, and with any file's size, times or inode. No file is read."""
    facts: list[object] = [settings]
    for file in files:
        with contextlib.suppress(OSError):
            if (member := known_member(file)) and member.span:
                file, facts = member.span.file.path, [*facts, member.span.offset]
            of = os.stat(file)  # noqa: PTH116
            facts += [of.st_size, of.st_mtime_ns, of.st_ctime_ns, of.st_ino]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]
