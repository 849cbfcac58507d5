"""From a path to the videos that it means: a folder or a list, and one of its parts."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from common.errors import name_some, require
from common.files import require_folder, walk_files
from common.formats.videos import VIDEO_SUFFIXES
from common.logs import log

from .catalogue import Catalogue, recording_of
from .split_files import SPLIT_NAMES, Listed, find_split_files, read_split_file

TRAINING, VALIDATION, TESTING = ("train",), ("val", "test"), ("test", "val")
"""The parts that each use takes by default, the first that the data has."""


def find_videos(data: Path) -> tuple[Path, list[str]]:
    """The folder of the videos, which in a prepared folder is `videos/`, and their paths in it."""
    require_folder(data)
    is_prepared = (data / "videos_flow").is_dir() or (data / "videos/prepared.json").exists()
    root = data / "videos" if is_prepared and (data / "videos").is_dir() else data
    names = list(walk_files(root, VIDEO_SUFFIXES))
    require(names, f"{root} holds no {', '.join(VIDEO_SUFFIXES[:4])} or similar. Check the path.")
    return root, names


@dataclass(frozen=True)
class Selection:
    fold: int = 1
    split_files: Path | None = None
    video_root: Path | None = None
    skip_missing: bool = False

    def open(self, data: Path, split: str | None, usual: tuple[str, ...]) -> Catalogue:
        """The part `split` of a folder or list; by default the first of `usual` that it has."""
        if data.is_file():
            require(
                data.suffix.lower() not in VIDEO_SUFFIXES,
                f"{data} is one video. Give a folder of videos, or a list of them.",
            )
            rows = read_split_file(data)
            root, names = find_videos(self.video_root or _videos_near(data))
            several = len({row.split for row in rows}) > 1
            rows = _part(rows, split, usual, data) if several else rows
        else:
            root, names = find_videos(data)
            if not (rows := self._official_rows(data)):
                chosen = _part(_rows_of_folders(names), split, usual, data)
                return Catalogue.of(root, {row.name: row.label for row in chosen})
            rows = _part(rows, split, usual, data)
        return Catalogue.of(root, self._match(rows, root, names))

    def has_training_part(self, data: Path) -> bool:
        if data.is_file():
            return False
        rows = self._official_rows(data) or _rows_of_folders(find_videos(data)[1])
        return any(row.split == "train" for row in rows)

    def _official_rows(self, data: Path) -> list[Listed]:
        is_inside_prepared = (data / "prepared.json").exists() and (data / "../splits").is_dir()
        folder = self.split_files or (data / "../splits" if is_inside_prepared else data)
        require_folder(folder)
        files = find_split_files(folder, self.fold)
        require(
            files or not self.split_files,
            f"--split-files {folder} holds no split files of UCF101, HMDB51 or Kinetics. "
            "Check the path.",
        )
        return [row for file in files for row in read_split_file(file)]

    def _match(self, rows: list[Listed], root: Path, names: list[str]) -> dict[str, str]:
        """Find the listed videos by the ends of their paths, so that prepared ones match too."""
        by_stem = defaultdict(list)
        for name in names:
            by_stem[recording_of(name).rpartition("/")[2].lower()].append(name)
        labelled: dict[str, str] = {}
        missing: list[Listed] = []
        for row in rows:
            wanted = recording_of(f"{row.name}.").lower().split("/")
            found = by_stem.get(wanted[-1], [])
            if row.name != recording_of(f"{row.name}."):  # the list names one segment
                found = [n for n in found if Path(n).stem == row.name.rpartition("/")[2]]
            found = _nearest_paths(found, wanted)
            missing += [] if found else [row]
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


def _nearest_paths(names: list[str], wanted: list[str]) -> list[str]:
    """Of videos with one stem, those whose folders agree with `wanted` as far as both go."""

    def agreement(name: str) -> int:
        pairs = list(zip(recording_of(name).lower().split("/")[::-1], wanted[::-1], strict=False))
        return len(pairs) if all(ours == theirs for ours, theirs in pairs) else 0

    best = max(map(agreement, names), default=0)
    agreeing = [name for name in names if best and agreement(name) == best]
    recordings = sorted(set(map(recording_of, agreeing)))
    exact = [each for each in recordings if each.lower().split("/") == wanted]
    require(
        len(exact or recordings) <= 1,
        f"The listed video {'/'.join(wanted)} could be any of {name_some(recordings, 3)}. "
        "List it with its folder, or remove the copies.",
    )
    return [name for name in agreeing if recording_of(name) in (exact or recordings)]


def _videos_near(listing: Path) -> Path:
    """The list's folder; or the one above, as official lists lie in a folder of their own."""
    folder = listing.absolute().parent
    return listing.parent if any(walk_files(folder, VIDEO_SUFFIXES)) else folder.parent


def _rows_of_folders(names: list[str]) -> list[Listed]:
    """Read `[PART/][CLASS/]name`, below the folders that all videos share."""
    shared = len(Path(os.path.commonpath(list({name.rpartition("/")[0] for name in names}))).parts)
    folders = [name.split("/")[shared:-1] for name in names]
    has_parts = all(path and path[0].lower() in SPLIT_NAMES for path in folders)
    return [
        Listed(name, "".join(path[1:2]), SPLIT_NAMES[path[0].lower()])
        if has_parts
        else Listed(name, "".join(path[:1]), "")
        for name, path in zip(names, folders, strict=True)
    ]


def _part(
    rows: list[Listed], split: str | None, usual: tuple[str, ...], data: Path
) -> list[Listed]:
    parts = {row.split for row in rows} - {""}
    if split == "all" or not (parts or split):
        return rows
    wanted = split or next((part for part in usual if part in parts), usual[0])
    require(
        wanted in parts,
        f"{data} has no {wanted} part. Choose {' or '.join([*sorted(parts), 'all'])} as its split.",
    )
    return [row for row in rows if row.split == wanted]
