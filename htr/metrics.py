"""How far readings are from the truth."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from rapidfuzz.distance import Levenshtein

from .text.alphabet import clusters


def score_texts(truths: Sequence[str], readings: Sequence[str]) -> dict[str, float]:
    """An empty truth counts as one character long wherever a length divides."""
    pairs = list(zip(truths, readings, strict=True))
    word_edits = [Levenshtein.distance(truth.split(), reading.split()) for truth, reading in pairs]
    return {
        "cer": error_rate_of(pairs),
        "wer": sum(word_edits) / max(1, sum(len(truth.split()) for truth in truths)),
        "ned": fmean(error_rate(truth, reading) for truth, reading in pairs),
        "exact": fmean(truth == reading for truth, reading in pairs),
        "bleu": fmean(bleu(truth, reading) for truth, reading in pairs),
    }


def error_rate_of(pairs: Sequence[tuple[str, str]]) -> float:
    edits = sum(Levenshtein.distance(truth, reading) for truth, reading in pairs)
    return edits / max(1, sum(len(truth) for truth, _ in pairs))


def error_rate(truth: str, reading: str) -> float:
    return Levenshtein.distance(truth, reading) / max(1, len(truth))


def bleu(truth: str, reading: str) -> float:
    """BLEU-4 on characters, with the brevity penalty and no smoothing."""
    precisions = []
    for n in range(1, 5):
        matches = (_grams(truth, n) & _grams(reading, n)).total()
        if not matches:
            return 0.0
        precisions.append(matches / (len(reading) - n + 1))
    return math.exp(min(0, 1 - len(truth) / len(reading))) * math.prod(precisions) ** 0.25


def _grams(text: str, n: int) -> Counter[str]:
    return Counter(text[start : start + n] for start in range(len(text) - n + 1))


def confusions(truths: Sequence[str], readings: Sequence[str]) -> Counter[tuple[str, str]]:
    """How often a character was read as another. "" stands for a missing or an extra one.

    A letter and its combining marks count as one.
    """
    pairs = zip(map(clusters, truths), map(clusters, readings), strict=True)
    return Counter(
        (
            "" if edit.tag == "insert" else truth[edit.src_pos],
            "" if edit.tag == "delete" else reading[edit.dest_pos],
        )
        for truth, reading in pairs
        for edit in Levenshtein.editops(truth, reading)
    )
