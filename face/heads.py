"""The margins of CurricularFace and its rivals, and the head that applies one."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .partial_fc import ClassShards

_ROWS_PER_SEED = 4096


class Margin(nn.Module):
    """Turns cosines into logits. Subclass it in ordinary autograd code.

    `true_cosine` and `norms` (the embeddings' lengths) are columns, (B, 1). Rows may be any part
    of the batch and `cosines` (B, K) any block of the classes, so treat each entry on its own and
    keep statistics and counts in `observe`.
    """

    takes_fixed_t = False
    """Whether --fixed-t applies. It arrives as the keyword `fixed_t`."""

    def __init__(self, scale: float = 64.0, margin: float = 0.5) -> None:
        super().__init__()
        self.scale, self.margin = scale, margin

    def observe(self, true_cosine: Tensor, norms: Tensor) -> None:
        """Update buffers from all ranks' rows, without gradients, before the logits are made."""

    def true_logit(self, true_cosine: Tensor, norms: Tensor) -> Tensor:
        return self.scale * true_cosine

    def other_logits(self, cosines: Tensor, true_cosine: Tensor, norms: Tensor) -> Tensor:
        return self.scale * cosines

    def loss_term(self, true_cosine: Tensor, norms: Tensor) -> Tensor | None:
        """A term for each sample, whose mean is added to the loss."""
        return None

    # The head calls these four. Override one in place of its twin above if you need the rows'
    # `labels` (B, 1), or the columns' `classes` (K,).

    def observe_by_label(self, true_cosine: Tensor, norms: Tensor, labels: Tensor) -> None:
        self.observe(true_cosine, norms)

    def true_logit_by_label(self, true_cosine: Tensor, norms: Tensor, labels: Tensor) -> Tensor:
        return self.true_logit(true_cosine, norms)

    def other_logits_by_label(
        self, cosines: Tensor, true_cosine: Tensor, norms: Tensor, labels: Tensor, classes: Tensor
    ) -> Tensor:
        return self.other_logits(cosines, true_cosine, norms)

    def loss_term_by_label(
        self, true_cosine: Tensor, norms: Tensor, labels: Tensor
    ) -> Tensor | None:
        return self.loss_term(true_cosine, norms)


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
    takes_fixed_t = True

    def __init__(
        self, scale: float = 64.0, margin: float = 0.5, fixed_t: float | None = None
    ) -> None:
        super().__init__(scale, margin)
        self.fixed_t = fixed_t
        self.register_buffer("t", torch.zeros(1))

    def observe(self, true_cosine: Tensor, norms: Tensor) -> None:
        if self.fixed_t is None:
            self.t.copy_(0.01 * true_cosine.mean() + 0.99 * self.t)
        else:
            self.t.fill_(self.fixed_t)

    def other_logits(self, cosines: Tensor, true_cosine: Tensor, norms: Tensor) -> Tensor:
        hard = cosines > self.add_angle(true_cosine)
        return self.scale * torch.where(hard, cosines * (self.t + cosines), cosines)


class MVArcSoftmax(ArcFace):
    """ArcFace, with hard classes stressed by one amount from the first step on."""

    takes_fixed_t = True

    def __init__(self, scale: float = 64.0, margin: float = 0.5, fixed_t: float = 0.2) -> None:
        super().__init__(scale, margin)
        self.t = fixed_t

    def other_logits(self, cosines: Tensor, true_cosine: Tensor, norms: Tensor) -> Tensor:
        hard = cosines > self.add_angle(true_cosine)
        return self.scale * torch.where(hard, (1 + self.t) * cosines + self.t, cosines)


class MagFace(Margin):
    """The margin grows by 0.35 with the embedding's length, which a term in the loss rewards."""

    def __init__(self, scale: float = 64.0, margin: float = 0.45) -> None:
        super().__init__(scale, margin)

    def true_logit(self, true_cosine: Tensor, norms: Tensor) -> Tensor:
        margin = self.margin + 0.35 * (norms.clamp(10, 110) - 10) / 100
        angle = true_cosine.clamp(-1 + 1e-7, 1 - 1e-7).acos() + margin
        # Past π the cosine would rise again, so it goes on falling, as its mirror image.
        return self.scale * torch.where(angle < math.pi, angle.cos(), -2 - angle.cos())

    def loss_term(self, true_cosine: Tensor, norms: Tensor) -> Tensor:
        norms = norms.clamp(10, 110)
        return 35 * (1 / norms + norms / 110**2)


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
    "mv_arc": MVArcSoftmax,
    "magface": MagFace,
}


