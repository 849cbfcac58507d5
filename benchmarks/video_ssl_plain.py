"""GOCA's assignment, loss, optimizer and clip loading, written the plain way."""

from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from torch import Tensor

from common.distributed import sum_in_place, world_size
from video_ssl.formats.clips import Clip, ClipShape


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


def decode(path: Path, wanted: np.ndarray, short_side: int) -> dict[int, np.ndarray]:
    """Seek to the first of these frames, stop after the last, and convert only those."""
    frames, numbers = {}, set(wanted.tolist())
    with av.open(path) as container:
        stream: Any = container.streams.video[0]
        stream.codec_context.thread_count = 1
        convert = VideoReformatter().reformat  # one for all frames, or each builds its own tables
        scale = short_side / min(stream.width, stream.height)
        size = round(scale * stream.width), round(scale * stream.height)
        ticks = 1 / (stream.average_rate * stream.time_base)
        container.seek(int(min(numbers) * ticks), stream=stream)
        for frame in container.decode(stream):
            if (number := round(frame.pts / ticks)) in numbers:
                frames[number] = convert(frame, *size, "rgb24", threads=1).to_ndarray()
            if len(frames) == len(numbers):
                break
    return frames


def cut(path: Path, clips: list[Clip], shape: ClipShape) -> list[np.ndarray]:
    """uint8 (T, S, S, 3) for each clip. Only its window is scaled."""
    frames = decode(path, np.concatenate([clip.numbers for clip in clips]), shape.short_side[1])
    sides, size, cuts = next(iter(frames.values())).shape[:2], shape.crop_size, []
    for clip in clips:
        side = round(min(sides) * size / clip.short_side)
        top, left = (round(at * (n - side)) for at, n in zip(clip.place, sides, strict=True))
        windows = (frames[n][top : top + side, left : left + side] for n in clip.numbers)
        scaled = [cv2.resize(window, (size, size)) for window in windows]
        cuts.append(np.stack([cv2.flip(each, 1) for each in scaled] if clip.flipped else scaled))
    return cuts


def cut_flow(path: Path, length: int, clips: list[Clip], shape: ClipShape) -> list[np.ndarray]:
    """Scaling and mirroring a frame do the same to its motion."""
    clips = [clip._replace(numbers=np.minimum(clip.numbers, length - 2)) for clip in clips]
    turned = []
    for clip, pixels in zip(clips, cut(path, clips, shape), strict=True):
        factors = np.array([-1 if clip.flipped else 1, 1]) * clip.short_side / shape.short_side[0]
        matrix = np.column_stack([np.eye(2, 3) * factors[:, None], 127.5 * (1 - factors)])
        turned.append(cv2.transform(np.vstack(pixels), matrix).reshape(*pixels.shape[:3], 2))  # type: ignore[call-overload]
    return turned
