"""From a loss to new weights: accumulation, the exchange of gradients, and overflow."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from ..distributed import sum_in_place, world_size
from ..precision import Precision
from ..shards import is_sharded
from .exchange import Exchange


class Updater:
    """Sums gradients over a step's micro-batches, then applies their mean over all ranks."""

    def __init__(
        self, precision: Precision, accumulate: int = 1, exchange: Exchange | None = None
    ) -> None:
        self._accumulate, self._exchange = accumulate, exchange
        self._scaler = torch.amp.GradScaler(precision.device.type, enabled=precision.name == "fp16")
        self._zero_or_nan = torch.zeros((), device=precision.device)
        self._unscaled: list[Optimizer] = []
        self._skipped, self._skips_logged = torch.zeros((), device=precision.device), 0

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of one micro-batch's mean loss."""
        self._zero_or_nan.addcmul_(self._zero_or_nan, loss.detach().reshape(()))  # one launch
        scaled = self._scaler.scale(loss / self._accumulate if self._accumulate > 1 else loss)
        if self._exchange:
            self._exchange.backward(scaled)
        else:
            scaled.backward()

    def update(
        self, optimizer: Optimizer, clip_norm: float | None = None, others: Iterable[Optimizer] = ()
    ) -> None:
        """Take the step and clear the gradients. An fp16 overflow skips it, on all ranks.

        While one of the `others` holds gradients, the loss scale that they were made with stays.
        """
        parameters = parameters_of(optimizer)
        with self._exchange.averaged(parameters) if self._exchange else contextlib.nullcontext():
            is_scaled = self._scaler.is_enabled() and _has_gradients(optimizer)
            if self._scaler.is_enabled():
                _share_overflow(parameters)
            if is_scaled:
                if optimizer in self._unscaled:  # the scaler wants an update between two steps
                    self._scaler.update(self._scaler.scale(torch.ones_like(self._zero_or_nan)))
                    self._unscaled = []
                self._scaler.unscale_(optimizer)  # a fused kernel could, but LARC reads gradients
                self._unscaled.append(optimizer)
            if clip_norm is not None:
                clipped = (p for p in parameters if not hasattr(p, "is_unclipped"))
                clip_grad_norm_([p for p in clipped if not is_sharded(p)], clip_norm)
            if is_scaled:
                self._scaler.step(optimizer)
            else:
                optimizer.step()
            optimizer.zero_grad()
        if self._unscaled and not any(map(_has_gradients, others)):
            self.rescale()

    def rescale(self) -> None:
        """Let fp16's loss scale follow the overflows since the last call."""
        if self._unscaled:
            before = self._scaler.scale(one := torch.ones_like(self._skipped))
            self._scaler.update()
            self._skipped += self._scaler.scale(one) < before
            self._unscaled = []

    def losses_were_finite(self) -> bool:
        """Whether all losses so far were, on all ranks. It waits for the device."""
        return not sum_in_place(self._zero_or_nan.isnan().int().cpu())

    @property
    def loss_scale(self) -> float:
        """1 unless the precision is fp16. Then it waits for the device, as the next two do."""
        return self._scaler.get_scale()

    @property
    def skipped(self) -> int:
        """How many updates have overflowed in this process."""
        return int(self._skipped) if self._scaler.is_enabled() else 0

    def overflow_metrics(self) -> dict[str, float]:
        """For a log line in fp16: the scale, and the updates skipped since the line before."""
        if not self._scaler.is_enabled():
            return {}
        before, self._skips_logged = self._skips_logged, self.skipped
        return {"loss_scale": self.loss_scale, "skipped_steps": self._skips_logged - before}

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:  # empty if the run was not in fp16
            self._scaler.load_state_dict(state)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))


def replicated_parameters(parts: Iterable[object]) -> list[Tensor]:
    """What every rank trains a copy of, in the order of the networks among `parts`."""
    parts = list(parts)
    of_networks = [p for part in parts if isinstance(part, nn.Module) for p in part.parameters()]
    optimized = [p for part in parts if isinstance(part, Optimizer) for p in parameters_of(part)]
    trained = {id(p) for p in optimized or of_networks if p.requires_grad and not is_sharded(p)}
    return list({id(p): p for p in (*of_networks, *optimized) if id(p) in trained}.values())


def _share_overflow(parameters: list[Tensor]) -> None:
    """Let an overflow in one rank's shard spoil a gradient on every rank."""
    if world_size() == 1 or not any(map(is_sharded, parameters)):
        return
    values = {p: g._values() if g.is_sparse else g for p in parameters if (g := p.grad) is not None}
    zero_or_nan = torch.zeros((), device=parameters[0].device)
    for shard in filter(is_sharded, values):
        zero_or_nan += 0 * values[shard].sum()
    sum_in_place(zero_or_nan)
    if values:
        next(iter(values.values())).add_(zero_or_nan)
