"""Features of whole videos, or of each window of them, one file after the other."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from common.errors import UnreadableSample
from common.formats.cached import Arrays
from common.formats.videos import Video
from common.inference import Inference, skip_or_refuse
from common.logs import progress_bar
from common.workers import load_in_workers

from ..dataset import Views
from ..formats.clips import Recording
from ..model import VideoNetwork
from ..views import Clip


class Window(NamedTuple):
    file: str
    frames: range | None = None
    """None for the whole video."""
    seconds: tuple[float, float] | None = None
    clips: int = 0
    is_last: bool = True


@dataclass(frozen=True)
class Windows:
    views: Views
    seconds: float | None
    """None takes each video whole."""
    step: float | None
    """By default a quarter of `seconds`."""

    def of(self, file: str) -> list[Window]:
        """A window holds one clip at least, and the last one ends with the video."""
        views = self.views
        if self.seconds is None:
            return [Window(file, clips=views.clips)]
        video = Video(Path(file))
        times, span = video.times(), (views.frames - 1) * views.shape.stride + 1
        rate = len(video) / times[-1]
        length = min(len(video), max(span, round(self.seconds * rate)))
        step = max(1, round(self.step * rate if self.step else length / 4))
        clips = min(views.clips, math.ceil(length / span))
        starts = [*range(0, len(video) - length, step), len(video) - length]
        return [
            Window(
                file, range(s, s + length), (times[s], times[s + length]), clips, s == starts[-1]
            )
            for s in starts
        ]

    def embed(
        self, model: VideoNetwork, files: Sequence[str], inference: Inference
    ) -> Iterator[tuple[str, Arrays]]:
        """Each readable file, with the unit `directions` and the `seconds` of its windows."""
        rows, failed = defaultdict[str, list](list), set[str]()
        view, batches = self.views.modalities[0], self._batches(files, inference)
        loader = load_in_workers(_Cutter(self.views), batches, inference.device, inference.workers)
        with closing(loader):
            for windows, clips, failures in progress_bar(loader, unit="batch"):
                if windows:
                    with torch.no_grad():
                        features = model.features(view, clips.to(inference.device)[None])
                    parts = features[0].float().cpu().split([each.clips for each in windows])
                    for window, part in zip(windows, parts, strict=True):
                        rows[window.file].append((window, F.normalize(part.mean(0), dim=0)))
                        if window.is_last and window.file not in failed:
                            yield window.file, _arrays(rows.pop(window.file))
                for file in failures.keys() - failed:
                    skip_or_refuse(UnreadableSample(failures[file]), inference.skip_unreadable)
                    failed.add(file)

    def _batches(self, files: Sequence[str], inference: Inference) -> Iterator[list[Window]]:
        """With as many clips as `batch_size` whole videos have."""
        batch, room = [], inference.batch_size * self.views.clips
        for file in files:
            try:
                windows = self.of(file)
            except UnreadableSample:  # its reading names it
                windows = [Window(file, clips=1)]
            for window in windows:
                batch.append(window)
                if sum(each.clips for each in batch) >= room:
                    yield batch
                    batch = []
        if batch:
            yield batch


def _arrays(rows: list[tuple[Window, torch.Tensor]]) -> Arrays:
    windows, directions = zip(*rows, strict=True)
    seconds = (
        {"seconds": np.array([each.seconds for each in windows])} if windows[0].seconds else {}
    )
    return {"directions": torch.stack(directions).numpy(), **seconds}


class _Cutter:
    def __init__(self, views: Views) -> None:
        self._views, self._last = views, dict[str, Recording]()

    def __call__(self, batch: list[Window]) -> tuple[list[Window], torch.Tensor | None, dict]:
        windows, pixels, failures = [], [], {}
        for file, group in itertools.groupby(batch, lambda window: window.file):
            try:
                if file not in self._last:  # opening a long video reads all its packets
                    self._last = {file: Recording(Path(file), self._views.shape, self._views.flow)}
                recording, own = self._last[file], list(group)
                clips = [clip for window in own for clip in self._clips(window, len(recording))]
                pixels += recording.cut(self._views.modalities[0], clips)
                windows += own
            except UnreadableSample as error:
                failures[file] = str(error)
        return windows, torch.from_numpy(np.stack(pixels)) if pixels else None, failures

    def _clips(self, window: Window, length: int) -> list[Clip]:
        frames = window.frames or range(length)
        clips = self._views.shape.evenly_spaced(window.clips, self._views.frames, len(frames))
        return [clip._replace(numbers=clip.numbers + frames.start) for clip in clips]
