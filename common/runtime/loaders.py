"""A run's loaders: their seeds, the data that each was started on, and its unreadable samples."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch

from .. import distributed
from ..data import Order, StepLoader, StepSampler, as_training_set
from ..options import CommonConfig
from ..seeds import Stream, generator
from .checkpointer import Checkpointer


class Loaders:
    def __init__(self, cfg: CommonConfig, device: torch.device, checkpointer: Checkpointer) -> None:
        self._cfg, self._device, self._checkpointer = cfg, device, checkpointer
        self._loaders: list[StepLoader] = []

    def add(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any],
        order: Order | None,
        batch_size: int | None,
    ) -> StepLoader:
        cfg, samples, number = self._cfg, as_training_set(dataset), len(self._loaders)
        unreadable = self._checkpointer.check_data(samples.fingerprint, number)
        # Two sets of one size must not be paired row by row. Two views of one set must.
        first = self._loaders[0].dataset if number else samples
        is_first = not number or (samples is dataset and samples.fingerprint == first.fingerprint)
        own_seed = int(generator(cfg.seed, Stream.LOADER, number).integers(2**32))
        sampler = StepSampler(
            len(samples),
            batch_size or cfg.batch_size,
            seed=cfg.seed if is_first else own_seed,
            accumulate=cfg.accumulate,
            rank=distributed.rank(),
            ranks=distributed.world_size(),
            order=order,
        )
        self._loaders.append(
            StepLoader(samples, sampler, self._device, cfg.workers, collate, unreadable)
        )
        return self._loaders[-1]

    def watch(self, loaders: Sequence[StepLoader]) -> None:
        """Also report for those that the script has built itself."""
        self._loaders += [loader for loader in loaders if loader not in self._loaders]

    @property
    def has_unreported(self) -> bool:
        return any(loader.unreported for loader in self._loaders)

    @property
    def failure(self) -> Exception | None:
        failures = (getattr(loader, "failure", None) for loader in self._loaders)
        return next((each for each in failures if isinstance(each, Exception)), None)

    @property
    def unreadable(self) -> list[set[int]]:
        return [loader.unreadable for loader in self._loaders]

    def report_unreadable(self) -> None:
        for loader in self._loaders:
            loader.report_unreadable()


def zip_steps(
    loaders: Sequence[StepLoader], start: int, stop: int
) -> Generator[list[Any], None, None]:
    """Each step's micro-batches. With several loaders, a micro-batch is a tuple of theirs."""
    with ExitStack() as stack:
        streams = [stack.enter_context(closing(loader.steps(start, stop))) for loader in loaders]
        for batches in zip(*streams, strict=True):
            yield list(zip(*batches, strict=True)) if len(loaders) > 1 else batches[0]
