"""Comparing embeddings with the classes that are not theirs, one block of classes at a time.

Any margin goes through autograd, and each block is computed again in the backward pass. The
margins that we ship take a faster road with the derivative written out, as long as a probe finds
that it gives what `heads.py` says.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from common.distributed import alone
from common.logs import log

from .heads import CurricularFace, Margin

# A CPU wants a block to stay in its cache; a GPU wants few, large kernels.
_BLOCK_SIZES = {"cpu": 1024, "cuda": 16_384}

Reshape = Callable[[Tensor, Tensor], Tensor | None]
"""Overwrites cosines with logits / s, using two spare blocks. Returns the slope, unless it is 1."""


def compare_with_others(
    margin: Margin,
    directions: Tensor,
    centres: Tensor,
    true_rows: Tensor,
    true_cosine: Tensor,
    norms: Tensor,
    block_size: int | None = None,
    by_hand: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """For each sample, over all `centres` (K, D) but its own, which is `true_rows` (B,) or absent:
    the log-sum-exp of the logits, and the number of centres that are closer than the true one.

    `by_hand` is the answer of `can_go_by_hand`, from a caller who keeps it.
    """
    block_size = block_size or _BLOCK_SIZES[directions.device.type]
    by_hand = can_go_by_hand(margin) if by_hand is None else by_hand
    if by_hand and (written_out := _BY_HAND.get(type(margin).other_logits)):
        fixed = true_cosine.detach()
        reshape = written_out(margin, fixed)
        return _ByHand.apply(
            directions, centres, true_rows, fixed, reshape, margin.scale, block_size
        )

    def compare(block: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        cosines = (directions @ F.normalize(block).T).clamp(-1, 1)
        is_true = rows[:, None] == torch.arange(len(block), device=rows.device)
        logits = margin.other_logits(cosines, true_cosine, norms)
        # Not -inf, whose log-sum-exp has no gradient in a block of the true class alone.
        logits = logits.masked_fill(is_true, torch.finfo(logits.dtype).min)
        return logits.logsumexp(1), ((cosines > true_cosine) & ~is_true).sum(1, dtype=logits.dtype)

    results = [
        checkpoint(compare, block, true_rows - number * block_size, use_reentrant=False)
        for number, block in enumerate(centres.split(block_size))
    ]
    totals, closer = (torch.stack(each) for each in zip(*results, strict=True))
    return totals.logsumexp(0), closer.sum(0)


def can_go_by_hand(margin: Margin) -> bool:
    """Whether a derivative is written out for this margin, and still fits its `other_logits`."""
    if type(margin).other_logits not in _BY_HAND:
        return False

    def compare(margin: Margin, by_hand: bool) -> list[Tensor]:
        # Few classes in few dimensions: every cosine from -1 to 1 decides some sample's result.
        directions = F.normalize(torch.randn(400, 3, dtype=torch.float64)).requires_grad_()
        centres = torch.randn(3, 3, dtype=torch.float64).requires_grad_()
        true_cosine, norms = torch.rand(2, 400, 1, dtype=torch.float64).requires_grad_()
        true_cosine, norms = 2 * true_cosine - 1, 50 * norms
        inputs = (directions, centres, torch.randint(3, (400,)), true_cosine, norms)
        others, closer = compare_with_others(margin, *inputs, by_hand=by_hand)
        wanted = [directions, centres, true_cosine, norms]
        return [others, closer, *torch.autograd.grad(others.sum(), wanted, materialize_grads=True)]

    if agree_on_probe(margin, partial(compare, by_hand=False), partial(compare, by_hand=True)):
        return True
    log.info(
        f"{type(margin).__name__}.other_logits differs from the copy in blockwise.py, so it runs "
        "as it is written, through autograd. That is slower."
    )
    return False


def agree_on_probe(margin: Margin, *ways: Callable[[Margin], list[Tensor]]) -> bool:
    """Whether two ways give the same tensors, with the margin's state as it is and later on."""

    def results(way: Callable[[Margin], list[Tensor]], state: float | None) -> list[Tensor]:
        probed = copy.deepcopy(margin).to("cpu", torch.float64).train()
        if state is not None:
            for buffer in probed.buffers():
                buffer.fill_(state)
        torch.default_generator.manual_seed(0)
        return way(probed)

    with alone(), torch.random.fork_rng(devices=[]), torch.enable_grad():
        for state in (None, 0.2, 0.9):
            try:
                expected, actual = (results(way, state) for way in ways)
                torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7)
            except (AssertionError, RuntimeError):  # an edit may not fit the probe's sizes at all
                return False
    return True


