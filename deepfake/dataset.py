"""Frames for training and for evaluation, from a folder of face crops for each video."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.data import Draw
from common.errors import UnreadableSample, name_some, require
from common.formats.folders import is_folder, read_bytes, span_of, walk_files
from common.formats.images import IMAGE_SUFFIXES, read_square
from common.formats.strings import PackedStrings

from .augmentation import Augmentation
from .formats.catalogue import FAKE, REAL, Catalogue


def frame_files(video: Path) -> list[str]:
    """A video's crops in order of time, in which 10.png comes after 9.png."""
    if not is_folder(video):
        return [str(video)]
    if not (names := sorted(walk_files(video, IMAGE_SUFFIXES), key=len)):
        raise UnreadableSample(f"{video} holds no crops. Restore them, or remove it.")
    return [f"{video}/{name}" for name in names]


def class_names(videos: Catalogue, classes: int) -> list[str]:
    names = [REAL, FAKE] if classes == 2 else [REAL, *videos.methods]
    require(
        len(names) == classes,
        f"--classes {classes} needs {classes - 1} methods, and {videos} has "
        f"{', '.join(videos.methods)}. Use --classes {len(names)}, or choose with --methods.",
    )
    return names


class TrainingFrames:
    """Samples of uint8 pixels (S, S, 3) and a label. Smaller classes repeat their videos."""

    def __init__(
        self,
        videos: Catalogue,
        classes: Sequence[str],
        size: int,
        frames_per_video: int = 50,
        stride: int = 10,
        augmentation: Augmentation | None = None,
    ) -> None:
        self.size, self.frames_per_video, self.stride = size, frames_per_video, stride
        self.augmentation = augmentation
        self.members: list[list[Path]] = [[] for _ in classes]
        for entry in videos.entries:
            label = classes.index(entry.method) if len(classes) > 2 else int(entry.is_fake)
            self.members[label].append(entry.path)
        self._files: dict[Path, PackedStrings] = {}
        self.largest = max(map(len, self.members))
        listing = ascii([(entry.name, entry.method) for entry in videos.entries])
        checksum = zlib.crc32(listing.encode())
        self.fingerprint = f"{len(videos.entries):,} videos with checksum {checksum:08x}"

    def __len__(self) -> int:
        return len(self.members) * self.largest * self.frames_per_video

    def locate(self, sample: int, epoch: int) -> tuple[Path, int]:
        """A sample's file and label."""
        slot, frame = divmod(sample, self.frames_per_video)
        label, position = divmod(slot, self.largest)
        members = self.members[label]
        # Counting on through the epochs lets a smaller class's videos take turns at repeating.
        video = members[(epoch * self.largest + position) % len(members)]
        if video not in self._files:  # listing a folder takes longer than decoding a crop
            self._files[video] = PackedStrings(frame_files(video))
        files = self._files[video]
        span = min(self.stride * self.frames_per_video, len(files))
        return Path(files[(frame * span // self.frames_per_video + epoch) % len(files)]), label

    def load(self, draw: Draw) -> tuple[np.ndarray, int]:
        file, label = self.locate(draw.sample, draw.epoch)
        pixels = read_square(file, self.size)
        return self.augmentation(pixels, draw.rng) if self.augmentation else pixels, label


class EvaluationFrames:
    """Evenly spaced frames of each video. A shorter video gives each of its frames once."""

    def __init__(self, videos: Catalogue, size: int, frames_per_video: int = 20) -> None:
        self.videos, self.size, self.frames_per_video = videos, size, frames_per_video
        self.files, counts = PackedStrings(), []
        for entry in videos.entries:
            files = frame_files(entry.path)
            counts.append(count := min(frames_per_video, len(files)))
            for number in range(count):
                self.files.append(files[number * len(files) // count])
        self.video_of_frame = np.repeat(np.arange(len(counts)), counts)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> np.ndarray:
        return read_square(Path(self.files[index]), self.size)


def refuse_shared_videos(training: Catalogue, validation: Catalogue) -> None:
    """Refuse a video on both sides: the same folder, a copy, or another compression of it."""
    if training.layout == validation.layout != "folders":  # a published set's names are unique
        names = {entry.name for entry in training.entries}
        shared = [entry.name for entry in validation.entries if entry.name in names]
    else:
        by_size: dict[int, list[Path]] = {}
        for entry in training.entries:
            by_size.setdefault(_first_size(entry.path), []).append(entry.path)
        shared = [
            entry.name
            for entry in validation.entries
            if any(_ends(entry.path) == _ends(v) for v in by_size.get(_first_size(entry.path), ()))
        ]
    require(
        not shared,
        f"{name_some(shared)} would be in both training ({training}) and validation "
        f"({validation}). Keep each video on one side, or use --val-fraction.",
    )


def _first_size(video: Path) -> int:
    return span_of(frame_files(video)[0]).size


def _ends(video: Path) -> list[bytes]:
    files = frame_files(video)
    return [read_bytes(file) for file in (files[0], files[-1])]
