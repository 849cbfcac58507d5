"""Connectionist temporal classification: the loss, the room it needs, and decoding."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_CERTAIN_LEAD = 10.0


def ctc_losses(logits: Tensor, targets: Tensor, lengths: Sequence[int]) -> Tensor:
    """Each sample's −log P(target), from logits (B, T, K) and the B targets joined end to end."""
    add_up = _sum_over_paths
    if torch.compiler.is_compiling():  # it is one kernel already, and each batch has other lengths
        add_up = _uncompiled
    return add_up(logits.float().log_softmax(2).transpose(0, 1), targets, lengths)


def _sum_over_paths(log_probabilities: Tensor, targets: Tensor, lengths: Sequence[int]) -> Tensor:
    positions, samples, _ = log_probabilities.shape
    room, needed = [positions] * samples, list(lengths)  # as tensors, they would visit the device
    device = log_probabilities.device
    if torch.are_deterministic_algorithms_enabled():  # CUDA's backward pass is not repeatable
        log_probabilities, targets = log_probabilities.cpu(), targets.cpu()
    return F.ctc_loss(log_probabilities, targets, room, needed, reduction="none").to(device)  # type: ignore[arg-type]


_uncompiled = torch._disable_dynamo(_sum_over_paths)  # its first call imports the compiler


def positions_needed(text: str) -> int:
    """One for each character, and a blank between two that are the same."""
    return len(text) + sum(first == second for first, second in itertools.pairwise(text))


class Decoded(NamedTuple):
    classes: list[int]
    positions: list[int]
    """Where each character is most probable."""
    confidence: float


def decode(logits: Tensor) -> Decoded:
    """Take the best class at each position of (T, K), merge repeats, and drop the blanks.

    The confidence is the mean of the characters' probabilities; without any, the least blank's.
    """
    certainty = certainties(logits).amax(1).tolist()
    best = logits.argmax(1).tolist()
    runs = itertools.groupby(range(len(best)), key=best.__getitem__)
    peaks = [max(run, key=certainty.__getitem__) for number, run in runs if number]
    confidence = sum(certainty[peak] for peak in peaks) / len(peaks) if peaks else min(certainty)
    return Decoded([best[peak] for peak in peaks], peaks, confidence)


def certainties(logits: Tensor, bounded: bool = True) -> Tensor:
    """Probabilities (T, K) for confidences."""
    # OrigamiNet's last norm lets a class lead by K / √(K − 1) at most, on average. Without this
    # scale, a small alphabet would look unsure however well it is read.
    classes = logits.shape[1]
    scale = _CERTAIN_LEAD * math.sqrt(classes - 1) / classes if bounded else 1.0
    return (logits.float() * scale).softmax(1)


def align(logits: Tensor, classes: list[int]) -> Decoded:
    """`decode`'s result for a given text, from the likeliest path through (T, K) that spells it."""
    shares = certainties(logits).numpy()
    if not classes:
        return Decoded([], [], float(shares[:, 0].min()))
    states = np.zeros(2 * len(classes) + 1, int)  # with a blank around each character
    states[1::2] = classes
    scores = logits.float().numpy()[:, states]
    skip_cost = np.where(states[2:] != states[:-2], 0, -np.inf)
    best, came = np.full(len(states), -np.inf), np.full((3, len(states)), -np.inf)
    best[0], moves = 0, []
    for row in scores:
        came[0], came[1, 1:], came[2, 2:] = best, best[:-1], best[:-2] + skip_cost
        moves.append(came.argmax(0))
        best = came.max(0) + row
    state, spans = len(states) - 1 - int(best[-2] > best[-1]), [list[int]() for _ in states]
    for position in reversed(range(len(scores))):
        spans[state].append(position)
        state -= moves[position][state]
    peaks = [s[shares[s, k].argmax()] for s, k in zip(spans[1::2], classes, strict=True)]
    return Decoded(classes, peaks, float(shares[peaks, classes].mean()))
