"""Random clips and their colours. One draw serves all frames of a clip, and all stays uint8."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from common.colors import brighten, contrast, saturate, turn_hue

from .clips import Clip, ClipShape

_BLUR_SIDE = 112
"""The range of sigma is meant for crops of this side. Smaller crops get less."""


@dataclass(frozen=True)
class Augmentation:
    """The chance of each change."""

    flip: float = 0.5
    reverse: float = 0.0
    color_jitter: float = 0.8
    grey: float = 0.2
    blur: float = 0.5

    def draw_clip(
        self, shape: ClipShape, frames: int, length: int, rng: np.random.Generator
    ) -> Clip:
        spare = shape.spare_frames(frames, length)
        start = int(rng.integers(spare + 1 if spare >= 0 else length))
        return Clip(
            shape.numbers(start, frames, length),
            int(rng.integers(shape.short_side[0], shape.short_side[1] + 1)),
            (rng.random(), rng.random()),
            flipped=rng.random() < self.flip,
            backwards=rng.random() < self.reverse,
        )

    def recolor(self, clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For RGB (T, S, S, 3), which it may overwrite. Flow has no colours to change."""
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


def blur(clip: np.ndarray, sigma: float) -> None:
    taps = 2 * math.ceil(3 * sigma) + 1
    for frame in clip:
        cv2.GaussianBlur(frame, (taps, taps), sigma, frame)


_JITTERS = ((brighten, 1, 0.4), (contrast, 1, 0.4), (saturate, 1, 0.2), (turn_hue, 0, 0.1))
