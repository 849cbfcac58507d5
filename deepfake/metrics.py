"""Scoring videos with a network, and the metrics of those probabilities of being fake."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from common.errors import require
from common.inference import Inference
from common.metrics import Metrics, Roc

from .dataset import EvaluationFrames
from .formats.catalogue import FAKE, REAL, Catalogue
from .model import build_normalize

RESAMPLES = 1000
FEWEST_FOR_INTERVAL = 10
"""Videos of each class. Resampling fewer makes a figure look far surer than it is."""


def binary_metrics(scores: np.ndarray, is_fake: np.ndarray) -> Metrics:
    roc = Roc.of(scores, is_fake)
    of_truth = np.where(is_fake, scores, 1 - scores).clip(np.finfo(np.float64).eps)
    return {
        "auc": roc.auc(),
        "ap": roc.average_precision(float(is_fake.mean())),
        "accuracy": float(((scores > 0.5) == is_fake).mean()),
        "eer": roc.equal_error_rate(),
        "log_loss": float(-np.log(of_truth).mean()),
    }


def intervals(scores: np.ndarray, is_fake: np.ndarray) -> Metrics:
    """95% percentile bootstrap intervals. Each class is resampled on its own, so both remain."""
    rng, classes = np.random.default_rng(0), [np.flatnonzero(is_fake), np.flatnonzero(~is_fake)]
    results = []
    for _ in range(RESAMPLES):
        drawn = np.concatenate([rng.choice(members, len(members)) for members in classes])
        results.append(binary_metrics(scores[drawn], is_fake[drawn]))
    return {
        f"{name}_{end}": float(np.quantile([result[name] for result in results], share))
        for name in results[0]
        for end, share in (("low", 0.025), ("high", 0.975))
    }


def best_threshold(scores: np.ndarray, is_fake: np.ndarray) -> float:
    """The one with the best mean of the two classes' accuracies, midway between two scores."""
    roc, falling = Roc.of(scores, is_fake), np.unique(scores)[::-1]
    if len(falling) == 1:
        return float(falling[0])
    # Point n of the curve calls the n highest scores fake. Of equals, the fewest false alarms.
    called = 1 + int((roc.true_rate - roc.false_rate)[1:-1].round(12).argmax())
    return float(falling[called - 1 : called + 1].mean())


def fit_threshold(sets: Iterable["Scored"]) -> float:
    """One for the videos of all validation sets."""
    scores, is_fake = zip(*(one.against_real("video") for one in sets), strict=True)
    return best_threshold(np.concatenate(scores), np.concatenate(is_fake))


def probabilities(logits: Tensor) -> np.ndarray:
    """B × classes, in float64: in float32 confident scores would all tie at 1."""
    result = logits.cpu().double().softmax(1).numpy()
    require(np.isfinite(result).all(), "The network's scores are NaN. Use another checkpoint.")
    return result


