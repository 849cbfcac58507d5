"""Watching the features during pretraining."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np
import torch

from common.inference import Inference
from common.metrics import Metrics, join_sets

from .dataset import Views
from .features import Features, extract
from .formats.catalogue import Catalogue
from .goca import SwappedPrediction
from .metrics import score_features
from .model import ClusterNetwork
from .options import Config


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