class HeadOutput(NamedTuple):
    """Means over this rank's samples. The accuracies use the cosines without a margin."""

    loss: Tensor
    top1: Tensor
    top5: Tensor


class Head(nn.Module):
    """A softmax over the margin's logits. Its `shards` decide where and when each is computed."""

    def __init__(
        self,
        classes: int,
        embedding_size: int,
        margin: Margin,
        focal_gamma: float = 0.0,
        sharded: bool = True,
        sample_rate: float = 1.0,
        block_size: int | None = None,
        sub_centres: int = 1,
    ) -> None:
        super().__init__()
        self.classes, self.margin, self.focal_gamma = classes, margin, focal_gamma
        self.shards = ClassShards(classes, sharded, sample_rate, block_size)
        centres = initial_centres(self.shards.mine, sub_centres * embedding_size)
        # A row for each class, since rows are what is sharded and sampled: (K, D) or (K, k, D).
        self.centres = self.shards.parameter(centres.unflatten(1, (sub_centres, -1)).squeeze(1))

    def cosines(self, directions: Tensor, centres: Tensor) -> Tensor:
        """(B, K), from unit embeddings and any K classes' centres. Treat each class on its own."""
        if centres.ndim == 3:  # a person's nearest sub-centre counts
            return torch.stack([self.cosines(directions, one) for one in centres.unbind(1)]).amax(0)
        return (directions @ F.normalize(centres).T).clamp(-1, 1)

    def forward(self, embeddings: Tensor, labels: Tensor) -> HeadOutput:
        margin, shards = self.margin, self.shards
        # float32 here: s times a half-precision cosine is off by a good part of a logit.
        with torch.autocast(embeddings.device.type, enabled=False):
            embeddings = shards.gather(embeddings.to(self.centres.dtype))
            labels = shards.gather(labels.long())[:, None]
            norms = embeddings.norm(dim=1, keepdim=True)
            directions = embeddings / norms.clamp_min(1e-12)
            centres, classes = shards.sample(self.centres, labels, self.training)
            true_cosine = shards.of_true_class(self.cosines, directions, labels, centres, classes)
            if self.training:
                with torch.no_grad():
                    everyones = shards.of_all_ranks
                    margin.observe_by_label(
                        everyones(true_cosine), everyones(norms), everyones(labels)
                    )

            others, closer = self.compare(directions, true_cosine, norms, labels, centres, classes)
            true_cosine, norms, labels = [shards.own(each) for each in (true_cosine, norms, labels)]
            true_logit = margin.true_logit_by_label(true_cosine, norms, labels)
            cross_entropy = F.softplus(others - true_logit[:, 0])  # −log softmax of the true class
            loss, top1, top5 = summarise(cross_entropy, closer, self.focal_gamma)
            term = margin.loss_term_by_label(true_cosine, norms, labels)
            return HeadOutput(loss if term is None else loss + term.mean(), top1, top5)

    def compare(
        self,
        directions: Tensor,
        true_cosine: Tensor,
        norms: Tensor,
        labels: Tensor,
        centres: Tensor,
        classes: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The log-sum-exp of each sample's other logits, and how many other classes are closer."""

        def of_block(centres: Tensor, classes: Tensor) -> Tensor:
            cosines, is_other = self.cosines(directions, centres), classes != labels
            logits = self.margin.other_logits_by_label(cosines, true_cosine, norms, labels, classes)
            # Not -inf, whose log-sum-exp has no gradient in a block of the true class alone.
            others = logits.where(is_other, torch.finfo(logits.dtype).min).logsumexp(1)
            closer = ((cosines > true_cosine) & is_other).sum(1, dtype=logits.dtype)
            return torch.stack([others, closer], dim=1)

        blocks = self.shards.over_blocks(of_block, len(labels), centres, classes, self.buffers())
        return blocks[:, 0].logsumexp(1), blocks[:, 1].sum(1)

    def classes_in_step(self, samples: int) -> int:
        """How many classes all ranks together use for a micro-batch of this many samples."""
        return sum(self.shards.sample_size(shard, samples) for shard in self.shards.all)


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
