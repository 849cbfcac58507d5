"""A data set's videos with their labels, choosing among them, and a prepared folder's manifest."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from common.doubts import doubt
from common.errors import UserError, require, suggest
from common.files import refuse_newer_format, write_json
from common.formats.text import read_json
from common.logs import log

from .. import migrations

REAL = "real"
FAKE = "fake"
"""The method of fakes whose data set names none."""
FFPP_METHODS = ("Deepfakes", "Face2Face", "FaceSwap", "NeuralTextures", "FaceShifter")
SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Entry:
    name: str
    """Unique in its data set: the method, then the video, as in `Deepfakes/000_003`."""
    path: Path
    """The video, or the folder of its crops, or a single crop."""
    method: str
    source: str
    """Names the real video that this one was made from, or itself."""
    split: str | None = None
    mask: Path | None = None
    """A video that is white where this one was altered."""

    @property
    def is_fake(self) -> bool:
        return self.method != REAL


@dataclass(frozen=True)
class Catalogue:
    root: Path
    entries: list[Entry]
    layout: str = "folders"
    """The data set that the videos came from, or `folders`."""
    compression: str | None = None
    crops: dict[str, Any] | None = None
    """How prepare.py cropped the faces; None if it did not."""
    absent: tuple[Entry, ...] = ()
    """Videos that belong here and have no crops."""
    split: str | None = None
    """The part that was chosen."""
    parts: tuple["Catalogue", ...] = ()
    """The training sets that it joins."""

    def __str__(self) -> str:
        return str(self.root) if self.split is None else f"the {self.split} split of {self.root}"

    @property
    def methods(self) -> list[str]:
        """The methods of its fakes: FaceForensics++'s in their usual order, then any others."""
        present = {entry.method for entry in self.entries} - {REAL}
        known = [method for method in FFPP_METHODS if method in present]
        return known + sorted(present - set(known))

    def describe(self) -> str:
        counts = Counter(entry.method for entry in self.entries)
        videos = ", ".join(f"{counts[method]:,} {method}" for method in (REAL, *self.methods))
        return f"{self} ({videos}{f'; {self.compression}' if self.compression else ''})"

    def with_entries(self, entries: list[Entry], **changes: Any) -> Self:
        return dataclasses.replace(self, entries=entries, **changes)

    def only_split(self, split: str, option: str) -> Self:
        present = [name for name in SPLITS if any(entry.split == name for entry in self.entries)]
        require(
            split in present,
            f"{self.root} has no {split} split. Pass {option} {' or '.join([*present, 'all'])}.",
        )
        return self.with_entries([e for e in self.entries if e.split == split], split=split)

    def only_methods(self, wanted: Sequence[str]) -> Self:
        if wanted and self.methods == [FAKE]:
            log.info(f"{self.root} names no methods, so --methods leaves it whole.")
        if not wanted or self.methods in ([FAKE], []):
            return self
        known = {method.lower(): method for method in self.methods}
        for name in wanted:
            require(
                name.lower() in known,
                f"--methods: {self} has no {name} fakes.{suggest(name, self.methods)} "
                f"Choose from {', '.join(self.methods)}.",
            )
        kept = {REAL, *(known[name.lower()] for name in wanted)}
        return self.with_entries([entry for entry in self.entries if entry.method in kept])

    def check_cropped_as(self, trained: dict[str, Any] | None) -> None:
        """`trained` are the `crops` that a model learns from."""

        def describe(crops: dict[str, Any] | None) -> str:
            if crops is None:
                return "crops that prepare.py did not make"
            return f"crops of --scale {crops['scale']} and --size {crops['size']}"

        if (before := describe(trained)) != (now := describe(self.crops)):
            problem = f"The model is trained on {before}, and {self.root} holds {now}."
            if trained and self.crops:
                doubt(f"{problem} Prepare both alike.")
            else:
                log.warning(f"{problem} Another cropping changes the figures.")

    def only_real(self) -> Self:
        return self.with_entries([entry for entry in self.entries if not entry.is_fake])

    def require_both_classes(self, needs_fakes: bool = True) -> None:
        for kind in (REAL, FAKE) if needs_fakes else (REAL,):
            require(
                any(entry.is_fake == (kind == FAKE) for entry in self.entries),
                f"There is no {kind} video in {self}, and both classes are needed. "
                "Add some, or choose another split.",
            )


FORMAT_VERSION = 1


MANIFEST = "prepared.json"
"""It says how a folder's crops were made, and what their paths do not."""


@dataclass(frozen=True)
class CropSettings:
    scale: float = 1.3
    """The side of the square, in lengths of the face's box."""
    size: int = 380
    """The side of the stored crop, in pixels."""
    every: int = 1
    """One frame of so many was kept."""
    min_score: float = 0.7
    frames: int | None = None
    """So many evenly spaced frames of each video were kept."""
    all_faces: bool = False

    def stored(self) -> dict[str, Any]:
        return migrations.without_later_settings(asdict(self))


def write_manifest(catalogue: Catalogue, out: Path) -> None:
    videos = {
        entry.name: {"method": entry.method, "source": entry.source, "split": entry.split}
        for entry in catalogue.entries
    }
    facts = {
        "layout": catalogue.layout,
        "compression": catalogue.compression,
        "crops": catalogue.crops,
    }
    write_json(out / MANIFEST, {"format_version": FORMAT_VERSION, **facts, "videos": videos})


def read_manifest(folder: Path) -> Catalogue:
    """Every video that prepare.py was asked for, whether or not it gave crops."""
    path = folder / MANIFEST
    stored = read_json(path)
    try:
        refuse_newer_format(path, stored["format_version"], FORMAT_VERSION)
        entries = [
            Entry(name, folder / name, str(row["method"]), str(row["source"]), row["split"])
            for name, row in stored["videos"].items()
        ]
        crops = CropSettings(**stored["crops"]).stored()
        return Catalogue(folder, entries, stored["layout"], stored["compression"], crops)
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            f"{path} is damaged, or another task's. Run prepare.py into a new folder."
        ) from None
