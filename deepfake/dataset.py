"""Frames for training and for evaluation, from a folder of face crops for each video."""

import copy
import dataclasses
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from torch import Tensor

from common.data import Draw, TrainingSet, collate_samples, require_every_class
from common.errors import UnreadableSample, name_some, require
from common.formats.folders import is_folder, read_bytes, span_of, walk_files
from common.formats.images import IMAGE_SUFFIXES, read_image, read_square, to_square
from common.formats.names import PackedStrings
from common.logs import log
from common.metrics import name_sets

from . import migrations
from .augmentation import Augmentation, compress, jitter_colours, self_blend
from .formats.catalogue import FAKE, REAL, Catalogue
from .formats.selection import Selection
from .formats.sources import hold_out, refuse_shared_sources
from .options import Config
from .verdicts import ONE_IN, can_fit

_KNOWN_CROPS = 384
_OTHER_FACE = re.compile(r"^\d{6,}\.face(\d+)\.jpg$")


def frame_files(video: Path) -> list[str]:
    """The main face's crops in order of time, in which 10.png comes after 9.png."""
    return _files_by_face(video)[0]


def first_crop(videos: Catalogue, number: int) -> Path:
    return Path(frame_files(videos.entries[number].path)[0])


def _files_by_face(video: Path) -> list[list[str]]:
    """The main face first. prepare.py --all-faces names the others' crops FRAME.faceN.jpg."""
    if not is_folder(video):
        return [[str(video)]]
    faces: dict[str, list[str]] = {"": []}
    for name in sorted(walk_files(video, IMAGE_SUFFIXES), key=len):
        other = _OTHER_FACE.search(name)
        faces.setdefault(other[1] if other else "", []).append(f"{video}/{name}")
    if not faces[""]:
        raise UnreadableSample(f"{video} holds no crops. Restore them, or remove it.")
    return list(faces.values())


def read_crop(file: Path, size: int, centre_crop: bool) -> np.ndarray:
    return cut_centre(read_image(file), size, file) if centre_crop else read_square(file, size)


def fit_crop(pixels: np.ndarray, size: int, centre_crop: bool, source: Path) -> np.ndarray:
    """What `read_crop` does, to pixels in memory."""
    if centre_crop:
        return cut_centre(pixels, size, source)
    return to_square(Image.fromarray(pixels), size)


def cut_centre(pixels: np.ndarray, size: int, source: Path) -> np.ndarray:
    height, width = pixels.shape[:2]
    require(
        min(height, width) >= size,
        f"{source} gives a crop of {width} × {height}, and --centre-crop cuts {size} × {size} out "
        "of it. Prepare with a larger --size, or pass --no-centre-crop.",
    )
    top, left = (height - size) // 2, (width - size) // 2
    return pixels[top : top + size, left : left + size].copy()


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
        frames_per_video: int,
        stride: int,
        augmentation: Augmentation,
        centre_crop: bool,
    ) -> None:
        self.size, self.frames_per_video, self.stride = size, frames_per_video, stride
        self.augmentation, self.centre_crop = augmentation, centre_crop
        self.members: list[list[Path]] = [[] for _ in classes]
        for entry in videos.entries:
            label = classes.index(entry.method) if len(classes) > 2 else int(entry.is_fake)
            self.members[label].append(entry.path)
        if not videos.methods:  # real videos alone, for self-blending
            del self.members[1:]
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

    def read(self, file: Path) -> np.ndarray:
        return read_crop(file, self.size, self.centre_crop)

    def load(self, draw: Draw) -> tuple[np.ndarray, int]:
        file, label = self.locate(draw.sample, draw.epoch)
        return self.augmentation(self.read(file), draw.rng), label


