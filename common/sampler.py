"""Which samples a step uses: a function of the seed and the step, for any number of ranks."""

from collections.abc import Callable, Iterator

import numpy as np

from .errors import UserError
from .seeds import Stream, generator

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
