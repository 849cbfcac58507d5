"""The margins of CurricularFace, ArcFace, CosFace and AdaFace, and the plain head."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.distributed import all_gather

_ROWS_PER_SEED = 4096


class Margin(nn.Module):
    """Turns cosines into logits. Subclass it in ordinary autograd code; either head takes it.

    `true_cosine` and `norms` (the embeddings' lengths) are columns, (B, 1). Rows may be any part
    of the batch and `cosines` (B, K) any block of the classes, so treat each entry on its own and
    keep batch statistics in `observe`.
    """

    def __init__(self, scale: float = 64.0, margin: float = 0.5) -> None:
        super().__init__()
        self.scale, self.margin = scale, margin

    def observe(self, true_cosine: Tensor, norms: Tensor) -> None:
        """Update buffers from all ranks' rows, without gradients, before the logits are made."""

    def true_logit(self, true_cosine: Tensor, norms: Tensor) -> Tensor:
        return self.scale * true_cosine

    def other_logits(self, cosines: Tensor, true_cosine: Tensor, norms: Tensor) -> Tensor:
        return self.scale * cosines


class CosFace(Margin):
    def __init__(self, scale: float = 64.0, margin: float = 0.35) -> None:
        super().__init__(scale, margin)

    def true_logit(self, true_cosine: Tensor, norms: Tensor) -> Tensor:
        return self.scale * (true_cosine - self.margin)


class ArcFace(Margin):
    def __init__(self, scale: float = 64.0, margin: float = 0.5, easy_margin: bool = False) -> None:
        super().__init__(scale, margin)
        self.easy_margin = easy_margin

    def add_angle(self, cosine: Tensor) -> Tensor:
        """cos(θ + m)."""
        # The floor keeps the root's gradient finite at a cosine of ±1.
        sine = (1 - cosine.square()).clamp_min(1e-12).sqrt()
        return cosine * math.cos(self.margin) - sine * math.sin(self.margin)

    def true_logit(self, true_cosine: Tensor, norms: Tensor) -> Tensor:
        if self.easy_margin:
            limit, beyond = 0.0, true_cosine
        else:  # past θ = π − m, cos(θ + m) would rise again
            limit = math.cos(math.pi - self.margin)
            beyond = true_cosine - self.margin * math.sin(self.margin)
        return self.scale * torch.where(true_cosine > limit, self.add_angle(true_cosine), beyond)


class CurricularFace(ArcFace):
    """ArcFace, with hard classes muted early in training and stressed late, as `t` grows."""

    t: Tensor

    def __init__(self, scale: float = 64.0, margin: float = 0.5) -> None:
        super().__init__(scale, margin)
        self.register_buffer("t", torch.zeros(1))

    def observe(self, true_cosine: Tensor, norms: Tensor) -> None:
        self.t.copy_(0.01 * true_cosine.mean() + 0.99 * self.t)

    def other_logits(self, cosines: Tensor, true_cosine: Tensor, norms: Tensor) -> Tensor:
        hard = cosines > self.add_angle(true_cosine)
        return self.scale * torch.where(hard, cosines * (self.t + cosines), cosines)


class AdaFace(Margin):
    """The margin follows the image's quality, for which the embedding's length stands."""

    mean: Tensor
    std: Tensor

    def __init__(self, scale: float = 64.0, margin: float = 0.4) -> None:
        super().__init__(scale, margin)
        self.register_buffer("mean", torch.tensor(20.0))
        self.register_buffer("std", torch.tensor(100.0))

    def observe(self, true_cosine: Tensor, norms: Tensor) -> None:
        norms = norms.clamp(0.001, 100)
        self.mean.lerp_(norms.mean(), 0.01)
        self.std.lerp_(norms.std(), 0.01)

    def true_logit(self, true_cosine: Tensor, norms: Tensor) -> Tensor:
        """s · (cos(θ − m·q) − m·(1 + q)), with the quality q from −1 to 1."""
        norms = norms.detach().clamp(0.001, 100)
        quality = (0.333 * (norms - self.mean) / (self.std + 0.001)).clamp(-1, 1)
        angle = true_cosine.clamp(-1 + 1e-7, 1 - 1e-7).acos()  # its gradient is infinite at ±1
        angle = (angle - self.margin * quality).clamp(0.001, math.pi - 0.001)
        return self.scale * (angle.cos() - self.margin * (1 + quality))


MARGINS: dict[str, type[Margin]] = {
    "curricularface": CurricularFace,
    "arcface": ArcFace,
    "cosface": CosFace,
    "adaface": AdaFace,
}


class HeadOutput(NamedTuple):
    """Means over this rank's samples. The accuracies use the cosines without a margin."""

    loss: Tensor
    top1: Tensor
    top5: Tensor


class PlainHead(nn.Module):
    """The formula as the papers write it, with every class on every rank."""

    def __init__(
        self, classes: int, embedding_size: int, margin: Margin, focal_gamma: float = 0.0
    ) -> None:
        super().__init__()
        self.classes, self.margin, self.focal_gamma = classes, margin, focal_gamma
        self.centres = nn.Parameter(initial_centres(range(classes), embedding_size))

    def forward(self, embeddings: Tensor, labels: Tensor) -> HeadOutput:
        # float32 here: s times a half-precision cosine is off by a good part of a logit.
        with torch.autocast(embeddings.device.type, enabled=False):
            logits, cosines = self.logits(embeddings.to(self.centres.dtype), labels)
            cross_entropy = F.cross_entropy(logits, labels, reduction="none")
        closer = (cosines > cosines.gather(1, labels[:, None])).sum(1)
        return summarise(cross_entropy, closer, self.focal_gamma)

    def classes_in_step(self, samples: int) -> int:
        return self.classes

    def logits(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the cosines that they were made from: both (B, classes)."""
        norms = embeddings.norm(dim=1, keepdim=True)
        cosines = (F.normalize(embeddings) @ F.normalize(self.centres).T).clamp(-1, 1)
        true_cosine = cosines.gather(1, labels[:, None])
        if self.training:
            with torch.no_grad():
                self.margin.observe(all_gather(true_cosine.detach()), all_gather(norms.detach()))
        others = self.margin.other_logits(cosines, true_cosine, norms)
        true_logit = self.margin.true_logit(true_cosine, norms)
        return others.scatter(1, labels[:, None], true_logit), cosines


def summarise(cross_entropy: Tensor, closer: Tensor, focal_gamma: float) -> HeadOutput:
    """From each sample's loss, and its number of classes that are closer than the true one."""
    if focal_gamma:
        miss_probability = -torch.expm1(-cross_entropy)
        cross_entropy = miss_probability.clamp_min(1e-12) ** focal_gamma * cross_entropy
    return HeadOutput(
        cross_entropy.mean(), (closer < 1).float().mean(), (closer < 5).float().mean()
    )


def initial_centres(classes: range, embedding_size: int) -> Tensor:
    """N(0, 0.01²). A class starts at the same centre whichever rank holds it."""
    seed = int(torch.randint(2**31, ()))
    centres = torch.empty(len(classes), embedding_size)
    first_block = classes.start // _ROWS_PER_SEED * _ROWS_PER_SEED
    for start in range(first_block, classes.stop, _ROWS_PER_SEED):
        generator = torch.Generator().manual_seed(seed + start)
        block = 0.01 * torch.randn(_ROWS_PER_SEED, embedding_size, generator=generator)
        low, high = max(start, classes.start), min(start + _ROWS_PER_SEED, classes.stop)
        centres[low - classes.start : high - classes.start] = block[low - start : high - start]
    return centres
