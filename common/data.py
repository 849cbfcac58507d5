"""The training loader: it can start at any step, and replaces unreadable samples."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.profiler import record_function
from torch.utils.data import default_collate

from .distributed import gather_objects
from .errors import UnreadableSample, UserError
from .logs import log
from .sampler import Slot, StepSampler
from .seeds import Stream, generator
from .workers import load_in_workers, to_device

UNREADABLE_LIMIT = 0.01
_REPLACEMENT_TRIES = 20
_SMALL_ARRAY = 100_000
"""Bytes. For larger ones it matters more that torch stacks straight into shared memory."""


class Draw(NamedTuple):
    """A request for one training sample."""

    sample: int
    epoch: int
    rng: np.random.Generator
    """The only randomness that the sample's augmentation may use."""


class TrainingSet(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes with the samples or their labels, but not when the data is moved."""

    def __len__(self) -> int: ...

    def load(self, draw: Draw) -> Any:
        """One augmented sample. Raises `UnreadableSample` for a damaged or missing file."""


def collate_samples(samples: list[Any]) -> Any:
    """torch's `default_collate`. Small arrays are stacked by NumPy, in a third of the time."""
    first = samples[0]
    if type(first) is tuple:
        return [collate_samples(list(field)) for field in zip(*samples, strict=True)]
    if type(first) is np.ndarray and first.nbytes < _SMALL_ARRAY:
        return torch.from_numpy(np.stack(samples))
    return default_collate(samples)


class StepLoader:
    """Loads this rank's micro-batches for consecutive steps."""

    def __init__(
        self,
        dataset: TrainingSet,
        sampler: StepSampler,
        device: torch.device,
        workers: int | None = None,
        collate: Callable[[list[Any]], Any] = collate_samples,
    ) -> None:
        self.dataset, self.sampler, self.collate = dataset, sampler, collate
        self.device, self.workers = device, workers
        self.steps_per_epoch = sampler.steps_per_epoch
        self.unreadable: set[int] = set()
        self.unreported: dict[int, str] = {}

    def steps(self, start: int, stop: int) -> Generator[list[Any], None, None]:
        """For each step, the list of its micro-batches, on the device."""
        keys = self.sampler.micro_batches(start, stop)
        with closing(load_in_workers(self._load, keys, self.device, self.workers)) as loaded:
            for _ in range(start, stop):
                with record_function("loading, or waiting for data"):
                    batches = [self._accept(*next(loaded)) for _ in range(self.sampler.accumulate)]
                yield batches

    def report_unreadable(self) -> None:
        """Name the samples that any rank newly failed to read. Every rank must call it."""
        found = {i: why for theirs in gather_objects(self.unreported) for i, why in theirs.items()}
        self.unreported = {}
        for index, why in sorted(found.items()):
            self.unreadable.add(index)
            log.warning(f"{why} Another sample takes its place ({len(self.unreadable)} so far).")
        if found and len(self.unreadable) > UNREADABLE_LIMIT * len(self.dataset):
            raise UserError(
                f"{len(self.unreadable):,} of {len(self.dataset):,} training samples are "
                f"unreadable, which is more than {UNREADABLE_LIMIT:.0%}. "
                f"The log names them all; one is {found[min(found)]}"
            )

    def _accept(self, batch: Any, failures: dict[int, str]) -> Any:
        self.unreported |= {i: why for i, why in failures.items() if i not in self.unreadable}
        return to_device(batch, self.device)

    def _load(self, slots: list[Slot]) -> tuple[Any, dict[int, str]]:
        failures: dict[int, str] = {}
        # All generators first: between two decodings, making one takes twice as long.
        draws = [
            Draw(sample, epoch, generator(self.sampler.seed, Stream.SAMPLE, epoch, position))
            for epoch, position, sample in slots
        ]
        return self.collate([self._sample(draw, failures) for draw in draws]), failures

    def _sample(self, draw: Draw, failures: dict[int, str]) -> Any:
        for _ in range(_REPLACEMENT_TRIES):
            try:
                return self.dataset.load(draw)
            except UnreadableSample as error:
                failures[draw.sample] = why = str(error)
                draw = draw._replace(sample=int(draw.rng.integers(len(self.dataset))))
        raise UserError(f"{_REPLACEMENT_TRIES} training samples in a row are unreadable. {why}")
