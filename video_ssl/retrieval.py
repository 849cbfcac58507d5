"""Nearest neighbours by cosine, in bounded memory."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

RECALL_AT = (1, 5, 10, 20, 50)
_SCORES_AT_ONCE = 1 << 26


def nearest(
    queries: Tensor,
    gallery: Tensor,
    count: int,
    sources: tuple[Sequence[str], Sequence[str]] | None = None,
) -> tuple[Tensor, Tensor]:
    """The cosines and gallery rows (query, count) of the nearest neighbours of unit rows.

    With the queries' and the gallery's `sources`, what shares a query's source comes last, at −∞.
    """
    count, shared = min(count, len(gallery)), None
    if sources and not set(sources[0]).isdisjoint(sources[1]):
        _, numbers = np.unique([*sources[0], *sources[1]], return_inverse=True)
        shared = torch.from_numpy(numbers).to(gallery.device).split([len(queries), len(gallery)])
    rows = max(1, _SCORES_AT_ONCE // len(gallery))
    scores = gallery.new_empty(min(rows, len(queries)), len(gallery))
    found = []
    for start in range(0, len(queries), rows):
        some = queries[start : start + rows]
        cosines = torch.mm(some, gallery.T, out=scores[: len(some)])
        if shared:
            cosines.masked_fill_(shared[0][start : start + rows, None] == shared[1], -torch.inf)
        found.append(cosines.topk(count))
    return torch.cat([f.values for f in found]).cpu(), torch.cat([f.indices for f in found]).cpu()


def recalls(
    queries: Tensor,
    labels: np.ndarray,
    gallery: Tensor,
    gallery_labels: np.ndarray,
    sources: tuple[Sequence[str], Sequence[str]] | None = None,
) -> dict[str, float]:
    """The share of queries with a video of their class among their k nearest."""
    cosines, rows = nearest(queries, gallery, max(RECALL_AT), sources)
    hits = (gallery_labels[rows.numpy()] == labels[:, None]) & cosines.isfinite().numpy()
    return {f"recall_at_{k}": float(hits[:, :k].any(1).mean()) for k in RECALL_AT}
