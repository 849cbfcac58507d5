"""A run's videos, and the clips that training and evaluation take from each."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from common.data import Draw
from common.formats.folders import hiding
from common.formats.splits import files_to_leave_out
from common.formats.videos import Video
from common.inference import Inference
from common.logs import log
from common.metrics import name_sets

from .augmentation import Augmentation
from .formats.catalogue import Catalogue
from .formats.clips import ClipShape, OpenVideo, Recording
from .formats.prepared import FlowSettings
from .formats.selection import TRAINING, VALIDATION, Selection
from .options import Config, VideoConfig
from .views import Clip, view_called

_FEWEST_STILLS, _FRAMES_FOR_A_STILL, _MOST_STILLS = 4, 60, 32


@dataclass(frozen=True)
class TrainingClips:
    videos: Catalogue
    modalities: Sequence[str]
    groups: Sequence[tuple[int, int]]
    """For each length of clip: how many clips, and how many frames."""
    shape: ClipShape
    augmentation: Augmentation
    open_video: OpenVideo

    @property
    def fingerprint(self) -> str:
        return self.videos.fingerprint

    def __len__(self) -> int:
        return len(self.videos)

    def load(self, draw: Draw) -> tuple[dict[str, list[Any]], int]:
        """For each modality and group, uint8 (clip, T, S, S, C); and the video's label.

        RGB keeps its colours here. Each group's `colors` tell `recolor_batch` how to change them.
        """
        path, flow = self.videos.path(draw.sample), self.videos.flow_path(draw.sample)
        recording = Recording(path, self.shape, flow, self.open_video)
        lengths = [frames for count, frames in self.groups for _ in range(count)]
        clips = self.augmentation.draw_clips(self.shape, lengths, len(recording), draw.rng)
        counts = [count for count, _ in self.groups if count]
        sample: dict[str, list[Any]] = {}
        for modality in self.modalities:
            if modality != "rgb":
                clips = [self.augmentation.for_flow(clip, self.shape, draw.rng) for clip in clips]
            cut = iter(recording.cut(modality, clips))
            sample[modality] = [np.stack(list(islice(cut, count))) for count in counts]
            if modality == "rgb":
                sample["colors"] = [self.augmentation.draw_colors(n, draw.rng) for n in counts]
        return sample, int(self.videos.labels[draw.sample])


@dataclass(frozen=True)
class Views:
    """The evenly spaced, unaltered clips that stand for a video."""

    modalities: Sequence[str]
    shape: ClipShape
    frames: int
    clips: int | None
    """None takes single frames, as many as the video's length asks for."""
    crops: int
    flow: FlowSettings | None
    """How to compute flow that is not stored."""

    def clips_of(self, length: int) -> list[Clip]:
        if self.clips:
            return self.shape.evenly_spaced(self.clips, self.frames, length, self.crops)
        count = min(max(_FEWEST_STILLS, length // _FRAMES_FOR_A_STILL), _MOST_STILLS)
        middles = (2 * np.arange(count) + 1) * length // (2 * count)  # the ends may be black
        crops = self.shape.evenly_spaced(1, 1, 1, self.crops)
        return [crop._replace(numbers=np.array([n])) for n in middles for crop in crops]

    def cut(self, path: Path, stored_flow: Path | None = None) -> dict[str, np.ndarray]:
        """For each modality, uint8 (view, T, S, S, C), in order of time."""

        def likely(length: int) -> set[int]:
            return {number for clip in self.clips_of(length) for number in clip.numbers.tolist()}

        open_video = functools.partial(Video, likely=likely)
        recording = Recording(path, self.shape, stored_flow or self.flow, open_video)
        clips = self.clips_of(len(recording))
        return {name: np.stack(recording.cut(name, clips)) for name in self.modalities}

    def batched(self, inference: Inference) -> Inference:
        """Videos with different numbers of frames make no batch."""
        return inference if self.clips else replace(inference, batch_size=1)


def clip_shape(cfg: Config) -> ClipShape:
    return ClipShape(cfg.stride, cfg.crop_size, cfg.short_side, cfg.eval_short_side)


def views_of(
    cfg: Config,
    modalities: Sequence[str],
    clips: int | None,
    crops: int = 1,
    flow: FlowSettings | None = None,
) -> Views:
    return Views(modalities, clip_shape(cfg), cfg.long_frames, clips, crops, flow)


@dataclass(frozen=True)
class EvaluationClips:
    videos: Catalogue
    views: Views

    def __len__(self) -> int:
        return len(self.videos)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return self.views.cut(self.videos.path(index), self.videos.flow_path(index))


def open_data(
    cfg: VideoConfig,
    modalities: Sequence[str],
    rgb_option: str,
    expected_flow: FlowSettings | None = None,
) -> tuple[Catalogue, dict[str, Catalogue]]:
    """The training videos and the validation sets. `rgb_option` is the flag that needs no flow."""
    assert cfg.data is not None
    for name in modalities:
        view_called(name)
    selection = selection_of(cfg, cfg.skip_unreadable)
    with hiding(cfg.kept_apart):
        videos = selection.open(cfg.data, cfg.split, TRAINING)
    unseen = {
        name: selection.open(path, cfg.val_split, VALIDATION)
        for name, path in name_sets(cfg.val_data).items()
    }
    validated = (one.path(index) for one in unseen.values() for index in range(len(one)))
    training = map(videos.path, range(len(videos)))
    if cfg.kept_apart and (shared := files_to_leave_out(training, validated)):
        videos = videos.subset(np.delete(np.arange(len(videos)), shared))
    if "flow" in modalities:
        alternative = f"pass {rgb_option} rgb"
        if isinstance(cfg, Config):
            alternative += " or --second-view difference"
        videos = videos.with_flow(alternative, expected_flow)
        unseen = {name: one.with_flow(alternative, videos.flow) for name, one in unseen.items()}
    if cfg.val_fraction:
        videos, unseen["unseen"] = videos.hold_out(cfg.val_fraction)
    log.info(f"Training on {videos.describe()}.")
    for one in unseen.values():
        log.info(f"Validating on {one.describe()}.")
    return videos, unseen


def selection_of(cfg: VideoConfig, skip_missing: bool) -> Selection:
    return Selection(
        cfg.fold,
        cfg.split_files,
        cfg.video_root,
        skip_missing,
        cfg.find_lists,
        cfg.takes_every_file,
    )
