"""Top-1, top-5, ReaL and each class's accuracy."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError, require
from common.formats.text import read_json
from common.inference import Inference
from common.metrics import Metrics

from .dataset import CentreCrops


def top_accuracies(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    return {"top1": hits[:, 0].float().mean(), "top5": hits.any(1).float().mean()}


class Predictions(NamedTuple):
    samples: np.ndarray
    """The images that could be read. The other fields have a row for each."""
    labels: np.ndarray
    top: np.ndarray
    """The five likeliest classes, the best first."""
    losses: np.ndarray
    skipped: int

    def metrics(self) -> Metrics:
        hits = self.top == self.labels[:, None]
        return {
            "top1": float(hits[:, 0].mean()),
            "top5": float(hits.any(1).mean()),
            "mean_class_top1": float(np.mean(list(self.class_accuracies().values()))),
            "loss": float(self.losses.mean(dtype=np.float64)),
            "count": len(self.labels),
        } | ({"skipped": self.skipped} if self.skipped else {})

    def class_accuracies(self) -> dict[int, float]:
        """The top-1 of each class that has images."""
        counts = np.bincount(self.labels)
        correct = np.bincount(self.labels, self.top[:, 0] == self.labels)
        return {int(c): float(correct[c] / counts[c]) for c in np.flatnonzero(counts)}

    def real(self, acceptable: Sequence[Sequence[int]]) -> Metrics:
        """ReaL: a prediction counts if it is in its image's list. Empty lists are left out."""
        rows = zip(self.samples, self.top[:, 0].tolist(), strict=True)
        hits = [best in acceptable[sample] for sample, best in rows if acceptable[sample]]
        require(hits, "--real has only empty lists for these images. Give another file.")
        return {"real": float(np.mean(hits)), "real_count": len(hits)}


def classify(
    network: Callable[[Tensor], Tensor],
    images: CentreCrops,
    inference: Inference,
    subset: bool = False,
) -> Predictions:
    """`network` maps uint8 pixels to logits. With `subset`, only classes with images compete."""
    present = torch.from_numpy(np.unique(images.labels)).long().to(inference.device)

    def score(batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        logits = network(batch[0]).float()
        if subset:
            logits = torch.full_like(logits, -math.inf).index_copy(1, present, logits[:, present])
        top = logits.topk(min(5, logits.shape[1])).indices
        return top, F.cross_entropy(logits, batch[1], reduction="none")

    batches, skipped = inference.map(score, images)
    top, losses = (torch.cat(each).numpy() for each in zip(*batches, strict=True))
    samples = np.delete(np.arange(len(images)), skipped)
    return Predictions(samples, images.labels[samples], top, losses, len(skipped))


def read_real_labels(path: Path, images: Sequence[Path]) -> list[list[int]]:
    """Each image's list from `real.json`, which follows the order of the files' names."""
    try:
        lists = read_json(path)
        if not all(type(row) is list and all(type(x) is int for x in row) for row in lists):
            raise ValueError("it holds something else")
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{path} is not a JSON list of lists of class numbers ({error}). Give ReaL's real.json."
        ) from None
    # ImageNet's own names give each image's place, so a part of its validation set works too.
    numbered = [re.match(r"ILSVRC2012_val_(\d{8})", image.name) for image in images]
    places = [int(match[1]) - 1 for match in numbered if match]
    if len(lists) == len(images):
        places = np.argsort(np.argsort([image.name for image in images], kind="stable")).tolist()
    require(
        len(places) == len(images) and 0 <= min(places) <= max(places) < len(lists),
        f"{path} has {len(lists):,} lists for {len(images):,} images. Give the set it belongs to.",
    )
    return [lists[place] for place in places]


def require_own_labels(path: Path, acceptable: Sequence[Sequence[int]], labels: np.ndarray) -> None:
    """The lists are tied to images by position, and to classes by number. Either may be wrong."""
    rows = zip(labels.tolist(), acceptable, strict=True)
    agree = [label in listed for label, listed in rows if listed]
    require(
        2 * sum(agree) >= len(agree),  # in ReaL, nine in ten do
        f"Only {sum(agree):,} of {len(agree):,} lists in {path} hold their image's own label, so "
        "it follows other images, or numbers the classes otherwise than the model does. Drop "
        "--real, or use a model that was trained on folders such as n01440764.",
    )
