"""How good features are: by retrieval, by a linear probe, and without labels."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.metrics import Metrics, nearest_rows

from .features import Features
from .model import ClusterNetwork, VideoNetwork


def score_features(
    model: VideoNetwork, queries: Features, gallery: Features | None, device: torch.device
) -> Metrics:
    """Unprefixed figures are the first modality's. Without a gallery, the queries are one."""
    metrics = _retrieval(queries, gallery or queries, device) if queries.videos.classes else {}
    if isinstance(model, ClusterNetwork) and (not model.averages or len(queries.means) > 1):
        stream = 0 if model.averages else model.modalities.index(queries.modalities[0])
        features = queries.means.to(device).expand(len(model.modalities), -1, -1)
        embeddings = model.project_set(features)[stream]
        clusters = (embeddings @ model.prototypes.T).argmax(1).cpu().numpy()
        if queries.videos.classes:
            metrics["nmi"] = normalized_mutual_information(clusters, queries.videos.labels)
        metrics["prototypes_used"] = len(np.unique(clusters))
    return metrics | {
        "effective_rank": effective_rank(queries.unit()),
        "self_retrieval": self_retrieval(*queries.ends[0].to(device)),
        "count": len(queries.videos),
    }


def _retrieval(queries: Features, gallery: Features, device: torch.device) -> Metrics:
    labels = queries.videos.labels_among(gallery.videos.classes, "the gallery")
    sources = (queries.videos.sources(), gallery.videos.sources())
    metrics: Metrics = {}
    modalities = (0, 1, None) if len(queries.means) > 1 else (0,)
    prefixes = ("", f"{queries.modalities[-1]}_", "both_")
    for prefix, modality in zip(prefixes, modalities, strict=False):
        asked, searched = (each.unit(modality).to(device) for each in (queries, gallery))
        found = recalls(asked, labels, searched, gallery.videos.labels, sources)
        metrics |= {prefix + name: value for name, value in found.items()}
    return metrics


def self_retrieval(first: Tensor, last: Tensor) -> float:
    """How often a video's first clip finds its own last clip, among those of all videos."""
    _, rows = nearest(F.normalize(first, dim=1), F.normalize(last, dim=1), 1)
    return float((rows[:, 0] == torch.arange(len(rows))).double().mean())


def effective_rank(features: Tensor) -> float:
    """The exponential of the entropy of the singular values of (n, F), scaled to sum to 1."""
    return float(np.exp(_entropy(torch.linalg.svdvals(features.double()).numpy())))


def normalized_mutual_information(first: np.ndarray, second: np.ndarray) -> float:
    """Of two labellings: their mutual information over the mean of their entropies."""
    one, other, joint = (
        _entropy(np.unique(labels, axis=0, return_counts=True)[1])
        for labels in (first, second, np.stack([first, second], axis=1))
    )
    return max(0.0, 2 * (one + other - joint) / (one + other)) if one + other else 1.0


def classification(logits: Tensor, labels: np.ndarray) -> Metrics:
    logits, targets = logits.float().cpu(), torch.from_numpy(labels).long()
    hits = logits.topk(min(5, logits.shape[1])).indices == targets[:, None]
    return {
        "loss": float(F.cross_entropy(logits, targets)),
        "top1": float(hits[:, 0].double().mean()),
        "top5": float(hits.any(1).double().mean()),
    }


def _entropy(weights: np.ndarray) -> float:
    shares = weights[weights > 0] / weights.sum()
    return float(-(shares * np.log(shares)).sum())


RECALL_AT = (1, 5, 10, 20, 50)


def nearest(
    queries: Tensor,
    gallery: Tensor,
    count: int,
    sources: tuple[Sequence[str], Sequence[str]] | None = None,
) -> tuple[Tensor, Tensor]:
    """The cosines and gallery rows (query, count) of the nearest neighbours of unit rows.

    With the queries' and the gallery's `sources`, what shares a query's source comes last, at −∞.
    """
    if not sources or set(sources[0]).isdisjoint(sources[1]):
        return nearest_rows(queries, gallery, count)
    _, numbers = np.unique([*sources[0], *sources[1]], return_inverse=True)
    return nearest_rows(queries, gallery, count, (numbers[: len(queries)], numbers[len(queries) :]))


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


_ITERATIONS = 300


def probe_logits(
    features: Tensor, labels: Tensor, classes: int, unseen: Tensor, penalty: float = 1.0
) -> Tensor:
    """Fit standardised (n, F) by L-BFGS, and return the logits of `unseen`.

    It minimises the summed cross-entropy plus `penalty · ‖W‖² / 2`. That is convex, so there is
    no rate or seed to choose.
    """
    deviation, mean = torch.std_mean(features, dim=0, correction=0)
    deviation = deviation.where(deviation > 1e-6, 1)
    standardised = (features - mean).div_(deviation)
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(F.linear(standardised, weight, bias), labels)
        loss = loss + penalty * weight.square().sum() / (2 * len(features))
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return F.linear((unseen - mean) / deviation, weight, bias).detach()
