"""An exponential moving average (EMA) of a network's weights, which often scores better."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


def averaged_copy(model: Network) -> Network:
    return copy.deepcopy(model).requires_grad_(False).eval()


def start_average(model: Network, decay: float | None) -> Network:
    """The network to validate, for `run.restore` as `average`. Without decay, `model`."""
    return averaged_copy(model) if decay else model


@torch.no_grad()
def update_average(
    average: nn.Module, model: nn.Module, step: int, most_decay: float | None
) -> None:
    """average ← d · average + (1 − d) · model; d = (1 + n) / (10 + n), with n half the step.

    BN's statistics are averaged with the weights. Any other buffer is copied.
    """
    if average is model:
        return
    decay = min(most_decay or 0, (1 + step // 2) / (10 + step // 2))
    means: list[Tensor] = list(average.parameters())
    values: list[Tensor] = list(model.parameters())
    copies: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for (name, own), buffer in zip(average.named_buffers(), model.buffers(), strict=True):
        if name.endswith(("running_mean", "running_var")):
            means.append(own)
            values.append(buffer)
        else:
            copies.setdefault(own.dtype, []).append((own, buffer))
    torch._foreach_lerp_(means, values, 1 - decay)
    for pairs in copies.values():  # one launch for each type
        torch._foreach_copy_([own for own, _ in pairs], [buffer for _, buffer in pairs])
