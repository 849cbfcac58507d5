"""A line's words: where along it each was read, and how surely."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np


class Word(NamedTuple):
    text: str
    confidence: float
    left: float
    right: float
    """As shares of the line's width."""


def find_words(
    text: str, places: Sequence[int], centres: Sequence[float], confidences: Sequence[float]
) -> list[Word]:
    """The words of a text in logical order, whose characters have `places` in display order.

    `centres` and `confidences` are in display order. A word reaches about a letter past its outer
    characters' centres, and never past the centre of a neighbouring character or space.
    """
    pitch = float(np.median(np.diff(centres))) if len(centres) > 1 else 1.0
    bounds, words = [0.0, *centres, 1.0], []
    for match in re.finditer(r"\S+", text):
        own = places[match.start() : match.end()]
        first, last = min(own), max(own)
        left = max(bounds[first], centres[first] - 1.5 * pitch)
        right = min(bounds[last + 2], centres[last] + pitch, 1.0)
        confidence = fmean(confidences[place] for place in own)
        words.append(Word(match[0], confidence, min(left, right), right))
    return words
