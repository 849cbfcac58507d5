"""How archives make one folder: which of them count, and whether each is a class or a shard."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from ..errors import UserError, name_some, require
from .archives import PACK_RECORD, Span, list_archive
from .names import (
    SAMPLE_SUFFIXES,
    SIDECAR_SUFFIXES,
    VIDEO_SUFFIXES,
    archive_stem,
    is_archive,
    is_note,
    split_named_in,
)

Files = dict[str, Span]
_MOST_NESTING = 3
_LABEL = re.compile(r"\.(cls|class|label|target|index)s?\d*(\.txt|\.json)?$", re.IGNORECASE)
_COPY = re.compile(r"(.+?)(?: ?\(\d+\)| (?:- )?copy(?: \d+)?)", re.IGNORECASE)


def are_the_data(archives: Iterable[str], unpacked: Iterable[str]) -> bool:
    """Whether a folder's archives are read. `unpacked` names its samples and their folders."""
    return set(unpacked) < set(map(archive_stem, archives))


def ignored_archives(folder: str, archives: Iterable[str], unpacked: Collection[str]) -> list[str]:
    """A warning, unless each of them lies beside its own unpacked folder."""
    ignored = [name for name in archives if archive_stem(name) not in unpacked]
    if not (unpacked and ignored):
        return []
    return [
        f"{name_some(ignored, 3)} in {folder or 'an archive'} is not read, since unpacked data "
        f"lies beside it ({min(unpacked)}). To use both, unpack everything or pack everything."
    ]


