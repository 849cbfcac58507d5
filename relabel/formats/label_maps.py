"""Reading label maps: our packed folder, or the published `.pt` file for each image."""

import io
import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from PIL import Image
from torch import Tensor

from common.checkpoint import read_torch_file
from common.distributed import gather_objects, share_of
from common.doubts import anyway, doubt
from common.errors import UnreadableSample, UserError, name_some, require
from common.files import reading, refuse_newer_format
from common.formats.folders import (
    changed_since,
    exists,
    holds_files,
    is_file,
    open_file,
    require_folder,
    span_of,
    subfolders,
    walk_files,
)
from common.formats.images import open_image
from common.formats.lists import LabelledFiles
from common.formats.text import read_text

FORMAT_VERSION = 1
MANIFEST, MAPS, IMAGES, PARTS = "label_maps.json", "maps.npy", "images.txt", "parts"
KEYS, PLAN = ".maps.keys", f"{PARTS}/plan.json"
_PROBE_TOLERANCE = 10  # grey levels; resizing and recompressing change a thumbnail by 1 or 2


class LabelMaps(ABC):
    """Maps as (B, 2, k, H, W) float32: each location's top k logits, then their classes."""

    folder: Path
    classes: list[str]

    @abstractmethod
    def read(self, samples: Sequence[int] | np.ndarray) -> Tensor:
        """The maps of these samples of the data set that was given to `match`."""

    @abstractmethod
    def lookup(self, name: str) -> Tensor | None:
        """One image's map (2, k, H, W), by its path within the data set."""

    @abstractmethod
    def _find(self, files: LabelledFiles) -> np.ndarray:
        """Prepare `read`, and return the samples that have no map."""

    def match(self, files: LabelledFiles) -> None:
        """Tie the maps to a data set, and refuse them unless they were made for it."""
        if self.classes != files.classes:
            odd = sorted(set(self.classes) ^ set(files.classes)) or ["their order"]
            raise UserError(
                f"{self.folder} was made for another class list than {files.root}: "
                f"{len(self.classes):,} against {len(files.classes):,} classes, which differ in "
                f"{name_some(odd)}. Make maps for this data with prepare.py."
            )
        missing = self._find(files)
        require(
            not len(missing),
            f"{self.folder} has no map for {len(missing):,} of the {len(files):,} images in "
            f"{files.root}: {name_some([files.paths[index] for index in missing[:3]])}. "
            "Make maps for this data with prepare.py, or remove those images.",
        )

    def checksum(self, count: int) -> str:
        """Tells sets of maps apart by a few of them, the same whether they are packed or not."""
        probes = self.read(np.linspace(0, count - 1, 8).astype(int))
        return f"{zlib.crc32(probes.numpy().tobytes()):08x}"


def open_label_maps(folder: Path) -> LabelMaps:
    folder = folder.parent if folder.name in (MANIFEST, MAPS) else folder
    require_folder(folder)
    if exists(folder / MANIFEST):
        return PackedMaps(folder)
    require(
        not exists(folder / PLAN),
        f"{folder} is unfinished. Run the same prepare.py command again.",
    )
    return MapFiles(folder)


