"""A set of people's faces: folders, a list or RecordIO."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.doubts import doubt
from common.errors import require
from common.formats.folders import (
    changed_since,
    exists,
    find_entry,
    is_file,
    is_folder,
    subfolders,
    walk_files,
)
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import read_labelled_list, scan_class_folders
from common.formats.names import PackedStrings
from common.formats.text import read_text
from common.logs import log
from common.seeds import held_out

from .faces import EncodedFaces, FaceFiles, Faces, SomeFaces
from .insightface import RecordFaces, read_bin
from .pair_lists import lists_pairs


@dataclass(frozen=True)
class People:
    faces: Faces
    labels: np.ndarray
    """Each face's position in `names`."""
    names: list[str]

    def only(self, wanted: np.ndarray) -> "People":
        """The people for whom a mask is true, numbered anew."""
        indices = np.flatnonzero(wanted[self.labels])
        labels = (np.cumsum(wanted, dtype=np.int32) - 1)[self.labels[indices]]
        names = [name for name, kept in zip(self.names, wanted, strict=True) if kept]
        return People(SomeFaces(self.faces, indices), labels, names)

    def without(self, images: list[int]) -> "People":
        """Also without the people who then have none."""
        kept = np.delete(np.arange(len(self.labels)), images)
        rest = People(SomeFaces(self.faces, kept), self.labels[kept], self.names)
        return rest.only(np.bincount(rest.labels, minlength=len(self.names)) > 0)

    def split(self, fraction: float) -> tuple["People", "People"]:
        """Those to train on, and that share of them (two at least) to validate on."""
        held = held_out(len(self.names), fraction, least=2)
        require(
            (~held).sum() >= 2,
            f"--val-fraction {fraction} leaves fewer than two of the {len(held)} people to train "
            "on. Lower it, or use --val-data.",
        )
        return self.only(~held), self.only(held)


def open_people(path: Path, image_root: Path | None = None, compose: bool = True) -> People:
    """Index a folder for each person, a list of `path label` lines, or a RecordIO set."""
    require(exists(path), f"No file or folder {path}. Check the path.")
    if is_folder(path) and (
        packed := find_entry(path, "train.rec") or find_entry(path, "train.idx")
    ):
        if folders := subfolders(path):
            log.info(f"Reading {packed}, and not the {len(folders):,} folder(s) beside it.")
            _refuse_stale_pack(path, packed, folders)
        path = packed
    require(
        path.suffix.lower() not in (".bin", *IMAGE_SUFFIXES) or is_folder(path),
        f"{path} is not a set of people. Give a folder that holds a folder for each person, "
        "a list of `path label` lines, or train.rec.",
    )
    if is_file(path) and path.suffix.lower() in (".rec", ".idx"):
        records = RecordFaces(path if path.suffix.lower() == ".rec" else path.with_suffix(".rec"))
        stored = np.unique(records.stored_labels)
        labels = np.searchsorted(stored, records.stored_labels).astype(np.int32)
        return People(records, labels, [str(label) for label in stored])
    if is_folder(path):
        files = scan_class_folders(path, IMAGE_SUFFIXES, compose)
    else:
        files = read_labelled_list(path, IMAGE_SUFFIXES, image_root)
        require(
            not lists_pairs(path, files),
            f"{path} lists pairs, and not people. Give it to evaluate.py, or as --val-data.",
        )
    return People(FaceFiles(files.root, files.paths), files.labels, files.classes)


def _refuse_stale_pack(root: Path, packed: Path, folders: list[str]) -> None:
    """Of prepare.py's. If most folders are newer than it, they are only a copy."""
    if not (packed.is_file() and (root / "prepared.json").is_file()):
        return
    names = read_text(root / "people.txt").splitlines() if is_file(root / "people.txt") else folders
    changes = changed_since(packed, (root / name for name in folders))
    if 0 < sum(changes) <= len(folders) / 2 or len(names) > len(folders):
        doubt(
            f"The folders in {root} have changed since {packed.name} was made of them. Run "
            "prepare.py again, or remove train.rec and train.idx."
        )


def open_faces(path: Path, image_root: Path | None = None) -> Faces:
    """Faces whose names do not matter: images at any depth, a .bin file, or a set of people."""
    if is_folder(path) and not find_entry(path, "train.rec"):
        names = PackedStrings(walk_files(path, IMAGE_SUFFIXES))
        require(len(names), f"{path} holds no images. Give a folder of aligned faces.")
        return FaceFiles(path, names)
    if path.suffix.lower() == ".bin":
        return EncodedFaces(path, list(dict.fromkeys(read_bin(path)[0])))
    return open_people(path, image_root).faces
