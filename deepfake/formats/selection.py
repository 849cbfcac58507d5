"""From a path and the options that select data, to the videos that a script uses."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from common.doubts import doubt
from common.errors import name_some, require
from common.formats.folders import exists, find_beside, holds_files, is_file, is_folder
from common.formats.images import IMAGE_SUFFIXES
from common.formats.splits import refuse_mixed_splits, refuse_unread_split_files
from common.formats.text import read_lines
from common.logs import log
from common.metrics import name_sets

from . import labels, layouts
from .catalogue import MANIFEST, SPLITS, Catalogue, Entry, read_manifest


@dataclass(frozen=True, kw_only=True)
class Selection:
    split: str | None = None
    usual_split: str = "all"
    """The part to use where none is asked for and the data has parts."""
    split_option: str = "--split"
    split_files: Path | None = None
    compression: str | None = None
    methods: tuple[str, ...] = ()
    image_root: Path | None = None
    real_only: bool = False
    real_label: int | None = None

    @classmethod
    def of(cls, options: Any, usual_split: str) -> Self:
        """From the options of train.py or evaluate.py, which have the same names."""
        return cls(
            split=options.split,
            usual_split=usual_split,
            split_files=options.split_files,
            compression=options.compression,
            methods=options.methods,
            image_root=options.image_root,
            real_label=options.real_label,
        )

    def scan_videos(self, path: Path) -> Catalogue:
        found = layouts.scan(path, "videos", self.compression, self.real_label)
        require(
            found.entries,
            f"{path} holds no videos in a known layout. Put them into real/ and fake/, or give "
            "the top folder of FaceForensics++, Celeb-DF, DFDC or DeeperForensics.",
        )
        self._check_scanned(found, "videos")
        return found

    def _check_scanned(self, found: Catalogue, kind: layouts.Kind) -> None:
        layouts.refuse_what_was_not_understood(found, kind, wants_fakes=not self.real_only)
        if found.layout == Catalogue.layout and not any(entry.split for entry in found.entries):
            fix = "Move the videos into train/real/, train/fake/, test/real/ and test/fake/."
            refuse_mixed_splits(found.root, (entry.name for entry in found.entries), fix)
            refuse_unread_split_files(found.root, fix)
        if not (self.methods or self.real_only):
            layouts.refuse_unknown_folders(found)

    def open_sets(self, paths: Sequence[Path]) -> dict[str, Catalogue]:
        """Here `split` may name a part for each set, as in `val,test`."""
        splits = [part.strip() or None for part in (self.split or "").split(",")]
        require(
            len(splits) in (1, len(paths)),
            f"{self.split_option} {self.split} names {len(splits)} parts for {len(paths)} set(s). "
            "Name one for all, or one for each.",
        )
        option = self.split_option
        if len(paths) > 1:
            option += " (with commas, a part for each set)"
        return {
            name: dataclasses.replace(self, split=split, split_option=option).open_crops(path)
            for (name, path), split in zip(name_sets(paths).items(), itertools.cycle(splits))
        }

    def open_crops(self, path: Path, needs_fakes: bool = True) -> Catalogue:
        """The chosen videos that have crops, of both classes. The others are named."""
        chosen = self.choose(self._scan_crops(path))
        absent = tuple(entry for entry in chosen.entries if not _has_crops(entry.path))
        if absent:
            _check_absent([entry.name for entry in absent], chosen, path / "skipped.txt")
        left_out = set(absent)
        present = [entry for entry in chosen.entries if entry not in left_out]
        chosen = chosen.with_entries(present, absent=absent)
        chosen.require_both_classes(needs_fakes)
        return chosen

    def _scan_crops(self, path: Path) -> Catalogue:
        if is_file(path):
            root = self.image_root or path.parent
            rows = labels.read_folder_list(path, root, self.real_label)
            found = Catalogue(path, [Entry(at, root / at, method, at) for at, method in rows])
            return _with_settings_of(root / MANIFEST, found)
        if exists(path / MANIFEST):
            found = read_manifest(path)
            require(
                not (self.compression and found.compression)
                or found.compression == self.compression,
                f"{path} was prepared from {found.compression} videos, not {self.compression}. "
                f"Run prepare.py with --compression {self.compression} and another --out.",
            )
            return found
        found = layouts.scan(path, "crops", self.compression, self.real_label)
        require(
            found.entries,
            f"{path} holds no face crops. Give a folder with real/VIDEO/*.jpg and "
            "fake/VIDEO/*.jpg, which prepare.py makes from videos.",
        )
        self._check_scanned(found, "crops")
        return _with_settings_of(find_beside(path, MANIFEST), found)

    def choose(self, found: Catalogue) -> Catalogue:
        repeated = [name for name, n in Counter(e.name for e in found.entries).items() if n > 1]
        require(not repeated, f"{found} holds {name_some(repeated)} twice. Remove one copy.")
        split = self.split or self.usual_split
        require(
            split in (*SPLITS, "all"),
            f"{self.split_option} is train, val, test or all, not {split}. "
            "The folder of FaceForensics++'s split files is given as --split-files.",
        )
        if found.layout in (layouts.FFPP, layouts.DEEPER):
            found = self._with_ffpp_splits(found, needed=split != "all")
        elif found.layout != layouts.CELEB_DF and len({e.split for e in found.entries}) == 1:
            self._check_only_split(found)
            split = self.split or "all"
        if self.compression and not found.compression:
            log.warning(f"--compression is ignored for {found}, which has no such levels.")
        if self.split_files and found.layout not in (layouts.FFPP, layouts.DEEPER):
            log.warning(f"--split-files is ignored for {found}, which is not FaceForensics++.")
        if split != "all":
            found = found.only_split(split, self.split_option)
        return found.only_real() if self.real_only else found.only_methods(self.methods)

    def _check_only_split(self, found: Catalogue) -> None:
        only, trains = found.entries[0].split, self.usual_split == "train"
        if self.split or not only or self.usual_split == "all" or (only == "train") == trains:
            return
        problem = f"All videos that were found in {found} belong to its {only} split"
        is_part = all(found.root in entry.path.parents[:2] for entry in found.entries)
        require(
            is_part or not trains,
            f"{problem}. Give the folder of the training videos, or pass --split {only}.",
        )
        if trains:
            doubt(f"{problem}. Give the folder of the training videos.")
        else:
            log.warning(f"{problem}, and are scored.")

    def _with_ffpp_splits(self, found: Catalogue, needed: bool) -> Catalogue:
        places = [self.split_files] if self.split_files else [found.root / "splits", found.root]
        splits = next(filter(None, map(labels.read_ffpp_splits, places)), None)
        if splits is None:
            require(
                not self.split_files and (not needed or any(e.split for e in found.entries)),
                f"{places[0]} has none of FaceForensics++'s train.json, val.json and test.json. "
                f"Pass their folder as --split-files, or use {self.split_option} all.",
            )
            return found
        entries = []
        for entry in found.entries:
            key = entry.name.rpartition("/")[2] if found.layout == layouts.FFPP else entry.source
            entries.append(dataclasses.replace(entry, split=splits.get(key)))
        return found.with_entries(entries)


def _with_settings_of(record: Path | None, part: Catalogue) -> Catalogue:
    """A list or a subfolder of what prepare.py made was cropped as the whole was."""
    if not (record and exists(record)):
        return part
    whole = read_manifest(record.parent)
    return dataclasses.replace(part, crops=whole.crops, compression=whole.compression)


def _check_absent(names: list[str], chosen: Catalogue, listing: Path) -> None:
    """prepare.py lists the videos in which it found no face. Another tool leaves out a few."""
    lines = read_lines(listing) if is_file(listing) else ()
    lost = sorted(set(names).difference(line.partition("\t")[0] for _, line in lines))
    if len(lost) > (0 if chosen.crops else 0.05 * len(chosen.entries)):
        doubt(
            f"{len(lost):,} video(s) of {chosen} have no crops: {name_some(lost)}. "
            "Run prepare.py on them, or copy the folder again."
        )
    why = f" {listing} says why." if not lost else ""
    log.warning(
        f"{len(names):,} video(s) of {chosen} have no crops and are left out: "
        f"{name_some(names)}.{why}"
    )


def _has_crops(path: Path) -> bool:
    return holds_files(path, IMAGE_SUFFIXES) if is_folder(path) else exists(path)
