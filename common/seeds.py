"""Randomness as a function of position in the run, so that no generator state needs saving."""

import contextlib
import enum
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


class Stream(enum.IntEnum):
    """Keeps the uses of one seed apart. The numbers decide every run: never change them."""

    WEIGHTS = 0
    ORDER = 1
    SAMPLE = 2
    STEP = 3
    SPLIT = 4
    LOADER = 5
    TRANSFORMS = 6


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    entropy: Any = (seed, 0, 0, 0, stream, *position)
    if max(entropy) < 2**32:  # the words that the line below would assemble, in half the time
        return np.random.Generator(np.random.PCG64(np.array(entropy, np.uint32)))
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), *position)))


def seed_globals(seed: int, stream: Stream, *position: int) -> None:
    """Seed the global generators of torch, NumPy and Python."""
    value = _seed_host(seed, stream, *position)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)


@contextlib.contextmanager
def seeded_globals(seed: int, stream: Stream, *position: int) -> Iterator[None]:
    """The host's global generators are seeded inside, and afterwards go on where they were."""
    before = torch.get_rng_state(), np.random.get_state(), random.getstate()
    _seed_host(seed, stream, *position)
    try:
        yield
    finally:
        torch.set_rng_state(before[0])
        np.random.set_state(before[1])
        random.setstate(before[2])


def _seed_host(seed: int, stream: Stream, *position: int) -> int:
    value = int(generator(seed, stream, *position).integers(2**63))
    # torch.manual_seed would do, but spends half a millisecond on devices that are not there.
    torch.default_generator.manual_seed(value)
    np.random.seed(value % 2**32)
    random.seed(value)
    return value


def held_out(groups: int, fraction: float, least: int = 1) -> np.ndarray:
    """A mask over groups (people, pages, videos) for validation, the same for every seed."""
    count = max(least, round(groups * fraction))
    return generator(0, Stream.SPLIT).permutation(groups) < count
