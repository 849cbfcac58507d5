"""Training data. A step's samples follow from the seed and the step, on any number of ranks."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.profiler import record_function
from torch.utils.data import Dataset, default_collate

from .distributed import gather_objects, share_of
from .doubts import anyway, doubt
from .errors import OutOfReach, UnreadableSample, UserError, name_some, require
from .files import reading
from .logs import log
from .seeds import Stream, generator, seeded_globals
from .workers import load_in_workers, to_device

Order = Callable[[np.random.Generator], np.ndarray]
"""Draws an epoch's order of sample indices."""

Slot = tuple[int, int, int]
"""The epoch, the position in it, and the index of the sample that stands there."""


def check_batch_size(batch_size: int, ranks: int, accumulate: int) -> None:
    parts = ranks * accumulate
    if batch_size % parts:
        below = batch_size // parts * parts
        nearest = " or ".join(str(size) for size in (below, below + parts) if size)
        raise UserError(
            f"--batch-size {batch_size} cannot be shared by {ranks} rank(s) × {accumulate} "
            f"micro-batch(es). Use a multiple of {parts}, such as {nearest}."
        )


class StepSampler:
    """Cuts each epoch's order into steps, a step into micro-batches, and those among the ranks.

    An epoch drops its remainder. A set smaller than one batch is repeated to fill it.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        *,
        seed: int = 0,
        accumulate: int = 1,
        rank: int = 0,
        ranks: int = 1,
        order: Order | None = None,
    ) -> None:
        check_batch_size(batch_size, ranks, accumulate)
        self.size, self.batch_size, self.seed = size, batch_size, seed
        self.accumulate, self.rank, self.ranks = accumulate, rank, ranks
        self.order = order
        self.steps_per_epoch = max(1, size // batch_size)

    def micro_batches(self, start: int, stop: int) -> Iterator[list[Slot]]:
        """This rank's micro-batches for the steps from `start` to before `stop`."""
        layout = np.arange(self.batch_size).reshape(self.accumulate, self.ranks, -1)[:, self.rank]
        for step in range(start, stop):
            epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
            if step == start or step_in_epoch == 0:
                order = self._epoch_order(epoch)
            for positions in (layout + step_in_epoch * self.batch_size).tolist():
                yield [(epoch, at, int(order[at % len(order)])) for at in positions]

    def _epoch_order(self, epoch: int) -> np.ndarray:
        rng = generator(self.seed, Stream.ORDER, epoch)
        return self.order(rng) if self.order else rng.permutation(self.size)


UNREADABLE_LIMIT = 0.01
_REPLACEMENT_TRIES = 20
_PAUSES = (0.2, 2, 8)
"""Seconds before a file that was out of reach is tried again."""
_STEPS_AHEAD = 2
"""So long do the ranks need to hear of one's failure, and to save before its missing step."""
_SMALL_ARRAY = 100_000
"""Bytes. For larger ones it matters more that torch stacks straight into shared memory."""


class Draw(NamedTuple):
    """A request for one training sample."""

    sample: int
    epoch: int
    rng: np.random.Generator
    """For the augmentation. Unlike the global generators, it ignores how a batch is shared out."""
    step: int = 0
    """For a curriculum."""