class ArchiveLister:
    """Lists archives, and the archives within them. `notes` and `doubts` are for their reader."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self.wrapper = ""
        """The folders around everything, which `tar -cf` puts there and nobody means."""

    def one(self, name: str, archive: Span) -> Files:
        files = self._contents(name, archive, 0)
        if files.pop(PACK_RECORD, None) is None:
            self.wrapper = _shared_folder(files)
        return files

    def several(self, folder: str, archives: Mapping[str, Span]) -> Files:
        files = self._joined(folder, archives, 0)
        if files.pop(PACK_RECORD, None) is None:
            self.wrapper = _wrapper(files)
        return files

    def _contents(self, name: str, archive: Span, depth: int) -> Files:
        require(depth <= _MOST_NESTING, f"{name} lies too deep in archives. Unpack the outer one.")
        files, inner = list_archive(name, archive, self.notes, self.doubts), dict[str, Files]()
        for path in sorted(filter(is_archive, files)):
            folder = path[: path.rfind("/") + 1]
            inner.setdefault(folder, {})[path[len(folder) :]] = files.pop(path)
        beside = _unpacked_in(inner, files) if inner else {}
        loose = min(_samples(files), default="") if inner else ""
        for folder, archives in inner.items():
            is_backup = loose and not beside[folder] and not split_named_in(folder)
            unpacked = {loose} if is_backup else beside[folder]
            if not are_the_data(archives, unpacked):
                for each, span in archives.items():
                    is_lost = beside[folder] and _holds_other_samples(each, span, files)
                    said = self.doubts if is_lost else self.notes
                    said += ignored_archives(folder, [each], unpacked)
                continue
            joined = self._joined(f"{name}/{folder}".rstrip("/"), archives, depth + 1)
            joined.pop(PACK_RECORD, None)
            tops = {path.partition("/")[0] for path in joined}
            # A class's unpacked folder stands for it. A shard's would be taken for a class.
            shards = tuple(f"{folder}{top}/" for top in unpacked - tops)
            files = (
                {p: s for p, s in files.items() if not p.startswith(shards)} if shards else files
            )
            for path, span in joined.items():
                if path.partition("/")[0] not in unpacked:
                    files.setdefault(folder + path, span)
        return files

    def _joined(self, folder: str, archives: Mapping[str, Span], depth: int) -> Files:
        # Of a.tar and a.zip, only the tar.
        names = {archive_stem(name): name for name in sorted(archives, reverse=True)}.values()
        parts = {n: self._contents(f"{folder}/{n}", archives[n], depth) for n in sorted(names)}
        self._drop_copies(parts)
        kinds = {name: split_named_in(name) for name in parts if any(_samples(parts[name]))}
        splits = {name: split for name, split in kinds.items() if split}
        if len(set(kinds.values())) < 2:
            return self._merged(folder, parts)
        if len(splits) < len(kinds):  # the classes bullet_train and test_tube are no splits
            require(
                all(
                    _is_class(parts[name]) or split_named_in(_shared_folder(parts[name])) == split
                    for name, split in splits.items()
                ),
                f"{folder} holds archives of several splits ({name_some(list(splits), 3)}, and "
                f"{min(kinds.keys() - splits.keys())}). Give each split a folder of its own.",
            )
            return self._merged(folder, parts)
        files = self._merged(folder, {name: parts[name] for name in parts if name not in splits})
        for split in sorted(set(splits.values())):
            theirs = {name: parts[name] for name in splits if splits[name] == split}
            merged = self._merged(folder, theirs) if len(theirs) > 1 else theirs.popitem()[1]
            shared = _shared_folder(merged)
            cut = len(shared if split_named_in(shared) == split else _wrapper(merged))
            files |= {f"{split}/{p[cut:]}": s for p, s in merged.items() if p != PACK_RECORD}
        return files

    def _drop_copies(self, parts: dict[str, Files]) -> None:
        """A second download is called `x (1).tar`."""

        def sizes(name: str) -> dict[str, int]:
            return {path: span.size for path, span in parts[name].items()}

        by_stem = {archive_stem(name): name for name in parts}
        for stem, name in by_stem.items():
            first = (match := _COPY.fullmatch(stem)) and by_stem.get(match[1])
            if first and first in parts and sizes(first) == sizes(name):
                self.notes += [f"{name} is a copy of {first}, and is ignored."]
                del parts[name]

    def _merged(self, folder: str, parts: Mapping[str, Files]) -> Files:
        classes = {n for n, files in parts.items() if _is_class(files) or _has_captions(n, files)}
        keyed = [n for n, files in parts.items() if n not in classes and _has_sidecars(files)]
        samples = [path for name in keyed for path in _samples(parts[name])]
        keys_repeat = len(set(samples)) < len(samples)  # each shard may count from 0
        merged: Files = {}
        for name, files in parts.items():
            prefix = f"{archive_stem(name)}/" if name in classes else ""
            if keys_repeat and PACK_RECORD not in files and name in keyed:
                prefix = f"{archive_stem(name)}-"
            files = {prefix + path: span for path, span in files.items()} if prefix else files
            twice = sorted(path for path in files if path in merged and path != PACK_RECORD)
            for path in twice:
                require(
                    not path.lower().endswith(SAMPLE_SUFFIXES),
                    f"In {folder}, {path} is in {name} and in another archive. Remove the copy, "
                    "or give one archive.",
                )
            if twice := [path for path in twice if not is_note(path)]:
                self.doubts += [
                    f"Several archives hold {twice[0]}, and only one is read. Unpack it."
                ]
            merged.update(files)
        return merged


def _samples(files: Files) -> Iterator[str]:
    return (path for path in files if path.lower().endswith(SAMPLE_SUFFIXES))


def _holds_other_samples(name: str, archive: Span, beside: Files) -> bool:
    with contextlib.suppress(UserError):
        theirs = {path.rpartition("/")[2] for path in _samples(list_archive(name, archive, [], []))}
        return bool(theirs.difference(path.rpartition("/")[2] for path in beside))
    return False


def _bare_sample(files: Files) -> str | None:
    return min((path for path in _samples(files) if "/" not in path), default=None)


def _has_sidecars(files: Files) -> bool:
    """Whether a file that shares a sample's key looks like its label. A key ends at a dot."""
    if not (sample := _bare_sample(files)):
        return False
    stem, key = sample.rpartition(".")[0], sample.partition(".")[0] + "."
    return any(each + end in files for each in (stem, key[:-1]) for end in SIDECAR_SUFFIXES) or any(
        path.startswith(key) and _LABEL.search(path, len(key) - 1) for path in files
    )


def _is_class(files: Files) -> bool:
    return PACK_RECORD not in files and bool(_bare_sample(files)) and not _has_sidecars(files)


def _has_captions(name: str, files: Files) -> bool:
    """A class of videos, each with a .txt file. WebDataset's shards are numbered."""
    key, dot, suffix = (_bare_sample(files) or "").rpartition(".")
    endings = [ending for ending in SIDECAR_SUFFIXES if key + ending in files]
    is_video = (dot + suffix).lower() in VIDEO_SUFFIXES
    return is_video and endings == [".txt"] and not re.search(r"\d", name)


def _wrapper(files: Files) -> str:
    """The folders around everything, but for the last one if that is a class."""
    shared = _shared_folder(files)
    inside = {path[len(shared) :]: span for path, span in files.items()} if shared else {}
    return shared[: shared.rfind("/", 0, -1) + 1] if _is_class(inside) else shared


def _shared_folder(files: Files) -> str:
    start = os.path.commonprefix([min(files), max(files)]) if files else ""  # noqa: RUF071
    return start[: start.rfind("/") + 1]


def _unpacked_in(folders: Iterable[str], files: Files) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {folder: set() for folder in folders}
    for path in files:
        folder = ""
        for part in path.split("/") if path.lower().endswith(SAMPLE_SUFFIXES) else ():
            if folder in found:
                found[folder].add(part)
            folder += f"{part}/"
    return found
