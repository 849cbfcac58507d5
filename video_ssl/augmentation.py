"""Random clips and their colours. One draw serves all frames of a clip, and all stays uint8."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from common.colors import brighten, contrast, saturate, turn_hue

from .clips import Clip, ClipShape

_BLUR_SIDE = 112
"""The range of sigma is meant for crops of this side. Smaller crops get less."""


@dataclass(frozen=True)
class Augmentation:
    """The chance of each change, and how the clips of one video lie to each other."""

    flip: float = 0.5
    reverse: float = 0.0
    color_jitter: float = 0.8
    grey: float = 0.2
    blur: float = 0.5
    clip_gap: int = 0
    separate_crops: bool = False

    def draw_clip(
        self, shape: ClipShape, frames: int, length: int, rng: np.random.Generator
    ) -> Clip:
        spare = shape.spare_frames(frames, length)
        start = int(rng.integers(spare + 1 if spare >= 0 else length))
        return self.draw_view(shape.numbers(start, frames, length), shape, rng)

    def draw_clips(
        self, shape: ClipShape, lengths: Sequence[int], length: int, rng: np.random.Generator
    ) -> list[Clip]:
        """A clip of each of these `lengths`, from a video of `length` frames."""
        if not self.clip_gap:
            return [self.draw_clip(shape, frames, length, rng) for frames in lengths]
        spares = np.array([shape.spare_frames(frames, length) for frames in lengths])
        starts = draw_starts(np.where(spares >= 0, spares, length - 1), self.clip_gap, rng)
        return [
            self.draw_view(shape.numbers(start, frames, length), shape, rng)
            for start, frames in zip(starts, lengths, strict=True)
        ]

    def for_flow(self, clip: Clip, shape: ClipShape, rng: np.random.Generator) -> Clip:
        """The clip of the second view, whichever that is."""
        if not self.separate_crops:
            return clip
        return self.draw_view(clip.numbers, shape, rng)._replace(backwards=clip.backwards)

    def draw_view(self, numbers: np.ndarray, shape: ClipShape, rng: np.random.Generator) -> Clip:
        return Clip(
            numbers,
            int(rng.integers(shape.short_side[0], shape.short_side[1] + 1)),
            (rng.random(), rng.random()),
            flipped=rng.random() < self.flip,
            backwards=rng.random() < self.reverse,
        )

    def recolor(self, clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For RGB (T, S, S, 3), which it may overwrite. Other views are not recoloured."""
        image = clip.reshape(-1, *clip.shape[2:])  # all frames as one tall image
        if rng.random() < self.color_jitter:
            for index in rng.permutation(len(_JITTERS)):
                change, neutral, reach = _JITTERS[index]
                image = change(image, neutral + rng.uniform(-reach, reach))
        if rng.random() < self.grey:
            image = saturate(image, 0)
        clip = image.reshape(clip.shape)
        if rng.random() < self.blur:
            blur(clip, rng.uniform(0.1, 2) * min(1, len(clip[0]) / _BLUR_SIDE))
        return clip


def draw_starts(latest: np.ndarray, gap: int, rng: np.random.Generator) -> np.ndarray:
    """For each clip a start up to its `latest`. They lie `gap` apart, if there is room."""
    order, places = rng.permutation(len(latest)), np.arange(len(latest))
    gap = (latest[order][1:] // places[1:]).min(initial=gap)
    # What is left once the gaps are taken out. A clip must leave room for all that follow it.
    slack = np.minimum.accumulate((latest[order] - gap * places)[::-1])[::-1]
    starts = (np.sort(rng.random(len(latest))) * (slack + 1)).astype(int) + gap * places
    return starts[order.argsort()]


def blur(clip: np.ndarray, sigma: float) -> None:
    taps = 2 * math.ceil(3 * sigma) + 1
    for frame in clip:
        cv2.GaussianBlur(frame, (taps, taps), sigma, frame)


_JITTERS = ((brighten, 1, 0.4), (contrast, 1, 0.4), (saturate, 1, 0.2), (turn_hue, 0, 0.1))
