"""The head for millions of people: each rank holds a share of the class centres."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.distributed import all_gather, all_sum, rank, share_of, world_size
from common.shards import sharded_parameter

from .blockwise import agree_on_probe, can_go_by_hand, compare_with_others
from .heads import HeadOutput, Margin, PlainHead, initial_centres, summarise


class ShardedHead(nn.Module):
    """Gives `PlainHead`'s loss and gradients, for any margin, in a fraction of time and memory.

    Every rank compares all ranks' embeddings with its own classes. A softmax needs only two numbers
    from that for each sample: the true class's cosine, and the log-sum-exp of the other logits.
    """

    def __init__(
        self,
        classes: int,
        embedding_size: int,
        margin: Margin,
        focal_gamma: float = 0.0,
        sample_rate: float = 1.0,
        block_size: int | None = None,
        by_hand: bool | None = None,
    ) -> None:
        super().__init__()
        self.classes, self.margin, self.focal_gamma = classes, margin, focal_gamma
        self.sample_rate, self.block_size = sample_rate, block_size
        self.by_hand = can_go_by_hand(margin) if by_hand is None else by_hand
        self.shard = share_of(classes)
        self.centres = sharded_parameter(initial_centres(self.shard, embedding_size), classes)

    def forward(self, embeddings: Tensor, labels: Tensor) -> HeadOutput:
        mine = slice(rank() * len(labels), (rank() + 1) * len(labels))
        # float32 here: s times a half-precision cosine is off by a good part of a logit.
        with torch.autocast(embeddings.device.type, enabled=False):
            embeddings = all_gather(embeddings.to(self.centres.dtype))
            norms = embeddings.norm(dim=1, keepdim=True)
            directions = embeddings / norms.clamp_min(1e-12)
            centres, true_rows = self._active_centres(all_gather(labels))

            true_centres, centres = _PickRows.apply(centres, true_rows.clamp_min(0))
            true_cosine = (directions * F.normalize(true_centres)).sum(1) * (true_rows >= 0)
            true_cosine = all_sum(true_cosine).clamp(-1, 1)[:, None]
            if self.training:
                with torch.no_grad():
                    self.margin.observe(true_cosine.detach(), norms.detach())

            here = compare_with_others(
                *(self.margin, directions, centres, true_rows, true_cosine, norms),
                block_size=self.block_size,
                by_hand=self.by_hand,
            )
            others, closer = all_gather(torch.stack(here)[None])[..., mine].unbind(1)
            true_logit = self.margin.true_logit(true_cosine[mine], norms[mine])[:, 0]
            cross_entropy = F.softplus(others.logsumexp(0) - true_logit)
            return summarise(cross_entropy, closer.sum(0), self.focal_gamma)

    def classes_in_step(self, samples: int) -> int:
        """How many classes all ranks together use for a micro-batch of this many samples."""
        shards = (share_of(self.classes, each) for each in range(world_size()))
        return sum(self._sample_size(len(shard), samples) for shard in shards)

    def _sample_size(self, shard_size: int, samples: int) -> int:
        # Room for every true class, wherever they fall: counting them would wait for the GPU.
        return min(shard_size, max(math.ceil(self.sample_rate * shard_size), samples))

    def _active_centres(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """This step's centres, and each sample's row among them: -1 if another rank has it."""
        rows = labels - self.shard.start
        held = (rows >= 0) & (rows < len(self.shard))
        size = self._sample_size(len(self.shard), len(labels))
        if size == len(self.shard) or not self.training:
            return self.centres, rows.where(held, -1)

        # Partial FC: the true classes first, then a random draw of the others.
        priority = torch.rand(len(self.shard), device=labels.device)
        priority.scatter_reduce_(0, rows.where(held, 0), 2.0 * held, "amax")
        chosen = priority.topk(size, sorted=False).indices.sort().values
        centres = F.embedding(chosen, self.centres, sparse=True)
        return centres, torch.searchsorted(chosen, rows).where(held, -1)


def matches_plain_head(margin: Margin, focal_gamma: float) -> bool:
    """Whether both heads still give the same loss, gradients and state. An edit may part them."""

    def step(head: nn.Module) -> list[Tensor]:
        embeddings = torch.randn(200, 4, dtype=torch.float64).requires_grad_()
        output = head.double()(10 * embeddings, torch.randint(20, (200,)))
        wanted = [embeddings, *(p for p in head.parameters() if p.requires_grad)]
        gradients = torch.autograd.grad(output.loss, wanted, materialize_grads=True)
        return [*output, *gradients, *head.buffers()]

    return agree_on_probe(
        margin,
        lambda copy: step(PlainHead(20, 4, copy, focal_gamma)),
        lambda copy: step(ShardedHead(20, 4, copy, focal_gamma, block_size=8, by_hand=False)),
    )


class _PickRows(torch.autograd.Function):
    """`(matrix[rows], matrix)`. Plain indexing would build a second gradient of the full size."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows)
        return matrix[rows], matrix.view_as(matrix)

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor, of_matrix: Tensor) -> tuple[Tensor, None]:
        return of_matrix.index_add_(0, ctx.saved_tensors[0], of_rows), None
