"""Random clips and their colours. One draw serves all frames of a clip.

For a change of your own, add a class like `Grey`, and give it a name in `augmentation_of`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.colors import SATURATION, UNCHANGED, blend, blend_weights

from .formats.clips import ClipShape
from .options import Config, VideoConfig
from .views import Clip


@dataclass(frozen=True)
class ColorChange:
    """The loader draws its amounts, and the device applies them to the whole batch."""

    chance: float

    def draw(self, rng: np.random.Generator) -> dict[str, Any]:
        """One clip's amounts by name, as numbers or arrays; neutral ones if chance spares it."""
        raise NotImplementedError

    def apply(self, clips: Tensor, drawn: Mapping[str, Tensor]) -> Tensor:
        """Floats (N, T, S, S, 3) from 0 to 255. Each amount has a row for each clip."""
        raise NotImplementedError


class Jitter(ColorChange):
    """Brightness, contrast, saturation and hue, in a random order."""

    HUE, REACH = 3, (0.4, 0.4, 0.2, 0.1)

    def draw(self, rng: np.random.Generator) -> dict[str, Any]:
        before, after, turn = [UNCHANGED] * 3, [UNCHANGED] * 3, 0.0
        blends, place = before, 0
        for kind in rng.permutation(4).tolist() if rng.random() < self.chance else ():
            amount = rng.uniform(-self.REACH[kind], self.REACH[kind])
            if kind == self.HUE:
                blends, place, turn = after, 0, amount
            else:
                blends[place], place = blend_weights(kind, 1 + amount), place + 1
        return {"before_hue": before, "hue": turn, "after_hue": after}

    def apply(self, clips: Tensor, drawn: Mapping[str, Tensor]) -> Tensor:
        clips = turn_hues(blend(clips, drawn["before_hue"]), drawn["hue"])
        return blend(clips, drawn["after_hue"])


class Grey(ColorChange):
    def draw(self, rng: np.random.Generator) -> dict[str, Any]:
        saturation = 0 if rng.random() < self.chance else 1
        return {"weights": [blend_weights(SATURATION, saturation)]}

    def apply(self, clips: Tensor, drawn: Mapping[str, Tensor]) -> Tensor:
        return blend(clips, drawn["weights"])


class Blur(ColorChange):
    WIDEST, SIDE = 2, 112
    """The range of sigma is meant for crops of this side. Smaller crops get less."""

    def draw(self, rng: np.random.Generator) -> dict[str, Any]:
        return {"sigma": rng.uniform(0.1, self.WIDEST) if rng.random() < self.chance else 0}

    def apply(self, clips: Tensor, drawn: Mapping[str, Tensor]) -> Tensor:
        scale = min(1, clips.shape[2] / self.SIDE)
        return blur_squares(clips, scale * drawn["sigma"], math.ceil(3 * scale * self.WIDEST))


def augmentation_of(cfg: VideoConfig) -> "Augmentation":
    colors = {
        "jitter": Jitter(cfg.color_jitter),
        "grey": Grey(cfg.grey),
        "blur": Blur(cfg.blur),
    }
    if isinstance(cfg, Config):
        return Augmentation(cfg.flip, cfg.reverse, colors, cfg.clip_gap, cfg.separate_crops)
    return Augmentation(cfg.flip, cfg.reverse, colors)


@dataclass(frozen=True)
class Augmentation:
    """The chance of each change, and how the clips of one video lie to each other."""

    flip: float
    reverse: float
    colors: Mapping[str, ColorChange]
    """They are drawn and applied in this order."""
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

    def draw_colors(self, clips: int, rng: np.random.Generator) -> dict[str, dict[str, np.ndarray]]:
        """For each change that has a chance, its amounts: float32, with a row for each clip."""
        rows = [{name: each.draw(rng) for name, each in self.colors.items()} for _ in range(clips)]
        return {
            name: {key: np.array([row[name][key] for row in rows], np.float32) for key in amounts}
            for name, amounts in rows[0].items()
            if self.colors[name].chance
        }

    def recolor(self, clips: Tensor, drawn: Mapping[str, Mapping[str, Tensor]]) -> Tensor:
        """uint8 (video, clip, T, S, S, 3) and their `draw_colors`, to floats from 0 to 255."""
        pixels = clips.flatten(0, 1).float()
        for name, amounts in drawn.items():
            of_each_clip = {key: amount.flatten(0, 1) for key, amount in amounts.items()}
            pixels = self.colors[name].apply(pixels, of_each_clip)
        return pixels.view(clips.shape)

    def recolor_batch(self, batch: dict[str, list[Any]]) -> dict[str, list[Tensor]]:
        """On the device, for a batch of `TrainingClips`. Only RGB has colours."""
        if "rgb" not in batch:
            return batch
        return batch | {"rgb": list(map(self.recolor, batch["rgb"], batch["colors"]))}


def turn_hues(images: Tensor, turns: Tensor) -> Tensor:
    """By (B,) shares of the colour circle."""
    red, green, blue = images.unbind(-1)
    most = red.maximum(green).maximum(blue)
    chroma = most - red.minimum(green).minimum(blue)
    others = torch.where(most == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(most == red, green - blue, others) / chroma.clamp_min(1e-6)
    sixths += 6 * turns.view(-1, *[1] * (sixths.ndim - 1))
    places = ((sixths + offset) % 6 for offset in (5, 3, 1))
    return torch.stack([most - chroma * k.minimum(4 - k).clamp_(0, 1) for k in places], dim=-1)


def blur_squares(images: Tensor, sigmas: Tensor, reach: int) -> Tensor:
    """Gaussian, out to `reach` pixels at most, mirrored at the borders. A sigma of 0 is none."""
    side = images.shape[-2]
    offsets, places = (
        torch.arange(*span, device=images.device) for span in ((-reach, reach + 1), (side,))
    )
    sigmas = sigmas[:, None].clamp_min(1e-3)
    taps = (-0.5 * (offsets / sigmas).square()).exp() * (offsets.abs() <= (3 * sigmas).ceil())
    sources = side - 1 - (side - 1 - (places[:, None] + offsets).abs()).abs()
    takes = (sources[..., None] == places).to(taps.dtype)
    matrices = torch.einsum("bk,iks->bis", taps / taps.sum(1, keepdim=True), takes)
    rows = torch.einsum("bih,b...hwc->b...iwc", matrices, images)
    return torch.einsum("bjw,b...iwc->b...ijc", matrices, rows).contiguous()


def draw_starts(latest: np.ndarray, gap: int, rng: np.random.Generator) -> np.ndarray:
    """For each clip a start up to its `latest`. They lie `gap` apart, if there is room."""
    order, places = rng.permutation(len(latest)), np.arange(len(latest))
    gap = (latest[order][1:] // places[1:]).min(initial=gap)
    # What is left once the gaps are taken out. A clip must leave room for all that follow it.
    slack = np.minimum.accumulate((latest[order] - gap * places)[::-1])[::-1]
    starts = (np.sort(rng.random(len(latest))) * (slack + 1)).astype(int) + gap * places
    return starts[order.argsort()]