@dataclass(frozen=True)
class BlendedPairs:
    """Samples of a real crop and a fake: its own blend, or one of the data's fakes."""

    frames: TrainingFrames
    scale: float
    """The side of a crop, in lengths of the face's box."""

    @property
    def fingerprint(self) -> str:
        return self.frames.fingerprint

    def __len__(self) -> int:
        return len(self.frames)

    def load(self, draw: Draw) -> list[tuple[np.ndarray, int]]:
        frames, rng = self.frames, draw.rng
        file, label = frames.locate(draw.sample, draw.epoch)
        if label:  # the real samples come first
            real = frames.locate(int(rng.integers(len(frames) // 2)), draw.epoch)[0]
            pair = frames.read(real), frames.read(file)
        else:
            pair = self_blend(frames.read(file), self.scale, rng)[:2]
        # Both get the same draws, so that nothing but the blend tells them apart.
        seed = rng.integers(2**63)
        return [(self._augment(one, np.random.default_rng(seed)), n) for n, one in enumerate(pair)]

    def _augment(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        pixels = jitter_colours(pixels, rng)
        if rng.random() < 0.5:
            pixels = compress(pixels, int(rng.integers(40, 101)))
        return self.frames.augmentation(pixels, rng)


class EvenMix:
    """An epoch takes as many samples of each set. A smaller one goes on into its next epochs."""

    def __init__(self, sets: Sequence[TrainingSet]) -> None:
        self.sets, self.largest = sets, max(map(len, sets))
        self.fingerprint = " and ".join(each.fingerprint for each in sets)

    def __len__(self) -> int:
        return len(self.sets) * self.largest

    def load(self, draw: Draw) -> Any:
        number, position = divmod(draw.sample, self.largest)
        epoch, sample = divmod(draw.epoch * self.largest + position, len(self.sets[number]))
        return self.sets[number].load(draw._replace(sample=sample, epoch=epoch))


def collate_pairs(pairs: list[list[tuple[np.ndarray, int]]]) -> list[Tensor]:
    return collate_samples([sample for pair in pairs for sample in pair])


class EvaluationFrames:
    """Frames of each video: evenly spaced, or `stride` apart from its start. None comes twice."""

    perturbation: Callable[[np.ndarray, int], np.ndarray] | None = None
    """From a stored crop and a seed to the damaged crop."""

    def __init__(
        self,
        videos: Catalogue,
        size: int,
        frames_per_video: int,
        stride: int | None,
        centre_crop: bool,
        all_faces: bool = False,
    ) -> None:
        self.videos, self.size, self.frames_per_video = videos, size, frames_per_video
        self.stride, self.centre_crop, self.all_faces = stride, centre_crop, all_faces
        self.files, owners = PackedStrings(), []
        for video, entry in enumerate(videos.entries):
            for face, files in enumerate(_files_by_face(entry.path)[: None if all_faces else 1]):
                count = min(frames_per_video, len(files))
                spaced = [files[number * len(files) // count] for number in range(count)]
                for file in files[::stride][:count] if stride else spaced:
                    self.files.append(file)
                    owners.append((video, face))
        self.video_of_frame, self.face_of_frame = np.array(owners, int).reshape(-1, 2).T

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> np.ndarray:
        file = Path(self.files[index])
        if self.perturbation is None:
            return read_crop(file, self.size, self.centre_crop)
        pixels = self.perturbation(read_image(file), index)
        return fit_crop(pixels, self.size, self.centre_crop, file)

    def perturbed(self, perturbation: Callable[[np.ndarray, int], np.ndarray]) -> Self:
        twin = copy.copy(self)
        twin.perturbation = perturbation
        return twin


def open_data(cfg: Config) -> tuple[Catalogue, dict[str, EvaluationFrames]]:
    """All training videos, and the validation sets."""
    selection = Selection.of(cfg, usual_split="train")
    for_validation = dataclasses.replace(
        selection, split=cfg.val_split, usual_split="val", split_option="--val-split"
    )
    uses_fakes = cfg.val_fraction > 0 or not cfg.real_only
    selection, parts, unseen = dataclasses.replace(selection, real_only=not uses_fakes), [], {}
    for name, path in name_sets(cfg.training_sets).items():
        part = selection.open_crops(path, needs_fakes=not cfg.self_blend)
        if cfg.val_fraction:
            require(part.methods, f"{part} has no fakes to validate on. Pass --val-data instead.")
            part, held = hold_out(part, cfg.val_fraction, migrations.splits_by_names(cfg))
            unseen[name if cfg.more_data else "unseen"] = held
            part = part.only_real() if cfg.real_only else part
            part.require_both_classes(needs_fakes=not cfg.self_blend)
        blends = ", and their self-blends" if cfg.self_blend else ""
        log.info(f"Training on {part.describe()}{blends}.")
        _require_readable_classes(part, cfg.classes)
        parts.append(part)
    unseen |= for_validation.open_sets(cfg.val_data)
    for one in (*parts[1:], *unseen.values()):
        one.check_cropped_as(parts[0].crops)
    for one in unseen.values():
        for part in parts:
            refuse_shared_videos(part, one)
            refuse_shared_sources(part, one)
        log.info(f"Validating on {one.describe()}.")
    count, stride = cfg.val_frames_per_video, cfg.val_frame_stride
    every = [entry for part in parts for entry in part.entries]
    return parts[0].with_entries(every, parts=tuple(parts)), {
        name: EvaluationFrames(one, cfg.input_size, count, stride, cfg.centre_crop)
        for name, one in unseen.items()
    }


def _require_readable_classes(videos: Catalogue, count: int) -> None:
    classes = class_names(videos, count)[: None if videos.methods else 1]
    labels = [classes.index(e.method) if len(classes) > 2 else e.is_fake for e in videos.entries]
    require_every_class(classes, np.array(labels, int), lambda n: read_image(first_crop(videos, n)))


def samples_for_verdicts(
    cfg: Config, videos: Catalogue, validation_sets: Mapping[str, EvaluationFrames]
) -> list[EvaluationFrames]:
    """About as many crops of each training set. Empty if the validation cannot ground a verdict."""
    if not validation_sets:
        return []
    real = sum(len(one.videos.only_real().entries) for one in validation_sets.values())
    if not can_fit(real):
        log.info(
            f"This model will give scores and no verdicts. Those need {ONE_IN - 1} real videos to "
            f"validate on, and there are {real}."
        )
        return []
    share, samples = -(-_KNOWN_CROPS // len(videos.parts)), []
    for part in videos.parts:
        some = part.with_entries(part.entries[:: -(-len(part.entries) // share)])
        count = share // len(some.entries)
        samples.append(EvaluationFrames(some, cfg.input_size, count, None, cfg.centre_crop))
    return samples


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
