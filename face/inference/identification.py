"""Scoring every pair of a set of people, and probes against a gallery. Both go block by block."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from common.distributed import gather_objects, rank, sum_in_place, world_size
from common.errors import require
from common.logs import log, progress_bar
from common.metrics import Metrics, Roc

from ..formats.faces import Faces
from ..formats.people import People
from ..metrics import Comparisons, Embedder, finest_rate

_BLOCK = 1 << 23
"""Cosines held at once."""
_LEVELS = 1 << 23
"""Cosines are counted in steps of 1 / _LEVELS, which is about float32's own precision."""


def _embed(people: People, embed: Embedder) -> tuple[Tensor, Tensor, np.ndarray]:
    """The readable faces' directions, their labels, and their positions among the set's faces."""
    _, readable = embeddings = embed(people.faces)
    arrays = embeddings.directions()[readable], people.labels[readable].astype(np.int64)
    directions, labels = (torch.from_numpy(each).to(embed.inference.device) for each in arrays)
    return directions, labels, np.flatnonzero(readable)


def _blocks(queries: Tensor, others: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """This rank's share of the queries, with their cosines to all others."""
    size = max(1, _BLOCK // len(others))
    for start in progress_bar(range(0, len(queries), size)[rank() :: world_size()], unit="block"):
        yield (rows := slice(start, start + size)), queries[rows] @ others.T


def _joined(parts: list[tuple[int, Tensor]]) -> np.ndarray:
    """All ranks' results for their blocks, in the queries' order."""
    mine = [(start, values.cpu().numpy()) for start, values in parts]
    by_start = dict(part for theirs in gather_objects(mine) for part in theirs)
    return np.concatenate([by_start[start] for start in sorted(by_start)])


def _rank_metrics(wrong_ahead: np.ndarray) -> Metrics:
    return {f"rank{top}": float((wrong_ahead < top).mean()) for top in (1, 5)}


def score_all_pairs(people: People, embed: Embedder, name: str) -> tuple[Metrics, Comparisons, Roc]:
    """The figures, each face's two worst pairs, and the curve. No list of all pairs is made."""
    directions, labels, positions = _embed(people, embed)
    has_mate = (labels.bincount()[labels] > 1).cpu().numpy()
    require(
        has_mate.any() and len(labels.unique()) > 1,
        f"{name} gives no pairs to verify. It needs two people, one of them with two photos.",
    )
    counts, parts = torch.zeros(2 * (2 * _LEVELS + 1), dtype=torch.int64, device=labels.device), []
    for rows, cosines in _blocks(directions, directions):
        same = labels[rows, None] == labels
        # Each pair is counted once, in the row of its first face. Bin 0 takes the rest.
        later = slice(rows.start, None)
        bins = (cosines[:, later] * _LEVELS).round_().clamp_(1 - _LEVELS, _LEVELS).int()
        bins = bins.add_(_LEVELS).mul_(2).add_(same[:, later]).triu_(1).flatten()
        counts.index_add_(0, bins, counts.new_ones(1).expand(len(bins)))

        wrong = cosines.masked_fill(same, -2)
        same.diagonal(rows.start).fill_(False)
        best_mate = cosines.masked_fill(~same, -3).amax(1, keepdim=True)
        ahead = (wrong >= best_mate).sum(1)  # a tie counts against the query
        worst = (*cosines.masked_fill_(~same, 2).min(1), *wrong.max(1))
        parts.append((rows.start, torch.stack([each.double() for each in (ahead, *worst)], 1)))
    ahead, least, mate, most, stranger = _joined(parts).T

    table = sum_in_place(counts.cpu()).numpy().reshape(-1, 2)[:0:-1]  # from the highest cosine down
    used = np.flatnonzero(table.any(1))
    false, true = (np.append(0, np.cumsum(table[used, kind])) for kind in (0, 1))
    del counts, table
    roc, pairs = Roc(false / false[-1], true / true[-1]), int(false[-1] + true[-1])
    metrics = {"auc": roc.auc()}
    for digits in range(finest_rate(int(false[-1])), 0, -1):
        point = np.searchsorted(false, false[-1] // 10**digits, "right") - 1
        metrics[f"tar_at_far_1e-{digits}"] = float(roc.true_rate[point])
        metrics[f"threshold_at_far_1e-{digits}"] = 2 * float(used[point]) / _LEVELS
    metrics |= _rank_metrics(ahead[has_mate]) | {"count": pairs, "queries": int(has_mate.sum())}
    if skipped := len(people.labels) - len(labels):
        metrics["skipped_images"] = skipped

    own = np.arange(len(labels))
    shown = np.concatenate([np.stack([own, mate], 1)[has_mate], np.stack([own, stranger], 1)])
    shown, first = np.unique(np.sort(shown.astype(int), 1), return_index=True, axis=0)
    values = np.concatenate([least[has_mate], most])[first]
    return metrics, Comparisons(people.faces, positions[shown], first < has_mate.sum(), values), roc


class OpenSet:
    """Identification among a gallery's people, of probes who may be none of them."""

    def __init__(self, gallery: People, embed: Embedder, distractors: Faces | None = None) -> None:
        self._embed, self._people = embed, len(gallery.names)
        self._directions, self._labels, _ = _embed(gallery, embed)
        self._label_of = {gallery.names[label]: label for label in self._labels.unique().tolist()}
        self._counts: Metrics = {}
        if distractors:
            own = np.arange(len(distractors)) + self._people
            directions, labels, _ = _embed(People(distractors, own, []), embed)
            self._directions = torch.cat([self._directions, directions])
            self._labels = torch.cat([self._labels, labels])
            self._people, self._counts = self._people + len(own), {"distractors": len(labels)}

    def score(self, probes: People, name: str) -> Metrics:
        """A person scores their nearest photo. Probes are matched to them by name."""
        directions, own, _ = _embed(probes, self._embed)
        mates = own.new_tensor([self._label_of.get(person, -1) for person in probes.names])[own]
        is_known, parts = (mates >= 0).cpu().numpy(), []
        require(is_known.any(), f"Nobody in {name} is in --gallery. Give people the same names.")
        for rows, cosines in _blocks(directions, self._directions):
            scores = cosines.new_full((len(cosines), self._people), -2)
            scores.scatter_reduce_(1, self._labels.expand_as(cosines), cosines, "amax")
            ahead = (scores >= scores.gather(1, mates[rows, None].clamp_min(0))).sum(1) - 1
            parts.append((rows.start, torch.stack([ahead.double(), scores.amax(1).double()], 1)))
        ahead, best = _joined(parts).T

        metrics, strangers = _rank_metrics(ahead[is_known]), np.sort(best[~is_known])[::-1]
        for digits in range(finest_rate(len(strangers)), 0, -1):
            rejected = strangers[len(strangers) // 10**digits]
            found = (ahead == 0) & (best > rejected)
            metrics[f"tpir_at_fpir_1e-{digits}"] = float(found[is_known].mean())
            metrics[f"threshold_at_fpir_1e-{digits}"] = float(2 - 2 * rejected)
        if len(strangers) < 10:
            log.warning(
                f"{name} has {len(strangers)} photo(s) of people outside the gallery. "
                "A false positive rate needs ten or more, so only the ranks are given."
            )
        metrics |= {"count": len(best), "strangers": len(strangers), **self._counts}
        skipped = len(probes.labels) - len(best)
        return metrics | ({"skipped_images": skipped} if skipped else {})
