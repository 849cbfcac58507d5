"""GOCA's assignment, loss, optimizer and clip loading, written the plain way."""

import math
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import torchvision.transforms.v2.functional as T
from av.video.reformatter import VideoReformatter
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
            if weight.grad is not None:
                size, slope = weight.norm(), weight.grad.norm()
                rate = trust * size / (slope + decay * size + 1e-8)
                adapted = weight.grad.add(weight, alpha=decay) * rate
                weight.grad.copy_(adapted.where(size * slope > 0, weight.grad))
        return super().step(closure)


def decode_whole(path: Path) -> Tensor:
    """uint8 (T, 3, H, W)."""
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        convert = VideoReformatter().reformat  # one for all frames, or each builds its own tables
        frames = [convert(each, format="rgb24").to_ndarray() for each in container.decode(video=0)]
    return torch.from_numpy(np.stack(frames)).movedim(3, 1)


def cut(video: Tensor, clip: Clip, size: int) -> Tensor:
    """Only the window is scaled, and in uint8, as torchvision advises."""
    side = round(min(video.shape[2:]) * size / clip.short_side)
    top, left = (round(at * (n - side)) for at, n in zip(clip.place, video.shape[2:], strict=True))
    frames = T.resize(T.crop(video, top, left, side, side)[clip.numbers], [size, size])
    return T.horizontal_flip(frames) if clip.flipped else frames


def cut_flow(flow: Tensor, clip: Clip, shape: ClipShape) -> Tensor:
    """Scaling and mirroring a frame do the same to its motion."""
    clip = clip._replace(numbers=np.minimum(clip.numbers, len(flow) - 1))
    factors = torch.tensor([-1 if clip.flipped else 1, 1]) * clip.short_side / shape.short_side[0]
    motion = cut(flow, clip, shape.crop_size)[:, :2] - 127.5
    return (motion * factors[:, None, None] + 127.5).round().clamp(0, 255).byte()


def recolor(frames: Tensor, chances: Augmentation, rng: np.random.Generator) -> Tensor:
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