@dataclass(frozen=True)
class Scored:
    videos: Catalogue
    """Those with a readable frame."""
    frames: np.ndarray
    """Each frame's probability of each class."""
    video_of_frame: np.ndarray
    skipped: int
    most_suspicious: np.ndarray | None
    """Each video's probabilities by its most suspicious face, if those stand for it."""

    @property
    def methods(self) -> np.ndarray:
        return np.array([entry.method for entry in self.videos.entries])

    @property
    def frame_counts(self) -> np.ndarray:
        return np.bincount(self.video_of_frame)

    @property
    def video_probabilities(self) -> np.ndarray:
        if self.most_suspicious is not None:
            return self.most_suspicious
        return _means(self.frames, self.video_of_frame)

    def against_real(self, level: str, method: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The scores and truth of the real and of one method's (or all) videos or frames."""
        methods, classes = self.methods, self.video_probabilities
        if level == "frame":
            methods, classes = methods[self.video_of_frame], self.frames
        chosen = np.isin(methods, [REAL, method]) if method else slice(None)
        return 1 - classes[chosen, 0], methods[chosen] != REAL

    def roc(self, level: str, method: str | None = None) -> Roc:
        return Roc.of(*self.against_real(level, method))

    def metrics(self, method: str | None = None) -> Metrics:
        return {
            f"{level}_{name}": value
            for level in ("frame", "video")
            for name, value in binary_metrics(*self.against_real(level, method)).items()
        }

    def summary(self) -> Metrics:
        """What training logs."""
        metrics = self.metrics()
        counts = {"count": len(self.frames), "skipped": self.skipped}
        return metrics | {"loss": metrics["frame_log_loss"]} | counts

    def report(self, class_names: list[str] | None, threshold: float | None, fpr: float) -> Metrics:
        """The summary and the further figures, and both for each method."""
        videos = {"videos": len(self.videos.entries), "skipped_videos": len(self.videos.absent)}
        result = (
            self.summary() | videos | self.further(None, threshold, fpr) | self._intervals(None)
        )
        if class_names and len(class_names) > 2 and set(self.methods) <= set(class_names):
            named = np.array(class_names)[self.video_probabilities.argmax(1)]
            result["video_method_accuracy"] = float((named == self.methods).mean())
        for method in self.videos.methods if self.videos.methods != [FAKE] else ():
            own = self.metrics(method) | self.further(method, threshold, fpr)
            result |= {f"{method}_{k}": v for k, v in (own | self._intervals(method)).items()}
        return result

    def further(self, method: str | None, threshold: float | None, fpr: float) -> Metrics:
        """Each class's count, and what is found at a fixed FPR and at validation's threshold."""
        scores, is_fake = self.against_real("video", method)
        result: Metrics = {"real_videos": int((~is_fake).sum()), "fake_videos": int(is_fake.sum())}
        for level in ("frame", "video"):
            result[f"{level}_tpr_at_fpr"] = self.roc(level, method).true_rate_at(fpr)
        if threshold is not None:
            result["video_tpr_at_threshold"] = float((scores[is_fake] > threshold).mean())
            result["video_fpr_at_threshold"] = float((scores[~is_fake] > threshold).mean())
        return result

    def _intervals(self, method: str | None) -> Metrics:
        scores, is_fake = self.against_real("video", method)
        if min(is_fake.sum(), (~is_fake).sum()) >= FEWEST_FOR_INTERVAL:
            bounds = intervals(scores, is_fake)
        else:  # all that each figure can be
            most = dict.fromkeys(binary_metrics(scores, is_fake), 1.0)
            most["log_loss"] = float(-np.log(np.finfo(np.float64).eps))
            bounds = {f"{n}_{e}": v for n in most for e, v in (("low", 0.0), ("high", most[n]))}
        return {f"video_{name}": value for name, value in bounds.items()}


def _means(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    sums = [np.bincount(groups, column) for column in rows.T]
    return np.stack(sums, axis=1) / np.bincount(groups)[:, None]


def _by_most_suspicious_face(rows: np.ndarray, videos: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """For each video in order, the mean probabilities of the face that is least likely real."""
    owners, groups = np.unique(np.stack([videos, faces], 1), axis=0, return_inverse=True)
    means = _means(rows, groups.ravel())
    order = np.lexsort((means[:, 0], owners[:, 0]))
    return means[order[np.unique(owners[order, 0], return_index=True)[1]]]


def score(model: nn.Module, frames: EvaluationFrames, inference: Inference) -> Scored:
    """Every rank must call it, and gets the whole result."""
    normalize = build_normalize().to(inference.device)
    logits, skipped = inference.map(lambda pixels: model(normalize(pixels)), frames)
    rows = probabilities(torch.cat(logits))
    owners, faces = (np.delete(of, skipped) for of in (frames.video_of_frame, frames.face_of_frame))
    # Frames are scored on the main face alone: a fake's other faces may well be real.
    readable, video_of_frame = np.unique(owners[faces == 0], return_inverse=True)
    kept = np.isin(owners, readable)
    worst = _by_most_suspicious_face(rows[kept], owners[kept], faces[kept]) if faces.any() else None
    entries = frames.videos.entries
    lost = [entries[index] for index in np.setdiff1d(np.arange(len(entries)), readable)]
    videos = frames.videos.with_entries(
        [entries[index] for index in readable], absent=(*frames.videos.absent, *lost)
    )
    videos.require_both_classes()
    return Scored(videos, rows[faces == 0], video_of_frame, len(skipped), worst)
