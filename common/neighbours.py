"""Nearest neighbours by cosine, for a block of queries at a time."""

import numpy as np
import torch
from torch import Tensor

_MOST_QUERIES, _MOST_COSINES = 512, 1 << 26
"""In one block."""


def nearest_rows(
    queries: Tensor, known: Tensor, count: int, groups: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[Tensor, Tensor]:
    """The highest cosines (query, count) of unit rows, and their rows in `known`, on the CPU.

    `groups` number the queries and the known rows. A query's own group comes last, at −∞.
    """
    size = max(1, min(len(queries), _MOST_QUERIES, _MOST_COSINES // len(known)))
    block, found = known.new_empty(size, len(known)), []
    numbers = [torch.tensor(each).to(known.device) for each in groups or ()]
    for at, some in enumerate(queries.split(size)):
        cosines = torch.mm(some, known.T, out=block[: len(some)])
        if numbers:
            cosines.masked_fill_(numbers[0][at * size :][:size, None] == numbers[1], -torch.inf)
        found.append(cosines.topk(min(count, len(known))))
    return torch.cat([f.values for f in found]).cpu(), torch.cat([f.indices for f in found]).cpu()
