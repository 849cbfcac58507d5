"""From a path to the videos that it means: a folder or a list, and one of its parts."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from common.doubts import doubt
from common.errors import UserError, name_some, require
from common.formats.folders import (
    exists,
    find_beside,
    holds_files,
    is_file,
    is_folder,
    require_folder,
    subfolders,
    walk_files,
)
from common.formats.sidecars import read_sidecars
from common.formats.splits import (
    SPLIT_NAMES,
    refuse_mixed_splits,
    refuse_training_on_unseen,
    refuse_unread_split_files,
    split_folders,
)
from common.formats.videos import VIDEO_SUFFIXES
from common.logs import log, warn_once

from .catalogue import Catalogue, recording_of
from .split_files import Listed, find_split_files, is_ucf101, lists_beside, read_split_file

TRAINING, VALIDATION, TESTING = ("train",), ("val", "test"), ("test", "val")
"""The parts that each use takes by default, the first that the data has."""


def find_videos(data: Path) -> tuple[Path, list[str]]:
    """The folder of the videos, which in a prepared folder is `videos/`, and their paths in it."""
    require_folder(data)
    is_prepared = is_folder(data / "videos_flow") or exists(data / "videos/prepared.json")
    root = data / "videos" if is_prepared and is_folder(data / "videos") else data
    names = list(walk_files(root, VIDEO_SUFFIXES))
    require(names, f"{root} holds no {', '.join(VIDEO_SUFFIXES[:4])} or similar. Check the path.")
    return root, names


def refuse_merged_splits(data: Path, names: list[str]) -> None:
    fix = "Give a list of `video label` lines for each split."
    refuse_mixed_splits(data, names, fix)
    refuse_unread_split_files(data, fix)


def sidecar_labels(root: Path) -> dict[str, str]:
    """The classes of videos that have them in files beside them, as in WebDataset."""
    labels: dict[str, str] = {}
    for part in [f"{name}/" for name in split_folders(subfolders(root))] or [""]:
        # Videos need no labels, and a .txt or .json beside one is most often a caption.
        if beside := read_sidecars(root / part, VIDEO_SUFFIXES, required=False):
            paths, numbers, classes = beside
            labels |= {part + path: classes[n] for path, n in zip(paths, numbers, strict=True)}
    return labels


@dataclass(frozen=True)
class Selection:
    fold: int = 1
    split_files: Path | None = None
    video_root: Path | None = None
    skip_missing: bool = False
    find_lists: bool = True
    keeps_loose: bool = False
    """Whether videos outside the classes' folders stay, which leaves the set without labels."""

    @functools.cached_property
    def _find_videos(self) -> Callable[[Path], tuple[Path, list[str]]]:
        return functools.cache(find_videos)  # a walk through Kinetics takes minutes

    def open(self, data: Path, split: str | None, usual: tuple[str, ...]) -> Catalogue:
        """The part `split` of a folder or list; by default the first of `usual` that it has."""
        if is_file(data):
            require(
                data.suffix.lower() not in VIDEO_SUFFIXES,
                f"{data} is one video. Give a folder of videos, or a list of them.",
            )
            rows = read_split_file(data)
            root, names = self._find_videos(self.video_root or _videos_near(data))
            several = len({row.split for row in rows}) > 1
            rows = _part(rows, split, usual, data) if several else rows
            if not (several or split) and rows[0].split not in ("", *usual):
                if usual == TRAINING:
                    doubt(
                        f"{data} lists the {rows[0].split} split. Give the training split's list."
                    )
                else:
                    log.warning(f"{data} lists the {rows[0].split} split, and that is scored.")
        else:
            root, names = self._find_videos(data)
            if not (rows := self._official_rows(data, names)):
                if is_ucf101(names) and self.find_lists and split != "all":
                    doubt(
                        f"{data} holds UCF101's videos without its lists, so no figure on it is "
                        "the standard one. Put ucfTrainTestlist beside it, or pass --split-files."
                    )
                if self.fold != 1:
                    warn_once(f"--fold is ignored for {data}, which has no split files.")
                chosen = _part(_rows_of_folders(names, sidecar_labels(root)), split, usual, data)
                chosen = _without_loose_videos(chosen, root, self.keeps_loose)
                if not (split or any(row.split for row in chosen)):
                    refuse_merged_splits(data, names)
                if usual == TRAINING and not split:
                    refuse_training_on_unseen(
                        root / os.path.commonpath([row.name for row in chosen])
                    )
                return Catalogue.of(root, {row.name: row.label for row in chosen})
            _warn_of_unlisted(rows, root, names)
            rows = _part(rows, split, usual, data)
        return Catalogue.of(root, self._match(rows, root, names))

    def has_training_part(self, data: Path) -> bool:
        if is_file(data):
            return False
        names = self._find_videos(data)[1]
        rows = self._official_rows(data, names) or _rows_of_folders(names, {})
        return any(row.split == "train" for row in rows)

    def has_split_files(self, data: Path) -> bool:
        if is_file(data):
            return bool(read_split_file(data)[0].split)
        return bool(self.official_files(data, self._find_videos(data)[1], self.fold))

    def _official_rows(self, data: Path, names: list[str]) -> list[Listed]:
        files = self.official_files(data, names, self.fold)
        return [row for file in files for row in read_split_file(file)]

    def official_files(self, data: Path, names: list[str], fold: int | None) -> list[Path]:
        """The split files of a folder that holds these videos: of one fold, or of all."""
        prepared = exists(data / "prepared.json") and find_beside(data.resolve(), "splits")
        folder = self.split_files or prepared or data
        require_folder(folder)
        files = find_split_files(folder, fold)
        looks_beside = self.find_lists and not (files or self.split_files)
        if looks_beside and (beside := lists_beside(data, names)):
            files = find_split_files(beside, fold)
        require(
            files or not self.split_files,
            f"--split-files {folder} holds no split files of UCF101, HMDB51 or Kinetics. "
            "Check the path.",
        )
        return files

    def _match(self, rows: list[Listed], root: Path, names: list[str]) -> dict[str, str]:
        """Find the listed videos by the ends of their paths, so that prepared ones match too."""
        index = _ByEnding(names)
        labelled: dict[str, str] = {}
        missing: list[Listed] = []
        for row in rows:
            found = next(filter(None, map(index.find, (row.name, *row.other_names))), [])
            if not found:
                missing.append(row)
            labelled |= dict.fromkeys(found, row.label)
        problem = (
            f"{root} lacks {len(missing):,} of the {len(rows):,} listed videos: "
            f"{name_some([row.name for row in missing], 3)}."
        )
        require(labelled, f"{problem} Check the folder; for a list, pass it as --video-root.")
        require(
            self.skip_missing or all(row.may_lack for row in missing),
            f"{problem} Restore them, or pass --skip-unreadable.",
        )
        if missing:
            log.warning(f"{problem} They are left out.")
        return labelled


