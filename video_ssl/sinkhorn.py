"""Assigning samples to prototypes, so that every prototype gets an equal share of the batch."""

import torch
from torch import Tensor

from common.distributed import all_gather


def assign(
    scores: Tensor,
    epsilon: float,
    prior: Tensor | None = None,
    prior_epsilon: float = 0.03,
    *,
    iterations: int = 3,
    released_sign: bool = False,
) -> Tensor:
    """Probabilities (..., n, K) for this rank's scores (..., n, K). Every rank must call it.

    The ranks' rows form one batch. Leading axes are separate problems, solved in one pass.
    `prior` holds probabilities too, whose rows sum to 1. The formula is in `log_assign`, which
    training calls.
    """
    if prior is not None:
        prior = _at_least_float32(prior)
        prior = prior.clamp_min(torch.finfo(prior.dtype).tiny).log()
    return log_assign(
        scores, epsilon, prior, prior_epsilon, iterations=iterations, released_sign=released_sign
    ).exp()


@torch.no_grad()
def log_assign(
    scores: Tensor,
    epsilon: float,
    log_prior: Tensor | None = None,
    prior_epsilon: float = 0.03,
    *,
    iterations: int = 3,
    released_sign: bool = False,
) -> Tensor:
    """`assign` in logarithms: Sinkhorn from `exp(S / ε)`, or `exp((S + ε₂ log P) / (ε + ε₂))`."""
    scores = _at_least_float32(scores)
    if log_prior is None:
        log_shares = scores / epsilon
    else:
        pull = -prior_epsilon if released_sign else prior_epsilon
        log_shares = (scores + pull * log_prior) / (epsilon + prior_epsilon)
    # The factors 1/K and 1/n are left out, as the next scaling would undo each.
    totals_of_ranks = all_gather(log_shares.logsumexp(-2, keepdim=True)[None])
    log_shares = log_shares.sub_(totals_of_ranks.logsumexp(0)).log_softmax(-1)
    # Each column now sums to 1/K or more, so the other rounds are safe without logarithms.
    shares = log_shares.softmax(-1)  # the rows sum to 1, so this is exp, and quicker on a CPU
    for _ in range(iterations - 1):
        columns = all_gather(shares.sum(-2, keepdim=True)[None]).sum(0)
        rows = shares.div_(columns).sum(-1, keepdim=True)
        shares.div_(rows)
        log_shares.sub_(columns.log()).sub_(rows.log())
    return log_shares


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
