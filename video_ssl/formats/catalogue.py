"""A set of videos: their files, classes, sources and flow."""

import dataclasses
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from common.doubts import doubt
from common.errors import name_some, require
from common.formats.folders import is_folder, walk_files
from common.formats.names import PackedStrings, composed
from common.formats.videos import VIDEO_SUFFIXES
from common.logs import log
from common.migrations import are_composed
from common.seeds import Stream, generator, held_out

from .prepared import FlowSettings, find_flow

_SEGMENT = re.compile(r"\.part\d{4,}$")
_UCF_CLIP = re.compile(r"(?<=_g\d\d)_c\d\d$")


def segment_name(stem: str, number: int) -> str:
    return f"{stem}.part{number:04d}"


def recording_of(name: str) -> str:
    """A video's path without its suffix, and without the number that prepare.py gave a segment."""
    return _SEGMENT.sub("", name.rpartition(".")[0])


@dataclass(frozen=True)
class Catalogue:
    root: Path
    names: PackedStrings
    """Paths from `root`."""
    labels: np.ndarray
    """Positions in `classes`."""
    classes: list[str]
    """Empty if the videos have no labels."""
    flow_files: PackedStrings | None = None
    flow: FlowSettings | None = None

    @classmethod
    def of(cls, root: Path, labelled: dict[str, str]) -> Self:
        """From each video's class. If any has none, or all have the same, there are no labels."""
        classes, labels = np.unique(list(labelled.values()), return_inverse=True)
        has_labels = len(classes) > 1 and all(classes)
        return cls(root, PackedStrings(labelled), labels, classes.tolist() if has_labels else [])

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> Path:
        return self.root / self.names[index]

    def flow_path(self, index: int) -> Path | None:
        return Path(self.flow_files[index]) if self.flow_files else None

    def class_of(self, index: int) -> str:
        return self.classes[self.labels[index]] if self.classes else ""

    def describe(self) -> str:
        classes = f"of {len(self.classes):,} classes" if self.classes else "without labels"
        return f"{len(self):,} videos {classes} in {self.root}"

    @property
    def fingerprint(self) -> str:
        checksum = zlib.crc32("\n".join(self.names).encode(errors="surrogateescape"))
        checksum = zlib.crc32(self.labels.astype(np.int32).tobytes(), checksum)
        return f"{len(self):,} videos with checksum {checksum:08x}, and {self.flow or 'no flow'}"

    def sources(self) -> list[str]:
        """What each video was cut from: segments share it, and so do the clips of a UCF group."""
        root = self.root.resolve()
        return [f"{root}/{_UCF_CLIP.sub('', recording_of(name))}" for name in self.names]

    def subset(self, indices: Iterable[int]) -> Self:
        chosen = list(indices)

        def pick(strings: PackedStrings) -> PackedStrings:
            return PackedStrings(map(list(strings).__getitem__, chosen))

        flow_files = pick(self.flow_files) if self.flow_files else None
        return dataclasses.replace(
            self, names=pick(self.names), labels=self.labels[chosen], flow_files=flow_files
        )

    def hold_out(self, fraction: float) -> tuple[Self, Self]:
        """Two sets that share no source."""
        sources, source_of = np.unique(self.sources(), return_inverse=True)
        held = held_out(len(sources), fraction)[source_of]
        require(
            not held.all(),
            f"--val-fraction {fraction} leaves none of the {len(sources):,} source video(s) in "
            f"{self.root} to train on. Lower it, or add videos.",
        )
        return self.subset(np.flatnonzero(~held)), self.subset(np.flatnonzero(held))

    def share_of_each_class(self, fraction: float, seed: int) -> Self:
        """At least one video of each. A larger share of the same seed holds a smaller one."""
        order = generator(seed, Stream.SPLIT).permutation(len(self))
        classes = [order[self.labels[order] == label] for label in np.unique(self.labels)]
        kept = [members[: max(1, round(fraction * len(members)))] for members in classes]
        return self.subset(np.sort(np.concatenate(kept)))

    def with_composed_classes(self) -> Self:
        """Their names and order then do not depend on how accents are stored."""
        if are_composed(self.classes):
            return self
        classes = sorted(set(map(composed, self.classes)))
        return dataclasses.replace(self, labels=self.labels_among(classes, ""), classes=classes)

    def labels_among(self, classes: list[str], owner: str) -> np.ndarray:
        """The labels as positions in another list of classes, matched by name."""
        require(self.classes, f"{self.root} has no labels. Give each class a folder of its own.")
        position = {composed(name).lower(): index for index, name in enumerate(classes)}
        position |= {composed(name): index for index, name in enumerate(classes)}
        names = map(composed, self.classes)
        found = [position.get(name, position.get(name.lower(), -1)) for name in names]
        unknown = [self.classes[label] for label in np.unique(self.labels) if found[label] < 0]
        require(
            not unknown,
            f"{self.root} has classes that {owner} lacks: {name_some(unknown)}. "
            "Give both the same class names.",
        )
        return np.array(found)[self.labels]

    def with_flow(self, alternative: str, expected: FlowSettings | None = None) -> Self:
        """Find each video's stored flow. `alternative` says how to do without it."""
        folder, settings = find_flow(self.root)
        stored = walk_files(folder, VIDEO_SUFFIXES) if folder and is_folder(folder) else ()
        by_stem = {name.rpartition(".")[0]: f"{folder}/{name}" for name in stored}
        missing = [name for name in self.names if name.rpartition(".")[0] not in by_stem]
        require(
            not missing,
            f"{len(missing):,} of the videos in {self.root} have no flow in "
            f"{folder or f'{self.root}_flow'}: {name_some(missing, 3)}. "
            f"Run prepare.py to its end and use its --out, or {alternative}.",
        )
        if settings is None:
            log.warning(f"prepare.py did not make the flow in {folder}, so its method is unknown.")
        elif expected and settings != expected:
            doubt(
                f"{folder} holds {settings}, and the model learns from {expected}. "
                "That changes the results: prepare both alike."
            )
        files = PackedStrings(by_stem[name.rpartition(".")[0]] for name in self.names)
        return dataclasses.replace(self, flow_files=files, flow=settings)


def refuse_shared_sources(training: Catalogue, unseen: Catalogue) -> None:
    shared = sorted(set(training.sources()) & set(unseen.sources()))
    require(
        not shared,
        f"A classifier would be scored on what it learnt from: {name_some(shared, 3)}. "
        "Give separate videos, or a data set with parts.",
    )
