"""The distance within which a gallery gives a name, so that few strangers get one."""

import numpy as np
import torch

from common.logs import log
from common.metrics import nearest_rows

from ..weights import Trained
from .gallery import Gallery

_FEWEST_PEOPLE = 5
_MOST_ASKED = 2000
_ENOUGH_ERRORS = 3
"""A rate can be counted among people of whom so many would be named wrongly."""


def settle_threshold(gallery: Gallery, rate: float, trained: Trained | None) -> float | None:
    """Each enrolled photo is a stranger to the other people, so they show how near one comes.

    It is never looser than what was measured for the `trained` model, if that applies.
    """
    of_pairs = trained and trained.threshold
    strangers = trained and getattr(trained.model, "strangers", None)
    people = np.unique(gallery.people, return_inverse=True)[1]
    count = int(people.max()) + 1
    if not (has_rate := strangers or count >= _FEWEST_PEOPLE):
        few = f"A rate of false names needs {_FEWEST_PEOPLE} people, and the gallery has {count}"
        if of_pairs is None:
            log.warning(f"{few}, so there are no verdicts. Enrol more, or pass --threshold.")
            return None
        log.info(f"{few}, so the model's threshold for pairs stands in.")
    asked = np.random.default_rng(0).permutation(len(people))[:_MOST_ASKED]
    known = torch.from_numpy(gallery.directions)

    def nearest_outside(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cosines, rows = nearest_rows(known[asked], known, 1, (groups[asked], groups))
        return cosines[:, 0].numpy(), rows[:, 0].numpy()

    cosines, rows = nearest_outside(people)
    limit = max(
        float(np.sort(cosines)[::-1][max(0, int(rate * (len(asked) + 1)) - 1)]),
        -1.0 if of_pairs is None else 1 - of_pairs / 2,
    )
    if has_rate and rate * min(count, len(asked)) < _ENOUGH_ERRORS:
        pairs = (known[asked] @ known[asked].T).numpy()[people[asked, None] != people[asked]]
        limit = max(limit, _extrapolate(pairs, count, rate / len(people), strangers))
    if has_rate:
        log.info(f"At most about {rate:.2%} of strangers get a name among these {count:,} people.")
    log.info(f"The threshold is {2 - 2 * limit:.3f}, a cosine of {limit:.3f}.")
    if count > 1:
        first, second = (gallery.files[each[cosines.argmax()]] for each in (asked, rows))
        log.info(f"The nearest of two people are {first} and {second}, at {cosines.max():.3f}.")
    if has_mate := int((np.bincount(people)[people[asked]] > 1).sum()):
        cosines, rows = nearest_outside(np.arange(len(people)))
        right = int(((cosines > limit) & (people[rows] == people[asked])).sum())
        log.info(f"Left out in turn, {right:,} of {has_mate:,} enrolled photos are named rightly.")
    return 2 - 2 * limit


def _extrapolate(
    cosines: np.ndarray, people: int, rate: float, measured: dict[float, float] | None
) -> float:
    """The cosine that pairs of two people exceed at a rate too low to be counted in these."""
    if measured and (rate >= min(measured) or people < _FEWEST_PEOPLE):
        # The photos of one studio are all more alike.
        alike = max(0, np.median(cosines) - measured[0.5]) if len(cosines) else 0
        return float(np.interp(np.log(rate), np.log([*measured]), [*measured.values()]) + alike)
    from scipy.special import stdtrit

    # Their upper half is nearly normal after Fisher's transform. Student's t allows for few people
    # and for look-alikes; its degrees of freedom were chosen on CFP.
    values = np.arctanh(cosines.clip(-0.9999, 0.9999), dtype=np.float64)
    middle = np.median(values)
    spread = np.sqrt(2 * np.mean((values - middle).clip(0) ** 2))
    return float(np.tanh(middle - spread * stdtrit(min(people - 1, 3 * people**0.5), rate)))
