"""Features of whole videos, or of each window of them, one file after the other."""

import bisect
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from common.errors import UnreadableSample
from common.formats.cached import Arrays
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


_STILLS_IN_A_WINDOW = 4
_ROUNDING = 1e-3
"""Matroska keeps its times in milliseconds."""


class _Pace:
    """Says in passing at which frames a window starts, and at which a clip does.

    Every window starts with a clip. Up to `clips` lie in it, of which the others overlap none.
    """

    def __init__(self, seconds: float, step: float, clips: int, span: int) -> None:
        self.windows: list[int] = []
        self._seconds, self._step, self._span = seconds, step, span
        self._ticks = math.ceil(step * clips / seconds)
        self._tick, self._free_from = -1, 0

    def __call__(self, number: int, time: float) -> bool:
        before, self._tick = self._tick, int((time + _ROUNDING) * self._ticks / self._step)
        if self._tick // self._ticks > before // self._ticks:
            self.windows.append(number)
        elif self._tick == before or number < self._free_from or time % self._step > self._seconds:
            return False
        self._free_from = number + self._span
        return True


@dataclass(frozen=True)
class Windows:
    views: Views
    seconds: float | None
    """None takes each video whole."""
    step: float | None
    """By default a quarter of `seconds`."""

    def embed(
        self, model: VideoNetwork, files: Sequence[str], inference: Inference
    ) -> Iterator[tuple[str, Arrays]]:
        """Each readable file, with the unit `directions` and the `seconds` of its windows."""
        if self.seconds:
            yield from self.follow(model, files, inference, False)
            return
        cut = functools.partial(_cut_whole, self.views)
        size = self.views.batched(inference).batch_size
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
        """One pass gives the clips of all windows but the last, which ends with the video."""
        assert self.seconds
        views, seconds = self.views, self.seconds
        video = Streamed(file, views.shape.short_side[1], torch.get_num_threads())
        recording = Recording(file, views.shape, views.flow, lambda *_: video)
        offsets = views.shape.stride * np.arange(views.frames if views.clips else 1)
        span, most = int(offsets[-1]) + 1, views.clips or _STILLS_IN_A_WINDOW
        pace, firsts = _Pace(seconds, self.step or seconds / 4, most, span), list[int]()

        def embed(clips: Iterable[Clip]) -> list[torch.Tensor]:
            cut = (recording.cut(views.modalities[0], [clip])[0] for clip in clips)
            some = iter(lambda: list(islice(cut, inference.batch_size * most)), [])
            batches = (torch.from_numpy(np.stack(each)) for each in some)
            with closing(made_ahead(batches, inference.device)) as ready:
                return [row for b in ready for row in self._features(model, [b], inference)[0]]

        def in_passing() -> Iterator[Clip]:
            for numbers in video.clips(offsets, pace):
                firsts.append(numbers[0])
                yield Clip(numbers, views.shape.side_in_evaluation)

        features, times, length = embed(in_passing()), video.times(), len(video)
        last = int(times.searchsorted(times[-1] - seconds + _ROUNDING, "right")) - 1
        last, means, spans = max(0, min(last, length - span)), [], []
        for first in (each for each in pace.windows if each < last):
            stop = max(first + span, int(times.searchsorted(times[first] + seconds - _ROUNDING)))
            own = slice(bisect.bisect_left(firsts, first), bisect.bisect(firsts, stop - span))
            means.append(_mean(features[own]))
            spans.append((times[first], times[stop]))
        count = min(most, math.ceil((length - last) / span))
        ending = views.shape.evenly_spaced(count, len(offsets), length - last)
        means.append(_mean(embed(clip._replace(numbers=clip.numbers + last) for clip in ending)))
        arrays = {"whole": _mean(embed(views.clips_of(length))).numpy()} if whole else {}
        arrays["directions"] = F.normalize(torch.stack(means)).numpy()
        return arrays | {"seconds": np.array([*spans, (times[last], times[-1])])}

    @torch.no_grad()
    def _features(
        self, model: VideoNetwork, videos: list[torch.Tensor], inference: Inference
    ) -> torch.Tensor:
        clips = torch.stack(videos).to(inference.device)
        return model.features(self.views.modalities[0], clips).float().cpu()


def _mean(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(rows).mean(0)


def _cut_whole(views: Views, files: Sequence[str]) -> tuple[dict[str, torch.Tensor], list[str]]:
    clips, failures = {}, []
    for file in files:
        try:
            clips[file] = torch.from_numpy(views.cut(Path(file))[views.modalities[0]])
        except UnreadableSample as error:
            failures.append(str(error))
    return clips, failures
