"""Running a network over an evaluation set: every sample exactly once, on any number of ranks."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch.utils.data import default_collate

from .distributed import gather_objects, share_of
from .errors import HOW_TO_SKIP, UnreadableSample, UserError
from .logs import log, progress_bar
from .script import share_error
from .workers import default_workers, in_threads, load_in_workers, to_device

Output = TypeVar("Output")


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Outputs(NamedTuple, Generic[Output]):
    batches: list[Output]
    """What the function returned for each batch, in the samples' order."""
    skipped: list[int]
    """The unreadable samples, which the batches lack."""


@dataclass(frozen=True)
class Inference:
    device: torch.device
    batch_size: int = 64
    workers: int | None = None
    skip_unreadable: bool = False

    @classmethod
    def of(cls, options: Any, device: torch.device) -> Self:
        """From the `InferenceOptions` of an evaluate.py or a predict.py."""
        return cls(device, options.batch_size, options.workers, options.skip_unreadable)

    @torch.no_grad()
    def map(
        self,
        function: Callable[[Any], Output],
        samples: Samples,
        collate: Callable[[list[Any]], Any] = default_collate,
    ) -> Outputs[Output]:
        """Apply `function` to every batch, and give all its results to every rank.

        Ranks share whole batches, so no sample is padded or changes its neighbours.
        """
        starts = range(0, len(samples), self.batch_size)
        mine = [
            range(starts[batch], min(starts[batch] + self.batch_size, len(samples)))
            for batch in share_of(len(starts))
        ]
        outputs, failures = [], {}
        read = _BatchReader(samples, collate)
        if default_workers(self.device) if self.workers is None else self.workers:
            loader = load_in_workers(read, mine, self.device, self.workers)
        else:
            loader = (read.join(loaded) for loaded in in_threads(read.one, mine, self.device))
        error = None
        try:
            with closing(loader):
                for batch, unreadable in progress_bar(loader, total=len(mine), unit="batch"):
                    failures.update(unreadable)
                    if failures and not self.skip_unreadable:
                        raise UnreadableSample(f"{failures[min(failures)]} {HOW_TO_SKIP}")
                    if batch is not None:
                        output = function(to_device(batch, self.device))
                        outputs.append(to_device(output, torch.device("cpu")))
        except Exception as its_own:
            error = its_own
        if error := share_error(error):  # failing together, the ranks of a run can still save
            raise error

        result: Outputs[Output] = Outputs([], [])
        for their_outputs, their_failures in gather_objects((outputs, failures)):
            result.batches.extend(their_outputs)
            result.skipped.extend(their_failures)
            for why in their_failures.values():
                log.warning(f"{why} It is skipped.")
        if not result.batches:
            raise UserError("No sample could be read. Check the files that the log names.")
        return result


def map_on_ranks(function: Callable[[Any], Output], items: Samples, unit: str) -> list[Output]:
    """Each item's result, in order, on every rank. The ranks share the work, without workers."""
    mine = [function(items[index]) for index in progress_bar(share_of(len(items)), unit=unit)]
    return [result for theirs in gather_objects(mine) for result in theirs]


def skip_or_refuse(error: UserError, skip_unreadable: bool) -> None:
    """For a sample that is read outside `Inference.map`."""
    if not skip_unreadable:
        raise UnreadableSample(f"{error} {HOW_TO_SKIP}")
    log.warning(f"{error} It is skipped.")


@dataclass(frozen=True)
class _BatchReader:
    samples: Samples
    collate: Callable[[list[Any]], Any]

    def __call__(self, indices: range) -> tuple[Any, dict[int, str]]:
        return self.join(list(map(self.one, indices)))

    def one(self, index: int) -> tuple[int, Any]:
        try:
            return index, self.samples[index]
        except UnreadableSample as error:
            return index, error

    def join(self, loaded: list[tuple[int, Any]]) -> tuple[Any, dict[int, str]]:
        failures = {index: str(each) for index, each in loaded if isinstance(each, Exception)}
        good = [each for index, each in loaded if index not in failures]
        return self.collate(good) if good else None, failures
