"""The metrics of scores, which are probabilities of being fake."""

import numpy as np

from common.results import Metrics
from common.roc import Roc

RESAMPLES = 1000


def binary_metrics(scores: np.ndarray, is_fake: np.ndarray) -> Metrics:
    roc = Roc.of(scores, is_fake)
    of_truth = np.where(is_fake, scores, 1 - scores).clip(np.finfo(np.float64).eps)
    return {
        "auc": roc.auc(),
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
