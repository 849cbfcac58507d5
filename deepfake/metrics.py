"""Scoring videos with a network, and the metrics of those probabilities of being fake."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from common.errors import require
from common.inference import Inference
from common.metrics import Metrics, Roc

from .dataset import EvaluationFrames
from .formats.catalogue import FAKE, REAL, Catalogue
from .model import build_normalize
from .verdicts import VERDICTS, Grounds, KnownFaces, distances_from, gravest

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
    faces: np.ndarray
    """Each face's mean probability of each class. The main one of a video comes first."""
    distances: np.ndarray
    """Each face's mean distance from the known ones, or 0."""
    video_of_face: np.ndarray

    @property
    def methods(self) -> np.ndarray:
        return np.array([entry.method for entry in self.videos.entries])

    @property
    def frame_counts(self) -> np.ndarray:
        return np.bincount(self.video_of_frame)

    @property
    def video_probabilities(self) -> np.ndarray:
        """Those of the face that is least likely real."""
        order = np.lexsort((self.faces[:, 0], self.video_of_face))
        return self.faces[order[np.unique(self.video_of_face[order], return_index=True)[1]]]

    def verdicts(self, grounds: Grounds) -> np.ndarray:
        of_faces = np.array(list(map(grounds.verdict, 1 - self.faces[:, 0], self.distances)))
        starts = np.flatnonzero(np.diff(self.video_of_face)) + 1
        return np.array([gravest(own) for own in np.split(of_faces, starts)])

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

    def report(self, class_names: list[str] | None, grounds: Grounds | None, fpr: float) -> Metrics:
        """The summary and the further figures, and both for each method."""
        videos = {"videos": len(self.videos.entries), "skipped_videos": len(self.videos.absent)}
        result = self.summary() | videos | self.further(None, grounds, fpr) | self._intervals(None)
        if class_names and len(class_names) > 2 and set(self.methods) <= set(class_names):
            named = np.array(class_names)[self.video_probabilities.argmax(1)]
            result["video_method_accuracy"] = float((named == self.methods).mean())
        for method in self.videos.methods if self.videos.methods != [FAKE] else ():
            own = self.metrics(method) | self.further(method, grounds, fpr)
            result |= {f"{method}_{k}": v for k, v in (own | self._intervals(method)).items()}
        return result

    def further(self, method: str | None, grounds: Grounds | None, fpr: float) -> Metrics:
        """Each class's count, what is found at a fixed FPR, and the shares of the verdicts."""
        scores, is_fake = self.against_real("video", method)
        result: Metrics = {"real_videos": int((~is_fake).sum()), "fake_videos": int(is_fake.sum())}
        for level in ("frame", "video"):
            result[f"{level}_tpr_at_fpr"] = self.roc(level, method).true_rate_at(fpr)
        if grounds:
            result["video_tpr_at_threshold"] = float((scores[is_fake] > grounds.threshold).mean())
            result["video_fpr_at_threshold"] = float((scores[~is_fake] > grounds.threshold).mean())
            called, methods = self.verdicts(grounds), self.methods
            fakes = methods == method if method else methods != REAL
            for kind, own in ((REAL, called[methods == REAL]), (FAKE, called[fakes])):
                result |= {f"{kind}_called_{one}": float((own == one).mean()) for one in VERDICTS}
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


def score(
    model: nn.Module,
    frames: EvaluationFrames,
    inference: Inference,
    known: KnownFaces | None = None,
) -> Scored:
    """Every rank must call it, and gets the whole result."""
    normalize = build_normalize().to(inference.device)

    def look(pixels: Tensor) -> tuple[Tensor, Tensor]:
        seen = model(normalize(pixels), details=True)
        return seen.logits, torch.from_numpy(distances_from(known, seen.appearance))

    batches, skipped = inference.map(look, frames)
    logits, distances = map(torch.cat, zip(*batches, strict=True))
    rows = np.column_stack([probabilities(logits), distances])
    owners, faces = (np.delete(of, skipped) for of in (frames.video_of_frame, frames.face_of_frame))
    # Frames are scored on the main face alone: a fake's other faces may well be real.
    readable, video_of_frame = np.unique(owners[faces == 0], return_inverse=True)
    kept = np.isin(owners, readable)
    pairs, groups = np.unique(np.stack([owners, faces], 1)[kept], axis=0, return_inverse=True)
    means, video_of_face = _means(rows[kept], groups.ravel()), readable.searchsorted(pairs[:, 0])
    entries = frames.videos.entries
    lost = [entries[index] for index in np.setdiff1d(np.arange(len(entries)), readable)]
    videos = frames.videos.with_entries(
        [entries[index] for index in readable], absent=(*frames.videos.absent, *lost)
    )
    videos.require_both_classes()
    main = rows[faces == 0, :-1]
    return Scored(
        videos, main, video_of_frame, len(skipped), means[:, :-1], means[:, -1], video_of_face
    )


def know_faces(
    model: nn.Module, samples: Sequence[EvaluationFrames], inference: Inference
) -> KnownFaces:
    normalize = build_normalize().to(inference.device)
    tolerant = replace(inference, skip_unreadable=True)  # as training is

    def look(pixels: Tensor) -> Tensor:
        return model(normalize(pixels), details=True).appearance

    return KnownFaces.of(torch.cat([b for one in samples for b in tolerant.map(look, one).batches]))


def fit_grounds(known: KnownFaces, sets: Collection[Scored]) -> Grounds:
    """One for the videos of all validation sets."""
    real = [one.against_real("video", REAL)[0] for one in sets]
    return Grounds.fit(known, np.concatenate(real), [one.distances for one in sets])