def _unchanged(margin: Margin, true_cosine: Tensor) -> Reshape:
    return lambda cosines, spare: None


def _curricular(margin: CurricularFace, true_cosine: Tensor) -> Reshape:
    limit, t_less_one = margin.add_angle(true_cosine), margin.t - 1

    def reshape(cosines: Tensor, spare: Tensor) -> Tensor:
        # A hard class has the value cos·(t + cos) and the slope t + 2·cos. Masks are floats, since
        # arithmetic is several times as fast as `where` on a CPU.
        hard = torch.gt(cosines, limit, out=spare[0])
        hard_cosines = torch.mul(hard, cosines, out=spare[1])
        excess = torch.addcmul(hard_cosines, hard, t_less_one, out=hard)
        cosines.addcmul_(cosines, excess)
        return hard_cosines.add_(excess).add_(1)

    return reshape


# By the method, not the class: a subclass keeps the road until it overrides the method.
_BY_HAND: dict[Callable[..., Tensor], Callable[[Any, Tensor], Reshape]] = {
    Margin.other_logits: _unchanged,
    CurricularFace.other_logits: _curricular,
}


class _ByHand(torch.autograd.Function):
    """Three matrix products in all. The forward pass keeps each block's derivative, up to a factor
    for each row that is only known once all blocks and ranks have been seen.
    """

    @staticmethod
    def forward(
        ctx: Any,
        directions: Tensor,
        centres: Tensor,
        true_rows: Tensor,
        true_cosine: Tensor,
        reshape: Reshape,
        scale: float,
        block_size: int,
    ) -> tuple[Tensor, Tensor]:
        inverse_norms = centres.norm(dim=1).clamp_min(1e-12).reciprocal()
        closer = torch.zeros_like(true_cosine[:, 0])
        # Everything is allocated up front. Doing so block by block fragments the heap.
        rows, starts = len(directions), range(0, len(centres), block_size)
        storage = directions.new_empty(len(centres) * rows)
        derivatives = [part.view(rows, -1) for part in storage.split(block_size * rows)]
        scratch = directions.new_empty(2, derivatives[0].numel())
        peaks, sums = directions.new_empty(2, len(starts), rows, 1)
        for start, derivative, peak, total in zip(starts, derivatives, peaks, sums, strict=True):
            block = slice(start, start + block_size)
            spare = scratch[:, : derivative.numel()].view(2, rows, -1)
            cosines = torch.mm(directions, centres[block].T, out=derivative)
            cosines.mul_(inverse_norms[block])
            _sink_true_class(cosines, true_rows - start)
            closer += torch.gt(cosines, true_cosine, out=spare[0]).sum(1)

            slope = reshape(cosines, spare)
            torch.mul(cosines.amax(1, keepdim=True), scale, out=peak)
            # The floor changes no float32 sum, and keeps slow denormal numbers out.
            weights = torch.add(-peak, cosines, alpha=scale, out=cosines).clamp_min_(-40).exp_()
            torch.sum(weights, 1, keepdim=True, out=total)
            if slope is not None:
                weights.mul_(slope)
            weights.mul_(inverse_norms[block])

        total = (peaks + sums.log()).logsumexp(0)
        row_factors = scale * (peaks - total).exp()
        ctx.save_for_backward(directions, centres, inverse_norms, row_factors, *derivatives)
        ctx.block_size = block_size
        ctx.mark_non_differentiable(closer)
        return total[:, 0], closer

    @staticmethod
    def backward(ctx: Any, of_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        directions, centres, inverse_norms, row_factors, *derivatives = ctx.saved_tensors
        of_directions, of_centres = torch.zeros_like(directions), torch.empty_like(centres)
        for number, derivative in enumerate(derivatives):
            block = slice(number * ctx.block_size, (number + 1) * ctx.block_size)
            factor = row_factors[number] * of_total[:, None]
            of_directions.addcmul_(derivative @ centres[block], factor)
            of_block = torch.mm(derivative.T, directions * factor, out=of_centres[block])
            # Normalising a centre removes the part of its gradient that lies along it.
            along = torch.linalg.vecdot(of_block, centres[block]) * inverse_norms[block].square()
            of_block.addcmul_(centres[block], along[:, None], value=-1)
        return of_directions, of_centres, None, None, None, None, None


def _sink_true_class(cosines: Tensor, columns: Tensor) -> None:
    """Push each row's true class, if it is in this block, far below every real cosine."""
    nearest = columns.clamp(0, cosines.shape[1] - 1)
    drop = (nearest == columns).to(cosines.dtype).mul_(-1000)
    cosines.scatter_add_(1, nearest[:, None], drop[:, None])