class _ByEnding:
    """Finds the videos whose folders agree with a listed path for as far as both go."""

    def __init__(self, names: list[str]) -> None:
        self._ending_in: dict[str, list[str]] = defaultdict(list)
        self._whole: dict[str, list[str]] = defaultdict(list)
        for name in names:
            # A list may name a recording, or one of its segments.
            for path in {recording_of(name).lower(), name.rpartition(".")[0].lower()}:
                self._whole[path].append(name)
                for ending in _endings(path):
                    self._ending_in[ending].append(name)

    def find(self, listed: str) -> list[str]:
        wanted = listed.lower()
        shorter = (self._whole[each] for each in _endings(wanted) if each in self._whole)
        found = self._whole.get(wanted) or self._ending_in.get(wanted) or next(shorter, [])
        # The download of Kinetics has good copies of its broken clips in a folder of this name.
        found = [name for name in found if "replacement" in name.split("/")[:-1]] or found
        recordings = sorted(set(map(recording_of, found)))
        require(
            len(recordings) <= 1,
            f"The listed video {wanted} could be any of {name_some(recordings, 3)}. "
            "List it with its folder, or remove the copies.",
        )
        return found


def _endings(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _warn_of_unlisted(rows: list[Listed], root: Path, names: list[str]) -> None:
    listed = (name for row in rows for name in (row.name, *row.other_names))
    stems = {recording_of(f"{name}.").rpartition("/")[2].lower() for name in listed}
    if unlisted := [n for n in names if recording_of(n).rpartition("/")[2].lower() not in stems]:
        warn_once(
            f"{len(unlisted):,} video(s) in {root} are in no split of its split files, and are "
            f"ignored: {name_some(unlisted, 3)}."
        )


def _without_loose_videos(rows: list[Listed], root: Path, keeps: bool) -> list[Listed]:
    """Where most videos lie loose, the folders are no classes."""
    loose, labelled = [row.name for row in rows if not row.label], [r for r in rows if r.label]
    if not (loose and labelled):
        return rows
    problem = f"{len(loose):,} video(s) in {root} lie in no class's folder: {name_some(loose, 3)}."
    if keeps or len(loose) >= len(labelled) or len({row.label for row in labelled}) < 2:
        warn_once(f"{problem} So all videos are used, and none has a label.")
        return rows
    warn_once(f"{problem} They are left out.")
    return labelled


def _videos_near(listing: Path) -> Path:
    """The list's folder; or the one above, as official lists lie in a folder of their own."""
    folder = listing.absolute().parent
    return listing.parent if holds_files(folder, VIDEO_SUFFIXES) else folder.parent


def _rows_of_folders(names: list[str], labels: dict[str, str]) -> list[Listed]:
    """Read `[PART/][CLASS/]name`, below the folders that all videos share. `labels` come first."""
    shared = len(Path(os.path.commonpath(list({name.rpartition("/")[0] for name in names}))).parts)
    folders = [name.split("/")[shared:-1] for name in names]
    has_parts = all(path and path[0].lower() in SPLIT_NAMES for path in folders)
    if not has_parts and (splits := split_folders({path[0] for path in folders if path})):
        others = {path[0] if path else name for name, path in zip(names, folders, strict=True)}
        fix = ". Give one split's folder."
        if beside := name_some(sorted(others - {*splits})):
            fix = (
                f", and beside them {beside}. Move those into a split, or give one split's folder."
            )
        raise UserError(f"--data holds the splits {name_some(sorted(splits))}{fix}")
    rows = []
    for name, path in zip(names, folders, strict=True):
        split = SPLIT_NAMES[path.pop(0).lower()] if has_parts else ""
        rows.append(Listed(name, labels.get(name, "".join(path[:1])), split))
    return rows


def _part(
    rows: list[Listed], split: str | None, usual: tuple[str, ...], data: Path
) -> list[Listed]:
    parts = {row.split for row in rows} - {""}
    if split == "all" or not (parts or split):
        return rows
    labelled = {row.split for row in rows if row.label}  # a test split's labels are often secret
    present = sorted((part for part in usual if part in parts), key=lambda p: p not in labelled)
    wanted = split or next(iter(present), usual[0])
    require(
        wanted in parts,
        f"{data} has no {wanted} part. Choose {' or '.join([*sorted(parts), 'all'])} as its split.",
    )
    return [row for row in rows if row.split == wanted]