class PackedMaps(LabelMaps):
    """`maps.npy` has a record for each line of `images.txt`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            with reading(folder):
                self.manifest = json.loads(read_text(folder / MANIFEST))
            refuse_newer_format(folder, self.manifest["format_version"], FORMAT_VERSION)
            self.classes, self._probes = list(self.manifest["classes"]), self.manifest["probes"]
            self._file = span_of(folder / MAPS)
            with reading(folder), open_file(folder / MAPS) as file:
                is_short = npy.read_magic(file) == (1, 0)
                header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
                shape, _, self._layout = header(file)
                self._offset = file.tell()
            with (
                reading(folder),
                io.TextIOWrapper(
                    open_file(folder / IMAGES), "utf-8-sig", "surrogateescape"
                ) as lines,
            ):
                keys = _keys(filter(None, (line.rstrip("\n") for line in lines)))
            is_whole = self._file.size >= self._offset + len(keys) * self._layout.itemsize
            has_a_row_each = len(keys) and shape == (len(keys),)
            if not (has_a_row_each and is_whole and self._layout["logits"].ndim == 3):
                raise ValueError(f"{IMAGES} and {MAPS} do not agree")
        except UserError:
            raise
        except Exception as error:  # a damaged header raises many kinds
            raise UserError(
                f"The label maps in {folder} are truncated or damaged ({error}). "
                "Copy or prepare them again."
            ) from None
        self._order = np.argsort(keys)
        self._sorted_keys = keys[self._order]

    def read(self, samples: Sequence[int] | np.ndarray) -> Tensor:
        return self._read_rows(self._rows[samples])

    def lookup(self, name: str) -> Tensor | None:
        rows = self._rows_of([name])
        return self._read_rows(rows)[0] if rows[0] >= 0 else None

    def _read_rows(self, rows: np.ndarray) -> Tensor:
        size, path = self._layout.itemsize, self.folder / MAPS
        starts = (self._offset + size * rows).tolist()
        content = b"".join([self._file.read_part(path, start, size) for start in starts])
        records = np.frombuffer(content, self._layout)
        require(
            records["classes"].max() < len(self.classes),
            f"{self.folder / MAPS} is damaged: it holds unknown classes. Copy or prepare it again.",
        )
        return torch.from_numpy(np.stack([records["logits"], records["classes"]], 1, dtype="f4"))

    def _rows_of(self, names: Iterable[str]) -> np.ndarray:
        keys = _keys(names)
        by_key = np.argsort(keys)  # searching in order stays in the cache
        places = np.empty_like(by_key)
        places[by_key] = np.searchsorted(self._sorted_keys, keys[by_key])
        places = places.clip(max=len(self._order) - 1)
        return np.where(self._sorted_keys[places] == keys, self._order[places], -1)

    def _find(self, files: LabelledFiles) -> np.ndarray:
        self._rows = self._rows_of(files.paths)
        changed = [
            name
            for name, then in self._probes.items()
            if (now := thumbnail(files.root / name))
            and np.abs(np.subtract(now, then)).mean() > _PROBE_TOLERANCE
        ]
        require(
            not changed,
            f"{self.folder} was made for other images under the same names: in {files.root}, "
            f"{name_some(changed, 3)} changed. Make maps for this data with prepare.py.",
        )
        return np.flatnonzero(self._rows < 0)


class MapFiles(LabelMaps):
    """`CLASS/STEM.pt` for each image, each a tensor (2, k, H, W)."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._shape = folder, None
        self.classes = [name for name in subfolders(folder) if holds_files(folder / name, (".pt",))]
        require(
            self.classes,
            f"{folder} holds no label maps. Give prepare.py's --out, or the folder that holds a "
            "folder of .pt files for each class.",
        )

    def read(self, samples: Sequence[int] | np.ndarray) -> Tensor:
        return torch.stack([self.load(self._paths[sample]).float() for sample in samples])

    def lookup(self, name: str) -> Tensor | None:
        return self.load(name).float() if is_file(self.file_of(name)) else None

    def file_of(self, image_name: str) -> Path:
        return self.folder / _map_name(image_name)

    def load(self, image_name: str) -> Tensor:
        """One map, in the precision that it was stored in."""
        path = self.file_of(image_name)
        stored = read_torch_file(path)
        is_map = isinstance(stored, Tensor) and stored.ndim == 4 and len(stored) == 2
        require(
            is_map and stored.numel() and self._shape in (None, stored.shape),
            f"{path} is not a label map like the others: a tensor of shape "
            f"{tuple(self._shape or (2, 'k', 'H', 'W'))}. Replace it.",
        )
        self._shape = stored.shape
        require(stored.isfinite().all(), f"{path} holds NaN or infinity. Replace it.")
        require(
            stored[1].min() >= 0 and stored[1].max() < len(self.classes),
            f"{path} was made for another class list: it names class {stored[1].max():.0f}, and "
            f"there are {len(self.classes):,} folders. Make maps for this data with prepare.py.",
        )
        return stored.detach()

    def _find(self, files: LabelledFiles) -> np.ndarray:
        self._paths = files.paths
        wanted = _keys(map(_map_name, files.paths))
        ordered = np.sort(wanted)
        if len(shared := ordered[1:][ordered[1:] == ordered[:-1]]):
            twins = {files.paths[int(index)] for index in np.flatnonzero(wanted == shared[0])}
            require(
                len(twins) == 1,
                f"{' and '.join(sorted(twins))} would share one map in {self.folder}. Rename one.",
            )
        return np.flatnonzero(~np.isin(wanted, _keys(walk_files(self.folder, (".pt",)))))


def refuse_stale_maps(folder: Path, files: LabelledFiles) -> None:
    """Some images are newer than their maps. If most are, it is a copy, which the probes judge."""
    if anyway.get() or not (record := folder / ".sources-image.jsonl").is_file():
        return
    mine = share_of(len(files))
    changes = changed_since(record, map(files.path, mine))
    theirs = gather_objects(
        [sample for sample, is_new in zip(mine, changes, strict=True) if is_new]
    )
    if 0 < len(stale := [sample for some in theirs for sample in some]) <= len(files) / 2:
        doubt(
            f"{len(stale):,} image(s) have changed since the maps in {folder} were made: "
            f"{name_some([files.paths[sample] for sample in stale], 3)}. Run prepare.py again."
        )


def thumbnail(path: Path) -> list[int] | None:
    """4 × 4 colours that recognise an image after resizing; None if it is missing or damaged."""
    try:
        return np.array(open_image(path).resize((4, 4), Image.Resampling.BOX)).ravel().tolist()
    except UnreadableSample:
        return None


def _map_name(image_name: str) -> str:
    return image_name.rpartition(".")[0] + ".pt"


def _keys(names: Iterable[str]) -> np.ndarray:
    """Stand-ins for names, within this process: a dictionary of a million would take 200 MB."""
    return np.fromiter(map(hash, names), np.int64)
