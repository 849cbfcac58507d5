"""A character n-gram of a plain text, and the beam search that it guides."""

import functools
import heapq
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from common.errors import require
from common.files import refuse_empty
from common.formats.text import read_text
from common.logs import log

from ..ctc import Decoded, align
from ..formats.transcripts import Spelling, clean
from ..text.alphabet import Alphabet, to_display

_CLASS_BITS, _HASH_FACTOR = 16, 0x9E3779B97F4A7C15
_MOST_CANDIDATES, _CANDIDATE_GAP = 8, 7.0

Prefix = tuple[int, ...]


class CharacterNGram:
    """Interpolated by Witten and Bell's rule. Class 0 marks a line's start or an unknown character.

    The counts lie in sorted arrays under their context's hash, which takes a tenth of the memory
    of dictionaries.
    """

    def __init__(self, text: np.ndarray, classes: int, order: int) -> None:
        self.order, self._classes, self._tables = order, classes, []
        self._uniform = np.full(classes, 1 / classes)
        padded = np.concatenate([np.zeros(order, np.uint64), text.astype(np.uint64)])
        hashes, is_counted = np.zeros(len(text), np.uint64), text > 0
        for back in range(1, order + 1):
            keys = (hashes >> _CLASS_BITS << _CLASS_BITS) | padded[order:]
            self._tables.append(np.unique(keys[is_counted], return_counts=True))
            hashes = (hashes + padded[order - back : -back] + 1) * np.uint64(_HASH_FACTOR)
        self.probabilities = functools.lru_cache(2**24 // classes)(self._probabilities)

    def _probabilities(self, context: Prefix) -> np.ndarray:
        """Of each class, after a context of fewer than `order` classes."""
        shorter = self.probabilities(context[1:]) if context else self._uniform
        hashed = 0
        for number in reversed(context):
            hashed = (hashed + number + 1) * _HASH_FACTOR % 2**64
        first = hashed >> _CLASS_BITS << _CLASS_BITS
        keys, counts = self._tables[len(context)]
        start, end = keys.searchsorted(np.array([first, first + self._classes], np.uint64))
        if start == end:
            return shorter
        weighted = shorter * (end - start)
        weighted[keys[start:end] - np.uint64(first)] += counts[start:end]
        return weighted / weighted.sum()


def read_language_model(
    path: Path, alphabet: Alphabet, spelling: Spelling, order: int
) -> CharacterNGram:
    refuse_empty(path)
    require(
        not re.search(r"(?m)^\\data\\\s+ngram \d+ *=", content := read_text(path)),
        f"--language-model {path} is an ARPA file, and not a text. Give the text that it was made "
        "from: the n-grams are counted here.",
    )
    text = to_display(spelling(clean(content, True)), alphabet.right_to_left)
    classes = np.fromiter((alphabet.class_of.get(c, 0) for c in text), np.uint16, len(text))
    characters, known = len(text) - text.count("\n"), np.count_nonzero(classes)
    require(
        known > characters / 2,
        f"--language-model {path}: the model can write only {known:,} of its {characters:,} "
        "characters. Give plain text in the script that the model reads.",
    )
    require(
        not re.search(r"(?i)\.(png|jpe?g|tiff?)$|<\?xml", text.partition("\n")[0]),
        f"--language-model {path} is a list of images or an XML file. Give the texts themselves, "
        "as from `cat lines/*.txt`.",
    )
    log.info(f"The language model has the {order}-grams of {known:,} characters.")
    return CharacterNGram(classes, alphabet.classes, order)


@dataclass(frozen=True)
class BeamSearch:
    """Finds the text with the best log P(CTC) + weight · log P(n-gram) + bonus · length."""

    model: CharacterNGram
    weight: float
    bonus: float
    width: int

    def __call__(self, logits: Tensor) -> Decoded:
        probabilities = logits.double().softmax(1)
        shares, classes = probabilities[:, 1:].topk(min(_MOST_CANDIDATES, logits.shape[1] - 1))
        is_near = shares > probabilities.amax(1, keepdim=True) * math.exp(-_CANDIDATE_GAP)
        candidates = (classes + 1).where(is_near, 0).tolist()
        # For each text so far: the mass of its paths that end in a blank, and of the others.
        beams: dict[Prefix, list[float]] = {(0,): [1.0, 0.0]}
        for row, some in zip(probabilities.tolist(), candidates, strict=True):
            beams = self._advance(beams, row, list(filter(None, some)))
        return align(logits, list(next(iter(beams))[1:]))

    def _advance(
        self, beams: dict[Prefix, list[float]], row: list[float], candidates: list[int]
    ) -> dict[Prefix, list[float]]:
        """One position further, the best first."""
        grown: dict[Prefix, list[float]] = defaultdict(lambda: [0.0, 0.0])
        gain, kept = math.exp(self.bonus), self.model.order - 1
        for prefix, (blank, letter) in beams.items():
            same = grown[prefix]
            same[0] += (blank + letter) * row[0]
            same[1] += letter * row[prefix[-1]]
            if candidates:
                expected = self.model.probabilities(prefix[-kept:] if kept else ())
            for number in candidates:
                mass = blank if number == prefix[-1] else blank + letter
                factor = row[number] * gain * expected.item(number) ** self.weight
                grown[*prefix, number][1] += mass * factor
        best = heapq.nlargest(self.width, grown.items(), key=lambda item: sum(item[1]))
        scale = sum(best[0][1]) or 1.0  # or the masses of a long line would underflow
        return {prefix: [blank / scale, letter / scale] for prefix, (blank, letter) in best}
