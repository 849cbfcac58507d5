"""A set's features, and how good they are: by retrieval, and without labels."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.distributed import sum_in_place
from common.inference import Inference
from common.logs import log
from common.metrics import Metrics, join_sets, nearest_rows

from .dataset import EvaluationClips, Views
from .formats.catalogue import Catalogue
from .goca import SwappedPrediction
from .model import ClusterNetwork, VideoNetwork
from .options import Config

RECALL_AT = (1, 5, 10, 20, 50)


class Features(NamedTuple):
    videos: Catalogue
    """Those that could be read."""
    modalities: Sequence[str]
    means: Tensor
    """(modality, video, F): the mean over a video's views."""
    ends: Tensor
    """(modality, 2, video, F): its first view and its last; or none, if they were not kept."""

    def unit(self, modality: int | None = 0) -> Tensor:
        """(video, F) of unit length. None takes the mean of the modalities."""
        if modality is None:
            return F.normalize(F.normalize(self.means, dim=2).mean(0), dim=1)
        return F.normalize(self.means[modality], dim=1)


def extract(
    model: VideoNetwork, videos: Catalogue, views: Views, inference: Inference, ends: bool = True
) -> Features:
    def of_batch(clips: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        features = torch.stack([model.features(name, clips[name]) for name in views.modalities])
        features = features.float().transpose(1, 2)
        return features.mean(1), features[:, [0, -1] if ends else []]

    batches, skipped = views.batched(inference).map(of_batch, EvaluationClips(videos, views))
    if skipped:
        videos = videos.subset(np.setdiff1d(np.arange(len(videos)), skipped))
    means, first_and_last = zip(*batches, strict=True)
    return Features(
        videos, views.modalities, torch.cat(means, dim=1), torch.cat(first_and_last, dim=2)
    )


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


class Validator:
    """Searches the training videos for each set that has their classes, and else the set itself."""

    def __init__(
        self,
        sets: Mapping[str, Catalogue],
        training: Catalogue,
        gallery_size: int,
        views: Views,
        inference: Inference,
    ) -> None:
        self._sets, self._views, self._inference = sets, views, inference
        known = set(training.classes)
        self._searching = {n for n, s in sets.items() if s.classes and known >= set(s.classes)}
        spaced = np.linspace(0, len(training) - 1, min(gallery_size, len(training)))
        self._gallery = training.subset(spaced.round().astype(int))

    def __call__(self, model: ClusterNetwork, criterion: SwappedPrediction, batch: int) -> Metrics:
        gallery, device = None, self._inference.device
        if self._searching:  # training replaces its broken videos, so they must not stop it here
            lenient = dataclasses.replace(self._inference, skip_unreadable=True)
            gallery = extract(model, self._gallery, self._views, lenient, ends=False)
        results = {}
        for name, videos in self._sets.items():
            queries = extract(model, videos, self._views, self._inference)
            with torch.autocast(device.type, enabled=False):
                searched = gallery if name in self._searching else None
                metrics = score_features(model, queries, searched, device)
                loss = _loss(model, criterion, queries, batch)
            retrieval = metrics.get("recall_at_1", metrics["self_retrieval"])
            # The other recalls would crowd the log and the curves. evaluate.py has them.
            shown = {
                k: v
                for k, v in metrics.items()
                if k in Config.METRICS or not re.search(r"_at_(?!1$)", k)
            }
            results[name] = {"loss": loss, "retrieval": retrieval, **shown}
        return join_sets(results)


def _loss(
    model: ClusterNetwork, criterion: SwappedPrediction, queries: Features, batch: int
) -> float:
    """Between each video's first and last clip, in batches that mix the classes.

    Every rank brings the same rows to Sinkhorn, which is as if they were there once.
    """
    criterion = dataclasses.replace(criterion, long_clips=2)
    batches = max(1, len(queries.videos) // batch)
    embeddings = model.project_set(queries.ends.to(model.prototypes.device))
    parts = (embeddings[:, :, index::batches] for index in range(batches))
    return float(torch.stack([criterion(part @ model.prototypes.T) for part in parts]).mean())


def count_used(scores: Tensor) -> Tensor:
    """How many prototypes are nearest to some row (..., K) of some rank. All ranks must call it."""
    hits = scores.new_zeros(scores.shape[-1]).scatter_(0, scores.argmax(-1).flatten(), 1.0)
    return sum_in_place(hits).count_nonzero()


def warn_of_few_samples(batch: int, queue: int, prototypes: int) -> None:
    if batch + queue < prototypes:
        log.warning(
            f"The batch ({batch:,}) and the queue ({queue:,}) hold fewer samples than there are "
            f"prototypes ({prototypes:,}), so each sample is spread over several. "
            "For sharper assignments, raise --queue-length or lower --prototypes."
        )
