"""What is wrong in a set of people: misfit images, people under two names, and test people.

Only the people's centres are held whole. The images' embeddings pass through in parts.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from common.logs import progress_bar
from common.metrics import nearest_rows

Parts = Callable[[], Iterable[Tensor]]
"""Gives all unit embeddings in order, some at a time. That of an unreadable image is zero."""
_NEIGHBOURS, _ROUNDS = 4, 4
_WHITENED_FROM = 0.1
"""A direction is damped if it holds about this share of all variance, or more."""
_CORE = 0.3
"""An image counts for its centre from this share of the best image's cosine on."""


class Pairs(NamedTuple):
    """The most alike first."""

    first: np.ndarray
    second: np.ndarray
    cosines: np.ndarray


class Fits(NamedTuple):
    """For each image. NaN where there is nothing to compare it with."""

    own: np.ndarray
    """The cosine to the centre of its person's other images."""
    other: np.ndarray
    """The cosine to the nearest other person's centre."""
    other_person: np.ndarray


class Centres:
    """Each person's mean direction, from the images that fit them."""

    def __init__(self, parts: Parts, labels: np.ndarray, people: int) -> None:
        self._parts, self._labels, self._people = parts, labels, people
        self._mean, self._whitening = _whitening(parts)
        self.readable = torch.cat([part.any(1).cpu() for part in parts()]).numpy()
        self._weights = np.ones(len(labels), np.float32)
        self.sums = self._sum_up()
        # People are compared by all their images: under two names, two looks may be the largest.
        self._means = F.normalize(self.sums)
        # Each round moves a centre towards the largest cluster among its person's images.
        for _ in range(_ROUNDS):
            cosines = [
                (x * F.normalize(self.sums[y])).sum(1).cpu() for _, x, y, _ in self._stream()
            ]
            self._weights = torch.cat(cosines).clamp_min(0).pow(3).numpy()
            self.sums = self._sum_up()
        best = self._weights[best_in_each(labels, self._weights)]
        self._weights = (self._weights >= _CORE**3 * best[labels]).astype(np.float32)
        self.sums = self._sum_up()

    def directions(self, part: Tensor) -> Tensor:
        return F.normalize((part - self._mean) @ self._whitening) * part.any(1, keepdim=True)

    def _stream(self) -> Iterable[tuple[slice, Tensor, Tensor, Tensor]]:
        """Each part's place, directions, labels, and what its images add to their centres."""
        end = 0
        for part in self._parts():
            rows, directions = slice(end, end := end + len(part)), self.directions(part)
            labels, weights = (
                torch.tensor(x[rows]).to(part.device) for x in (self._labels, self._weights)
            )
            yield rows, directions, labels.long(), directions * weights[:, None]

    def _sum_up(self) -> Tensor:
        sums = None
        for _, _, labels, added in self._stream():
            sums = added.new_zeros(self._people, added.shape[1]) if sums is None else sums
            sums.index_add_(0, labels, added)
        assert sums is not None
        return sums

    def _own_cosines(self, groups: np.ndarray) -> np.ndarray:
        cosines, group = [], torch.tensor(groups).to(self.sums.device)
        sums = torch.zeros_like(self.sums).index_add_(0, group, self.sums)
        for _, directions, labels, added in self._stream():
            rest = sums[group[labels]] - added
            is_known = (rest.norm(dim=1) > 1e-3) & directions.any(1)
            cosines.append((directions * F.normalize(rest)).sum(1).where(is_known, torch.nan).cpu())
        return torch.cat(cosines).numpy()

    def alike_people(self, least: float) -> Pairs:
        """Each person with their nearest other, and with more down to the cosine `least`."""
        own = np.arange(self._people)
        found = nearest_rows(self._means, self._means, _NEIGHBOURS, (own, own))
        cosines, others = (each.numpy() for each in found)
        first, rank = np.nonzero((cosines >= least) | (np.arange(cosines.shape[1]) == 0))
        pairs = np.sort(np.stack([first, others[first, rank]]), axis=0)
        pairs, once = np.unique(pairs, return_index=True, axis=1)
        return _ranked(pairs[0], pairs[1], cosines[first, rank][once])

    def nearest_among(self, directions: Tensor, labels: np.ndarray) -> Pairs:
        """Each person with their nearest person of another set."""
        theirs = directions.new_zeros(int(labels.max()) + 1, directions.shape[1])
        theirs.index_add_(0, torch.tensor(labels).to(theirs.device), self.directions(directions))
        cosines, others = nearest_rows(self._means, F.normalize(theirs), 1)
        return _ranked(np.arange(self._people), others[:, 0].numpy(), cosines[:, 0].numpy())

    def fits(self, groups: np.ndarray) -> Fits:
        """`groups` numbers the people: those who share a number are one, and no rivals."""
        own, centres = self._own_cosines(groups), F.normalize(self.sums)
        other, who = np.full_like(own, np.nan), np.full(len(own), -1, np.int32)
        # The better half is spared the search: a set with more wrong than that has no centres.
        doubtful = own <= (np.nanmedian(own) if np.isfinite(own).any() else 0)
        for rows, directions, _, _ in progress_bar(self._stream(), unit="part"):
            some = np.flatnonzero(doubtful[rows])
            at = rows.start + some
            if len(some) and len(np.unique(groups)) > 1:
                found = nearest_rows(
                    directions[some], centres, 1, (groups[self._labels[at]], groups)
                )
                other[at], who[at] = (each[:, 0].numpy() for each in found)
        return Fits(own, other, who)


def _whitening(parts: Parts) -> tuple[Tensor, Tensor]:
    """A weak model crowds all faces into a few directions. This damps those, and no others."""
    count: Any = 0
    total: Any = 0
    products: Any = 0
    for part in parts():
        count, total = count + part.any(1).sum(), total + part.sum(0).double()
        products = products + (part.T @ part).double()
    mean = total / count
    variances, axes = torch.linalg.eigh(products / count - mean.outer(mean))
    floor = (_WHITENED_FROM * variances.sum()).clamp_min(1e-9)
    return mean.float(), (axes / (variances.clamp_min(0) + floor).sqrt()).float()


def group_people(pairs: Pairs, least: float, people: int) -> np.ndarray:
    """A number for each person, shared by those whom pairs of at least that cosine link."""
    same = pairs.cosines >= least
    links = coo_array((same[same], (pairs.first[same], pairs.second[same])), (people, people))
    return connected_components(links, directed=False)[1]


def best_in_each(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For the groups 0, 1, 2 and so on, the position of the first highest score."""
    order = np.lexsort((-scores, groups))
    return order[np.flatnonzero(np.diff(groups[order], prepend=-1))]


def _ranked(first: np.ndarray, second: np.ndarray, cosines: np.ndarray) -> Pairs:
    order = np.argsort(-cosines, kind="stable")
    return Pairs(first[order], second[order], cosines[order])
