"""From a loss to new weights: accumulation, the exchange of gradients, and overflow."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .distributed import sum_in_place, world_size
from .precision import Precision
from .shards import is_sharded


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replace each gradient with its mean over the ranks, in one flat all-reduce.

    DistributedDataParallel regroups its sums after the first step, so from three ranks up a
    resumed run differs in the last bits. One flat sum has the same order at every step, needs no
    wrapper, and lets a step pass through the network as often as it likes.
    """
    if world_size() == 1:
        return
    replicated = []
    for parameter in parameters:
        if not is_sharded(parameter):
            replicated.append(parameter)
        elif parameter.grad is not None:  # it already sums what every rank's loss contributed
            parameter.grad.div_(world_size())

    # A branch may run on some ranks only. What no rank used keeps no gradient.
    users = sum_in_place(torch.tensor([p.grad is not None for p in replicated], dtype=torch.int32))
    gradients = []
    for parameter, used in zip(replicated, users.tolist(), strict=True):
        if used:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
    if gradients:
        flat = sum_in_place(torch.cat([g.reshape(-1) for g in gradients])).div_(world_size())
        means = flat.split([gradient.numel() for gradient in gradients])
        torch._foreach_copy_(gradients, list(map(Tensor.view_as, means, gradients)))


class Updater:
    """Sums gradients over a step's micro-batches, then applies their mean over all ranks."""

    def __init__(self, precision: Precision, accumulate: int = 1) -> None:
        self._accumulate = accumulate
        self._scaler = torch.amp.GradScaler(precision.device.type, enabled=precision.name == "fp16")
        self._all_finite = torch.ones((), dtype=torch.bool, device=precision.device)

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of one micro-batch's mean loss."""
        self._all_finite &= loss.detach().isfinite().all()
        self._scaler.scale(loss / self._accumulate).backward()

    def update(self, optimizer: Optimizer, clip_norm: float | None = None) -> None:
        """Take the step and clear the gradients. An fp16 overflow skips it, on all ranks."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if self._scaler.is_enabled():
            _share_overflow(parameters)
        average_gradients(parameters)
        self._scaler.unscale_(optimizer)  # a fused kernel could, but LARC reads gradients first
        if clip_norm is not None:
            torch.nn.utils.clip_grad_norm_([p for p in parameters if not is_sharded(p)], clip_norm)
        self._scaler.step(optimizer)
        self._scaler.update()
        optimizer.zero_grad()

    def losses_were_finite(self) -> bool:
        """Whether all losses so far were, on all ranks. It waits for the device."""
        return not sum_in_place((~self._all_finite).int().cpu())

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:  # empty if the run was not in fp16
            self._scaler.load_state_dict(state)


def _share_overflow(parameters: list[Tensor]) -> None:
    """Let an overflow in one rank's shard spoil a gradient that all ranks are about to sum."""
    shards = [p.grad for p in parameters if p.grad is not None and is_sharded(p)]
    shared = [p.grad for p in parameters if p.grad is not None and not is_sharded(p)]
    if shards and shared:
        for shard in shards:
            shared[0] += 0 * (shard._values() if shard.is_sparse else shard).sum()
