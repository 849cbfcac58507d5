"""GOCA's assignment, loss, optimizer and clip loading, written the plain way."""

import math
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import torchvision.transforms.v2.functional as T
from torch import Tensor

from common.distributed import sum_in_place, world_size
from video_ssl.augmentation import Augmentation
from video_ssl.clips import Clip, ClipShape


def sinkhorn(start: Tensor, iterations: int = 3) -> Tensor:
    """Scale one clip's (n, K), as the paper says, with one all-reduce for each iteration."""
    samples, prototypes = len(start) * world_size(), start.shape[1]
    for _ in range(iterations):
        start = start / (prototypes * sum_in_place(start.sum(0)))
        start = start / (samples * start.sum(1, keepdim=True))
    return start * samples


def guided_targets(scores: Tensor, epsilon: float = 0.02, prior_epsilon: float = 0.03) -> Tensor:
    """For (modality, clip, n, K), in a call for each clip and modality."""
    plain = [[sinkhorn((clip / epsilon).exp()) for clip in clips] for clips in scores]
    guided = [
        sinkhorn(((clip + prior_epsilon * prior.log()) / (epsilon + prior_epsilon)).exp())
        for clips, priors in zip(scores, plain[::-1], strict=True)
        for clip, prior in zip(clips, priors, strict=True)
    ]
    return torch.stack(guided).view_as(scores)


def guided_loss(scores: Tensor, long_clips: int = 2, temperature: float = 0.1) -> Tensor:
    """For (modality, clip, n, K), with a term for each pair of a long clip and another clip."""
    terms = [
        -(target * (clip / temperature).log_softmax(1)).sum(1).mean()
        for clips, targets in zip(
            scores, guided_targets(scores[:, :long_clips].detach()), strict=True
        )
        for long, target in enumerate(targets)
        for other, clip in enumerate(clips)
        if other != long
    ]
    return torch.stack(terms).mean()


class LARC(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure: Any = None, trust: float = 0.001, decay: float = 1e-4) -> Any:
        for weight in self.param_groups[0]["params"]:
            if (
                weight.grad is not None
                and (size := weight.norm())
                and (slope := weight.grad.norm())
            ):
                weight.grad.add_(weight, alpha=decay).mul_(
                    trust * size / (slope + decay * size + 1e-8)
                )
        return super().step(closure)


def decode_whole(path: Path) -> Tensor:
    """uint8 (T, 3, H, W)."""
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return torch.from_numpy(np.stack(frames)).movedim(3, 1)


def cut_in_float(video: Tensor, clip: Clip, size: int) -> Tensor:
    frames = T.resize(video[clip.numbers].float() / 255, [clip.short_side])
    top, left = (round(at * (n - size)) for at, n in zip(clip.place, frames.shape[2:], strict=True))
    frames = T.crop(frames, top, left, size, size)
    return T.horizontal_flip(frames) if clip.flipped else frames


def cut_flow_in_float(flow: Tensor, clip: Clip, shape: ClipShape) -> Tensor:
    """Scaling and mirroring a frame do the same to its motion."""
    clip = clip._replace(numbers=np.minimum(clip.numbers, len(flow) - 1))
    factors = torch.tensor([-1 if clip.flipped else 1, 1]) * clip.short_side / shape.short_side[0]
    motion = cut_in_float(flow[:, :2], clip, shape.crop_size) - 0.5
    return (motion * factors[:, None, None] + 0.5).clamp(0, 1)


def recolor_in_float(frames: Tensor, chances: Augmentation, rng: np.random.Generator) -> Tensor:
    """It draws from `rng` as ours does, so that both make the same clip."""
    if rng.random() < chances.color_jitter:
        changes = [T.adjust_brightness, T.adjust_contrast, T.adjust_saturation, T.adjust_hue]
        for index in rng.permutation(4):
            reach = (0.4, 0.4, 0.2, 0.1)[index]
            frames = changes[index](frames, (index < 3) + rng.uniform(-reach, reach))
    if rng.random() < chances.grey:
        frames = T.rgb_to_grayscale(frames, 3)
    if rng.random() < chances.blur:
        sigma = rng.uniform(0.1, 2)
        frames = T.gaussian_blur(frames, [2 * math.ceil(3 * sigma) + 1] * 2, [sigma] * 2)
    return frames
