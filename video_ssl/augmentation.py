"""Random clips and their colours. One draw serves all frames of a clip."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from common.colors import SATURATION, UNCHANGED, blend, blend_weights, blur_squares, turn_hues

from .formats.clips import Clip, ClipShape

_HUE, _REACH = 3, (0.4, 0.4, 0.2, 0.1)
"""Of brightness, contrast, saturation and hue."""
_WIDEST_BLUR, _BLUR_SIDE = 2, 112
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

    @property
    def recolors(self) -> bool:
        return bool(self.color_jitter or self.grey or self.blur)

    def draw_colors(self, rng: np.random.Generator) -> np.ndarray:
        """For one RGB clip: seven `blend_weights`, then the hue's turn and the blur's sigma.

        The hue turns after the third blend, so those that come before it lie in the first three.
        """
        blends, place, turn, sigma = [UNCHANGED] * 7, 0, 0.0, 0.0
        for kind in rng.permutation(4).tolist() if rng.random() < self.color_jitter else ():
            amount = rng.uniform(-_REACH[kind], _REACH[kind])
            if kind == _HUE:
                place, turn = 3, amount
            else:
                blends[place], place = blend_weights(kind, 1 + amount), place + 1
        if rng.random() < self.grey:
            blends[6] = blend_weights(SATURATION, 0)
        if rng.random() < self.blur:
            sigma = rng.uniform(0.1, _WIDEST_BLUR)
        return np.append(blends, (turn, sigma)).astype(np.float32)

    def apply_colors(self, clips: Tensor, drawn: Tensor) -> Tensor:
        """uint8 (N, T, S, S, 3) and each one's `draw_colors`, to floats from 0 to 255."""
        clips, blends = clips.float(), drawn[:, :-2].unflatten(1, (7, 3))
        if self.color_jitter:
            clips = blend(turn_hues(blend(clips, blends[:, :3]), drawn[:, -2]), blends[:, 3:6])
        if self.grey:
            clips = blend(clips, blends[:, 6:])
        if self.blur:
            scale = min(1, clips.shape[2] / _BLUR_SIDE)
            clips = blur_squares(clips, scale * drawn[:, -1], math.ceil(3 * scale * _WIDEST_BLUR))
        return clips

    def recolor_batch(self, clips: dict[str, list[Tensor]]) -> dict[str, list[Tensor]]:
        """On the device, for a batch whose `colors` were drawn by the loader."""
        if "colors" not in clips:
            return clips
        rgb = [
            self.apply_colors(group.flatten(0, 1), drawn.flatten(0, 1)).view(group.shape)
            for group, drawn in zip(clips["rgb"], clips["colors"], strict=True)
        ]
        return clips | {"rgb": rgb}

    def recolor(self, clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The same at once, for one uint8 clip (T, S, S, 3)."""
        pixels, drawn = (torch.from_numpy(each)[None] for each in (clip, self.draw_colors(rng)))
        return self.apply_colors(pixels, drawn)[0].round().byte().numpy()


def draw_starts(latest: np.ndarray, gap: int, rng: np.random.Generator) -> np.ndarray:
    """For each clip a start up to its `latest`. They lie `gap` apart, if there is room."""
    order, places = rng.permutation(len(latest)), np.arange(len(latest))
    gap = (latest[order][1:] // places[1:]).min(initial=gap)
    # What is left once the gaps are taken out. A clip must leave room for all that follow it.
    slack = np.minimum.accumulate((latest[order] - gap * places)[::-1])[::-1]
    starts = (np.sort(rng.random(len(latest))) * (slack + 1)).astype(int) + gap * places
    return starts[order.argsort()]
