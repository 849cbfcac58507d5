"""Prototypes: spreading them over the sphere, and watching how many are in use."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.distributed import sum_in_place
from common.errors import UserError, require
from common.logs import log

_SPREADING_STEPS = 200
_COLLAPSED_SHARE = 0.05


def prototype_spread_loss(prototypes: Tensor) -> Tensor:
    """Mean of 1 + cosine to each prototype's nearest neighbour; rows (K, D) are unit length."""
    with torch.no_grad():
        nearest = (prototypes @ prototypes.T).fill_diagonal_(-2).argmax(1)
    return 1 + (prototypes * prototypes.index_select(0, nearest)).sum(1).mean()


def spread(prototypes: Tensor) -> Tensor:
    """Move unit rows (K, D) apart, by projected gradient descent on `prototype_spread_loss`."""
    for step in range(_SPREADING_STEPS):
        prototypes = prototypes.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(prototype_spread_loss(prototypes), prototypes)
        rate = 0.1 * len(prototypes) * (1 - step / _SPREADING_STEPS) ** 2
        prototypes = F.normalize(prototypes - rate * gradient, dim=1)
    return prototypes.detach()


def read_prototypes(path: Path, count: int, size: int) -> Tensor:
    require(path.is_file(), f"--prototype-file: no file {path}. Check the path.")
    try:
        rows = torch.from_numpy(np.load(path, mmap_mode="r").astype(np.float32).view(np.ndarray))
    except Exception:  # a damaged header raises many kinds
        raise UserError(f"{path} is not an array of numbers. Write it with numpy.save.") from None
    require(
        rows.shape == (count, size),
        f"{path} has the shape {tuple(rows.shape)}, not ({count}, {size}). "
        "Make --prototypes and --embedding-size its rows and columns.",
    )
    lengths = rows.norm(dim=1, keepdim=True)
    require(
        lengths.isfinite().all() and lengths.all(),
        f"{path} has a row that is zero or not finite. Give each prototype a direction.",
    )
    return rows / lengths


def count_used(scores: Tensor) -> Tensor:
    """How many prototypes are nearest to some row (..., K) of some rank. All ranks must call it."""
    hits = scores.new_zeros(scores.shape[-1]).scatter_(0, scores.argmax(-1).flatten(), 1.0)
    return sum_in_place(hits).count_nonzero()


def warn_of_collapse(used: int, clips: int, prototypes: int) -> None:
    possible = min(clips, prototypes)
    if possible > 1 and used <= max(1, _COLLAPSED_SHARE * possible):
        log.warning(
            f"{clips:,} clips use only {used} of {prototypes:,} prototypes: the features may have "
            "collapsed. Try a lower --lr or --epsilon, or a larger batch."
        )


def warn_of_few_samples(batch: int, queue: int, prototypes: int) -> None:
    if batch + queue < prototypes:
        log.warning(
            f"The batch ({batch:,}) and the queue ({queue:,}) hold fewer samples than there are "
            f"prototypes ({prototypes:,}), so each sample is spread over several. "
            "For sharper assignments, raise --queue-length or lower --prototypes."
        )
