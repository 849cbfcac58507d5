"""Cutting clips from a video, in any of its views."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from common.errors import UnreadableSample
from common.formats.videos import Video

from ..views import VIEWS, Clip
from .prepared import FlowSettings, flow_estimator


@dataclass(frozen=True)
class ClipShape:
    stride: int
    crop_size: int
    short_side: tuple[int, int]
    eval_short_side: int | None = None

    @property
    def side_in_evaluation(self) -> int:
        return self.eval_short_side or self.short_side[0]

    def spare_frames(self, frames: int, length: int) -> int:
        """The last start from which a clip fits into a video; negative if it must loop."""
        return length - 1 - (frames - 1) * self.stride

    def numbers(self, start: int, frames: int, length: int) -> np.ndarray:
        return (start + self.stride * np.arange(frames)) % length

    def evenly_spaced(self, count: int, frames: int, length: int, crops: int = 1) -> list[Clip]:
        """`count` times, each with `crops` windows along the frame's diagonal."""
        spare, side = self.spare_frames(frames, length), self.side_in_evaluation
        starts = _spaced(count) * (spare if spare >= 0 else length // 2)
        return [
            Clip(self.numbers(round(start), frames, length), side, (place, place))
            for start in starts
            for place in _spaced(crops)
        ]


def _spaced(count: int) -> np.ndarray:
    return np.linspace(0, 1, count) if count > 1 else np.array([0.5])


class DecodedVideos:
    """Opens videos, and keeps the first ones in memory, decoded, until `megabytes` are used."""

    def __init__(self, megabytes: float) -> None:
        self._room, self._kept = megabytes * 1e6, dict[Path, Video]()

    def __call__(self, path: Path, short_side: int | None) -> Video:
        if path in self._kept:
            return self._kept[path]
        video = Video(path, short_side)
        if self._room > 0 and len(video) * video.read([0]).nbytes <= self._room:
            with contextlib.suppress(UnreadableSample):  # its other frames may still be read
                video = self._kept[path] = _Decoded(video)
                self._room -= video.pixels.nbytes
        else:
            self._room = 0
        return video


class _Decoded(Video):
    def __init__(self, video: Video) -> None:
        super().__init__(video.path, video.short_side)
        self.pixels = video.read(range(len(video)))

    def __len__(self) -> int:
        return len(self.pixels)

    def read(self, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
        return self.pixels[np.asarray(numbers)]


class Streamed(Video):
    """Gives clips during one pass through the video, and holds only the frames that they need."""

    def clips(
        self, offsets: np.ndarray, starts: Callable[[int, float], bool]
    ) -> Iterator[np.ndarray]:
        """Each clip's numbers, while `read` has its frames. `starts` is asked about every frame."""
        begun, wanted = deque[int](), set[int]()
        self._near = dict[int, np.ndarray]()

        def is_wanted(number: int, time: float) -> bool:
            if starts(number, time):
                begun.append(number)
                wanted.update((number + offsets).tolist())
            return number in wanted

        for number, _, pixels in self.frames(only=is_wanted, keeps=True):
            wanted.remove(number)
            self._near[number] = pixels
            if number == begun[0] + offsets[-1]:
                yield begun.popleft() + offsets
                self._near = {n: each for n, each in self._near.items() if begun and n >= begun[0]}

    def read(self, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
        if not all(number in self._near for number in numbers):  # a view may ask for any
            return super().read(numbers)
        return np.stack([self._near[number] for number in numbers])


OpenVideo = Callable[[Path, int | None], Video]


class Recording:
    """A video and its flow, which is stored in a file, or else computed when it is asked for."""

    def __init__(
        self,
        path: Path,
        shape: ClipShape,
        flow: Path | FlowSettings | None,
        open_video: OpenVideo = Video,
    ) -> None:
        self._video, self._open = open_video(path, shape.short_side[1]), open_video
        self._shape, self._flow = shape, flow
        self._last = np.empty(0), np.empty(0)

    def __len__(self) -> int:
        return len(self._video)

    def cut(self, modality: str, clips: Sequence[Clip]) -> list[np.ndarray]:
        """uint8 (T, S, S, C) for each clip. A frame is decoded once, however many clips hold it."""
        view = VIEWS[modality]
        numbers = [view.numbers(clip) for clip in clips]
        wanted = np.unique(np.concatenate(numbers))
        frames, cut = view.read(self, wanted), []
        for clip, its_numbers in zip(clips, numbers, strict=True):
            positions = np.searchsorted(wanted, its_numbers[:: -1 if clip.backwards else 1])
            pixels = _crop(frames, positions, clip, self._shape.crop_size)
            cut.append(view.finish(pixels, clip, clip.short_side / self._shape.short_side[0]))
        return cut

    def frames(self, numbers: np.ndarray) -> np.ndarray:
        """RGB. The last result is kept for the next view, so do not change it."""
        if not np.array_equal(numbers, self._last[0]):
            self._last = numbers, self._video.read(numbers)
        return self._last[1]

    def flow(self, numbers: np.ndarray) -> np.ndarray:
        if not isinstance(self._flow, Path):
            return self._compute_flow(numbers, self._flow or FlowSettings())
        stored = self._open(self._flow, self._video.short_side)
        if len(stored) not in (len(self) - 1, len(self)):
            raise UnreadableSample(
                f"{self._flow} has {len(stored):,} frames, and {self._video.path} has "
                f"{len(self):,}. Remove that flow, and run prepare.py again."
            )
        return stored.read(np.minimum(numbers, len(stored) - 1))

    def _compute_flow(self, numbers: np.ndarray, settings: FlowSettings) -> np.ndarray:
        firsts = np.minimum(numbers, max(0, len(self) - 2))
        pairs = np.stack([firsts, np.minimum(firsts + 1, len(self) - 1)], axis=1)
        frames = Video(self._video.path, settings.short_side).read(pairs.ravel())
        estimate = flow_estimator(settings.method)
        return np.stack([estimate(*pair) for pair in zip(frames[::2], frames[1::2], strict=True)])


def _crop(frames: np.ndarray, positions: np.ndarray, clip: Clip, size: int) -> np.ndarray:
    """Cropping first, and scaling only the window, saves most of the work."""
    height, width, channels = frames.shape[1:]
    side = round(min(height, width) * size / clip.short_side)
    top, left = round(clip.place[0] * (height - side)), round(clip.place[1] * (width - side))
    pixels = np.empty((len(positions), size, size, channels), np.uint8)
    for position, target in zip(positions, pixels, strict=True):
        cv2.resize(frames[position, top : top + side, left : left + side], (size, size), target)
    if clip.flipped:
        tall = pixels.reshape(-1, size, channels)
        cv2.flip(tall, 1, tall)
    return pixels
