"""Features of whole videos, or of each window of them, one file after the other."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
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
from common.options import PrecisionName
from common.scripts.fast import speed_up
from common.workers import load_in_workers, made_ahead

from ..dataset import Views
from ..formats.clips import Recording, Streamed
from ..model import VideoNetwork
from ..views import Clip


def speed_up_backbones(model: VideoNetwork, precision: PrecisionName, device: torch.device) -> None:
    for backbone in model.to(device).backbones.values():
        speed_up(backbone, precision, device)


class Window(NamedTuple):
    frames: range
    seconds: tuple[float, float]
    clips: int


@dataclass(frozen=True)
class Windows:
    views: Views
    seconds: float | None
    """None takes each video whole."""
    step: float | None
    """By default a quarter of `seconds`."""

    def of(self, video: Video) -> list[Window]:
        """A window holds one clip at least, and the last one ends with the video."""
        assert self.seconds
        views = self.views
        times, span = video.times(), (views.frames - 1) * views.shape.stride + 1
        rate = len(video) / times[-1]
        length = min(len(video), max(span, round(self.seconds * rate)))
        step = max(1, round(self.step * rate if self.step else length / 4))
        clips = min(views.clips, math.ceil(length / span))
        starts = [*range(0, len(video) - length, step), len(video) - length]
        return [Window(range(s, s + length), (times[s], times[s + length]), clips) for s in starts]

    def embed(
        self, model: VideoNetwork, files: Sequence[str], inference: Inference
    ) -> Iterator[tuple[str, Arrays]]:
        """Each readable file, with the unit `directions` and the `seconds` of its windows."""
        if self.seconds:
            yield from self.follow(model, files, inference, False)
            return
        cut, size = functools.partial(_cut_whole, self.views), inference.batch_size
        batches = [files[at : at + size] for at in range(0, len(files), size)]
        with closing(load_in_workers(cut, batches, inference.device, inference.workers)) as loaded:
            for clips, failures in progress_bar(loaded, total=len(batches), unit="batch"):
                if clips:
                    means = self._features(model, list(clips.values()), inference).mean(1)
                    for file, direction in zip(clips, F.normalize(means), strict=True):
                        yield file, {"directions": direction[None].numpy()}
                for why in failures:
                    skip_or_refuse(UnreadableSample(why), inference.skip_unreadable)

    def follow(
        self, model: VideoNetwork, files: Iterable[str], inference: Inference, also_whole: bool
    ) -> Iterator[tuple[str, Arrays]]:
        """`embed` by windows. `also_whole` adds the mean features of the whole video's clips."""
        for file in progress_bar(dict.fromkeys(files), unit="video"):
            try:
                yield file, self._follow(model, Path(file), inference, also_whole)
            except UnreadableSample as error:
                skip_or_refuse(error, inference.skip_unreadable)

    def _follow(self, model: VideoNetwork, file: Path, inference: Inference, whole: bool) -> Arrays:
        """The video is decoded once, and a clip that several windows hold is embedded once."""
        views, view = self.views, self.views.modalities[0]
        video = Streamed(file, views.shape.short_side[1], torch.get_num_threads())
        windows = self.of(video)
        everything = [Window(range(len(video)), (0, 0), views.clips)] if whole else []
        clips, firsts = dict[tuple, Clip](), []
        for window in windows + everything:
            own = views.shape.evenly_spaced(window.clips, views.frames, len(window.frames))
            own = [clip._replace(numbers=clip.numbers + window.frames.start) for clip in own]
            firsts.append([tuple(clip.numbers.tolist()) for clip in own])
            clips.update(zip(firsts[-1], own, strict=True))
        order = sorted(clips, key=min)
        video.plan({number for numbers in order for number in numbers})
        recording = Recording(file, views.shape, views.flow, lambda *_: video)

        def cut(some: list[tuple]) -> torch.Tensor:
            pixels = []
            for numbers in some:
                video.forget_before(min(numbers))
                pixels += recording.cut(view, [clips[numbers]])
            return torch.from_numpy(np.stack(pixels))

        size = inference.batch_size * views.clips
        batches = (cut(order[at : at + size]) for at in range(0, len(order), size))
        with closing(made_ahead(batches, inference.device)) as ready:
            features = torch.cat([self._features(model, [batch], inference)[0] for batch in ready])
        row_of = {numbers: row for row, numbers in enumerate(order)}
        means = torch.stack([features[[row_of[each] for each in own]].mean(0) for own in firsts])
        arrays = {"whole": means[-1].numpy()} if whole else {}
        arrays["directions"] = F.normalize(means[: len(windows)]).numpy()
        return arrays | {"seconds": np.array([window.seconds for window in windows])}

    @torch.no_grad()
    def _features(
        self, model: VideoNetwork, videos: list[torch.Tensor], inference: Inference
    ) -> torch.Tensor:
        clips = torch.stack(videos).to(inference.device)
        return model.features(self.views.modalities[0], clips).float().cpu()


def _cut_whole(views: Views, files: Sequence[str]) -> tuple[dict[str, torch.Tensor], list[str]]:
    clips, failures = {}, []
    for file in files:
        try:
            recording = Recording(Path(file), views.shape, views.flow)
            chosen = views.shape.evenly_spaced(views.clips, views.frames, len(recording))
            clips[file] = torch.from_numpy(np.stack(recording.cut(views.modalities[0], chosen)))
        except UnreadableSample as error:
            failures.append(str(error))
    return clips, failures
