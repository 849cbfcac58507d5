"""Millions of classes: split over the ranks, sampled as in Partial FC, and taken in blocks.

Nothing here knows the formula. heads.py passes it in, as functions of any block of centres.
The optimizers at the end move only the centres that were sampled.
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.utils.checkpoint import checkpoint

from common.distributed import all_gather, all_sum, rank, share_of, world_size
from common.errors import require
from common.optimizers import FusedSGD
from common.shards import sharded_parameter

# A CPU wants a block to stay in its cache; a GPU wants few, large kernels.
_BLOCK_SIZES = {"cpu": 1024, "cuda": 16_384}
KEPT_LOGITS = {"cpu": 2**22, "cuda": 2**23}
"""So many keep their activations, of 20 bytes each. Further blocks are computed twice instead."""


class ClassShards:
    """A rank compares all ranks' samples with its own classes; unsharded, its own with all."""

    def __init__(
        self, classes: int, sharded: bool, sample_rate: float, block_size: int | None
    ) -> None:
        self.is_sharded = sharded and classes >= world_size()  # or some rank would have no class
        self.ranks = world_size() if self.is_sharded else 1
        self.all = [range(classes)]
        if self.is_sharded:
            self.all = [share_of(classes, each) for each in range(self.ranks)]
        self.mine = self.all[rank() % self.ranks]
        self.sample_rate, self.block_size = sample_rate if self.is_sharded else 1, block_size

    def parameter(self, centres: Tensor) -> nn.Parameter:
        require(
            len(centres) == len(self.mine),
            f"The head has {len(centres):,} rows of centres for {len(self.mine):,} classes. Give "
            "it one row for each class, and put sub-centres on a further axis: (classes, k, D).",
        )
        total = self.all[-1].stop
        return sharded_parameter(centres, total) if self.is_sharded else nn.Parameter(centres)

    def gather(self, rows: Tensor) -> Tensor:
        """From a rank's own samples to all that it compares with its classes."""
        return all_gather(rows) if self.is_sharded else rows

    def own(self, rows: Tensor) -> Tensor:
        """And back."""
        return rows.unflatten(0, (self.ranks, -1))[rank() % self.ranks]

    def of_all_ranks(self, rows: Tensor) -> Tensor:
        return rows.detach() if self.is_sharded else all_gather(rows.detach())

    def sample_size(self, shard: range, samples: int) -> int:
        # Room for every true class, wherever they fall: counting them would wait for the GPU.
        return min(len(shard), max(math.ceil(self.sample_rate * len(shard)), samples))

    def sample(self, centres: Tensor, labels: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        """This step's centres, and their classes: the true ones, and a random draw of others."""
        classes = torch.arange(self.mine.start, self.mine.stop, device=labels.device)
        size = self.sample_size(self.mine, len(labels))
        if size == len(self.mine) or not training:
            return centres, classes
        rows, is_here = _find(labels[:, 0], classes)
        priority = torch.rand(len(classes), device=labels.device)
        priority.scatter_reduce_(0, rows, 2.0 * is_here, "amax")
        chosen = priority.topk(size, sorted=False).indices.sort().values
        if centres.ndim == 2:  # torch.compile knows this one
            return nn.functional.embedding(chosen, centres, sparse=True), classes[chosen]
        return _SparseRows.apply(centres, chosen), classes[chosen]

    def of_true_class(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        samples: Tensor,
        labels: Tensor,
        centres: Tensor,
        classes: Tensor,
    ) -> Tensor:
        """Of `function(samples, centres)`, which is (B, K), each sample's own class: (B, 1)."""
        rows, is_here = _find(labels[:, 0], classes)
        parts = [
            function(*p).diagonal() for p in _cut(1024, samples, centres.index_select(0, rows))
        ]
        values = (torch.cat(parts) if len(parts) > 1 else parts[0]) * is_here
        return (all_sum(values) if self.is_sharded else values)[:, None]

    def over_blocks(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        samples: int,
        centres: Tensor,
        classes: Tensor,
        buffers: Iterable[Tensor],
    ) -> Tensor:
        """`function(centres, classes)`, which is (B, N), over all ranks' blocks.

        The result is (own samples, N, blocks). `buffers` are the state that the function reads.
        """
        least = min(len(each) for each in self.all)
        if len(centres) < len(self.mine):
            least = self.sample_size(range(least), samples)
        sizes = self._block_sizes(least, centres.device)  # as many on each rank
        sizes.append(len(centres) - sum(sizes))
        left, kept = len(centres), KEPT_LOGITS[centres.device.type] // samples
        repeatable, results = _repeatable(function, list(buffers)), []
        for block in _cut(sizes, centres, classes):
            if left > kept:  # the last ones are kept, since the backward pass frees those first
                results.append(checkpoint(repeatable, *block, use_reentrant=False))
            else:
                results.append(function(*block))
            left -= len(block[1])
        stacked = torch.stack(results) if len(results) > 1 else results[0][None]
        return self.own(self.gather(stacked).movedim(0, -1))

    def _block_sizes(self, classes: int, device: torch.device) -> list[int]:
        """Of all blocks but the last."""
        full = self.block_size or _BLOCK_SIZES[device.type]
        sizes: list[int] = []
        # glibc reuses a freed tensor's memory only for a smaller one.
        different = 256 if device.type == "cpu" and not self.block_size else 1
        while (classes := classes - (size := full - len(sizes) % different)) > 0:
            sizes.append(size)
        return sizes


def _cut(sizes: int | list[int], *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Their rows in parts. A single part stays whole, which spares the backward pass a copy."""
    parts = list(zip(*(each.split(sizes) for each in tensors), strict=True))
    return parts if len(parts) > 1 else [tensors]


def _find(labels: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's row among the sorted `classes`, and whether it is there."""
    rows = torch.searchsorted(classes, labels.contiguous()).clamp_max(len(classes) - 1)
    return rows, classes[rows] == labels


def _repeatable(function: Callable[..., Tensor], buffers: list[Tensor]) -> Callable[..., Tensor]:
    """A second call on a block sees the buffers as the first did, and leaves them unchanged."""
    if torch.compiler.is_compiling():  # the graph sees to that
        return function
    first_seen: dict[int, list[Tensor]] = {}

    def call(centres: Tensor, classes: Tensor) -> Tensor:
        block = int(classes.storage_offset())
        if block not in first_seen:
            first_seen[block] = [buffer.clone() for buffer in buffers]
            return function(centres, classes)
        with contextlib.ExitStack() as stack:
            for buffer, then in zip(buffers, first_seen[block], strict=True):
                stack.callback(setattr, buffer, "data", buffer.data)
                buffer.data = then
            return function(centres, classes)

    return call


class _SparseRows(torch.autograd.Function):
    """`F.embedding(rows, table, sparse=True)`, for a table with any number of axes."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = table.shape
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        rows = ctx.saved_tensors[0][None]
        return torch.sparse_coo_tensor(rows, gradient, ctx.shape, check_invariants=False), None


class _Rowwise(torch.optim.Optimizer):
    """Gives each sparse gradient to `_step_rows`, and leaves the others to the stock step."""

    _step_rows: Callable[..., None]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    gradient, parameter.grad = parameter.grad, None
                    self._step_rows(parameter, gradient._indices()[0], gradient._values(), group)
        return super().step(closure)


class RowwiseSGD(_Rowwise, FusedSGD):
    """Where a gradient is sparse, only its rows decay, gain momentum and move."""

    def _step_rows(
        self, parameter: Tensor, rows: Tensor, gradient: Tensor, group: dict[str, Any]
    ) -> None:
        """Rows may repeat, since merging them would wait for the GPU. Only the gradient adds up."""
        kept, decay, rate = group["momentum"], group["weight_decay"], group["lr"]
        momentum, weights = self.momentum_of(parameter), parameter[rows]
        velocity = momentum[rows]
        if (overflow := getattr(self, "found_inf", None)) is None:
            velocity.mul_(kept).add_(weights, alpha=decay)
        else:  # fp16: after an overflow nothing may change
            velocity = velocity.where(overflow > 0, kept * velocity + decay * weights)
            gradient, rate = gradient.masked_fill_(overflow > 0, 0), rate * (overflow == 0)
        momentum.index_copy_(0, rows, velocity).index_add_(0, rows, gradient)
        torch.index_select(momentum, 0, rows, out=velocity)
        parameter.index_copy_(0, rows, weights.sub_(velocity.mul_(rate)))


class RowwiseAdamW(_Rowwise, torch.optim.AdamW):
    """The same for AdamW. All rows share one count of steps, as in torch's SparseAdam."""

    def _step_rows(
        self, parameter: Tensor, rows: Tensor, gradient: Tensor, group: dict[str, Any]
    ) -> None:
        if not (state := self.state[parameter]):
            state["step"] = torch.zeros((), device=parameter.device)
            state.update({name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")})
        # Every repeat of a row gets their sum, and so writes the same result.
        first = torch.searchsorted(rows.sort().values, rows)
        gradient = torch.zeros_like(gradient).index_add_(0, first, gradient)[first]
        wholes = parameter, state["exp_avg"], state["exp_avg_sq"]
        weights, mean, square = parts = [whole[rows] for whole in wholes]
        adamw(
            params=[weights],
            grads=[gradient],
            exp_avgs=[mean],
            exp_avg_sqs=[square],
            max_exp_avg_sqs=[],
            state_steps=[state["step"]],
            **{name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")},
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            fused=True,
            found_inf=getattr(self, "found_inf", None),  # fp16: after an overflow nothing changes
        )
        for whole, part in zip(wholes, parts, strict=True):
            whole.index_copy_(0, rows, part)
