"""How good features are, with labels and without."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.results import Metrics

from .features import Features
from .networks import ClusterNetwork, VideoNetwork
from .retrieval import nearest, recalls

MODALITY_PREFIXES = ("", "flow_", "both_")


def score_features(
    model: VideoNetwork, queries: Features, gallery: Features | None, device: torch.device
) -> Metrics:
    """Unprefixed figures are the first modality's. Without a gallery, the queries are one."""
    metrics = _retrieval(queries, gallery or queries, device) if queries.videos.classes else {}
    if isinstance(model, ClusterNetwork) and (not model.averages or len(queries.means) > 1):
        stream = 0 if model.averages else model.modalities.index(queries.modalities[0])
        features = queries.means.to(device).expand(len(model.modalities), -1, -1)
        embeddings = model.project(features)[stream]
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
    for prefix, modality in zip(MODALITY_PREFIXES, modalities, strict=False):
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