class TrainingSet(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes with the samples or their labels, but not when the data is moved."""

    def __len__(self) -> int: ...

    def load(self, draw: Draw) -> Any:
        """One augmented sample. Raises `UnreadableSample` for a damaged or missing file."""


class _Adapted:
    def __init__(self, dataset: Any, is_indexed: bool) -> None:
        self.dataset, self._is_indexed = dataset, is_indexed
        self.fingerprint = getattr(dataset, "fingerprint", f"{len(dataset):,} samples")

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, draw: Draw) -> Any:
        return self.dataset[draw.sample] if self._is_indexed else self.dataset.load(draw)


def as_training_set(dataset: Any) -> TrainingSet:
    """A `TrainingSet` as it is, or any of torch's data sets that has a length and an index."""
    # Every subclass of torch's Dataset has a __getitem__, which may only raise.
    is_indexed = getattr(type(dataset), "__getitem__", Dataset.__getitem__) != Dataset.__getitem__
    require(
        hasattr(dataset, "__len__") and (is_indexed or hasattr(dataset, "load")),
        f"run.loader cannot start a {type(dataset).__name__} at any step, as resuming needs. "
        "Give it a data set with __len__ and __getitem__, and not a DataLoader or a stream.",
    )
    require(len(dataset), f"run.loader was given an empty {type(dataset).__name__}. Check --data.")
    is_ours = hasattr(dataset, "load") and hasattr(dataset, "fingerprint")
    return dataset if is_ours else _Adapted(dataset, is_indexed)


def collate_samples(samples: list[Any]) -> Any:
    """torch's `default_collate`. Small arrays are stacked by NumPy, in a third of the time."""
    first = samples[0]
    if type(first) is tuple:
        return [collate_samples(list(field)) for field in zip(*samples, strict=True)]
    if type(first) is np.ndarray and first.nbytes < _SMALL_ARRAY:
        return torch.from_numpy(np.array(samples, order="C"))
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
        unreadable: Iterable[int] = (),
    ) -> None:
        self.dataset, self.sampler, self.collate = dataset, sampler, collate
        self.device, self.workers = device, workers
        self.steps_per_epoch = sampler.steps_per_epoch
        self.unreadable = set(unreadable)
        self.unreported: dict[int, str] = {}
        self.failure: Exception | None = None
        """Why one of the next steps cannot be loaded. It is raised when that step is asked for."""

    def steps(self, start: int, stop: int) -> Generator[list[Any], None, None]:
        """For each step, the list of its micro-batches, on the device."""
        keys = self.sampler.micro_batches(start, stop)
        with closing(load_in_workers(self._load, keys, self.device, self.workers)) as loaded:
            self.failure, ready = None, deque[list[Any]]()
            held = 1 if self.sampler.ranks == 1 else 1 + _STEPS_AHEAD
            for step in range(start, stop):
                with record_function("loading, or waiting for data"):
                    while not self.failure and len(ready) < min(held, stop - step):
                        try:
                            ready.append([next(loaded) for _ in range(self.sampler.accumulate)])
                        except Exception as error:
                            self.failure = error
                    if self.failure and not ready:
                        raise self.failure
                    batches = [self._accept(*each) for each in ready.popleft()]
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
        """All of it is tried again, so that the random draws are those of a first try."""
        for pause in _PAUSES:
            with contextlib.suppress(OutOfReach):
                return self._try_to_load(slots)
            time.sleep(pause)
        return self._try_to_load(slots)

    def _try_to_load(self, slots: list[Slot]) -> tuple[Any, dict[int, str]]:
        failures: dict[int, str] = {}
        seed, (epoch, first, _) = self.sampler.seed, slots[0]
        step = epoch * self.steps_per_epoch + first // self.sampler.batch_size
        # All generators first: between two decodings, making one takes twice as long.
        draws = [
            Draw(sample, epoch, generator(seed, Stream.SAMPLE, epoch, position), step)
            for _, position, sample in slots
        ]
        # torchvision's and timm's transforms draw from the global generators.
        with seeded_globals(seed, Stream.TRANSFORMS, epoch, first), reading("A training file"):
            return self.collate([self._sample(draw, failures) for draw in draws]), failures

    def _sample(self, draw: Draw, failures: dict[int, str]) -> Any:
        for _ in range(_REPLACEMENT_TRIES):
            try:
                return self.dataset.load(draw)
            except OutOfReach:
                raise
            except UnreadableSample as error:
                failures[draw.sample] = why = str(error)
                draw = draw._replace(sample=int(draw.rng.integers(len(self.dataset))))
        raise UserError(f"{_REPLACEMENT_TRIES} training samples in a row are unreadable. {why}")


def require_every_class(
    names: Sequence[str], labels: np.ndarray, read: Callable[[int], object]
) -> None:
    """Refuse a class with no sample that `read` can open. Every rank must call it."""
    if anyway.get():
        return
    order = np.argsort(labels, kind="stable")
    bounds = np.searchsorted(labels[order], np.arange(len(names) + 1))

    def fault_of(label: int) -> str:
        fault = "It has no file to train on."
        for sample in order[bounds[label] : bounds[label + 1]]:
            try:
                read(int(sample))
                return ""
            except UnreadableSample as error:
                fault = str(error)
        return fault

    mine = {names[label]: fault for label in share_of(len(names)) if (fault := fault_of(label))}
    if faults := {name: fault for theirs in gather_objects(mine) for name, fault in theirs.items()}:
        doubt(
            f"The class(es) {name_some(list(faults))} would never be seen in training. "
            f"{next(iter(faults.values()))}"
        )


def zip_steps(
    loaders: Sequence[StepLoader], start: int, stop: int
) -> Generator[list[Any], None, None]:
    """Each step's micro-batches. With several loaders, a micro-batch is a tuple of theirs."""
    with ExitStack() as stack:
        streams = [stack.enter_context(closing(loader.steps(start, stop))) for loader in loaders]
        for batches in zip(*streams, strict=True):
            yield list(zip(*batches, strict=True)) if len(loaders) > 1 else batches[0]
