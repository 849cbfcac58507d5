"""The work of evaluate.py: which videos are searched, and every figure of one set."""

from dataclasses import dataclass
from pathlib import Path

import torch

from common.errors import require
from common.inference import Inference
from common.logs import log
from common.results import Metrics

from .catalogue import Catalogue, refuse_shared_sources
from .features import Features, extract, views_of
from .flow import find_flow
from .metrics import classification, score_features
from .model import Trained
from .networks import Classifier
from .probe import probe_logits
from .selection import TESTING, TRAINING, Selection


@dataclass(frozen=True)
class Evaluator:
    trained: Trained
    inference: Inference
    modality: str | None
    clips: int
    crops: int
    probe_penalty: float | None
    """None for no probe."""

    def open(
        self, selection: Selection, path: Path, split: str | None, gallery_path: Path | None
    ) -> tuple[Catalogue, Catalogue | None]:
        """The videos to score and those to search, checked before any is read."""
        videos, gallery = selection.open(path, split, TESTING), None
        wants_gallery = videos.classes and (
            self.probe_penalty is not None or not self.trained.classes
        )
        if gallery_path or (wants_gallery and selection.has_training_part(path)):
            gallery = selection.open(gallery_path or path, None, TRAINING)
            gallery.labels_among(gallery.classes, "itself")
            videos.labels_among(gallery.classes, "the gallery")
        if self.trained.classes:
            videos.labels_among(self.trained.classes, "the model")
        if self.probe_penalty is not None:
            require(gallery, f"--probe needs labelled videos apart from {path}. Pass --gallery.")
            refuse_shared_sources(gallery or videos, videos)
        log.info(f"Scoring {videos.describe()}.")
        log.info(f"Searching {gallery.describe() if gallery else 'those of other sources'}.")

        if "flow" in self._modalities():
            if all(find_flow(each.root)[0] for each in (videos, gallery or videos)):
                stored = ("pass --modality rgb", self.trained.flow)
                return videos.with_flow(*stored), gallery.with_flow(*stored) if gallery else None
            alone = self._modalities() == ("flow",)
            log.info(f"There is no stored flow, so {'it is computed' if alone else 'RGB is used'}.")
        return videos, gallery

    @torch.no_grad()
    def score(
        self, videos: Catalogue, gallery: Catalogue | None
    ) -> tuple[Metrics, Features, Features]:
        """The metrics, and the features of the videos and of what was searched."""
        model, cfg, flow, classes = self.trained
        modalities, device = (
            self._modalities()[: 2 if videos.flow_files else 1],
            self.inference.device,
        )
        views = views_of(cfg, modalities, self.clips, self.crops, flow)
        queries = extract(model, videos, views, self.inference)
        searched = extract(model, gallery, views, self.inference, ends=False) if gallery else None

        metrics: Metrics = {}
        if isinstance(model, Classifier):
            labels = queries.videos.labels_among(classes, "the model")
            metrics |= classification(model.head(queries.means[0].to(device)), labels)
        if searched and self.probe_penalty is not None:
            known = searched.videos
            logits = probe_logits(
                searched.means[0].to(device),
                torch.from_numpy(known.labels).to(device),
                len(known.classes),
                queries.means[0].to(device),
                self.probe_penalty,
            )
            probed = classification(
                logits, queries.videos.labels_among(known.classes, "the gallery")
            )
            metrics |= {f"probe_{name}": value for name, value in probed.items()}
        metrics |= score_features(model, queries, searched, device)
        if skipped := len(videos) - len(queries.videos):
            metrics["skipped"] = skipped
        return metrics, queries, searched or queries

    def _modalities(self) -> tuple[str, ...]:
        return (self.modality,) if self.modality else self.trained.model.modalities
