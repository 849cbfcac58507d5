"""Fused optimizers, what they decay or clip, and how BN's statistics move."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class FusedSGD(torch.optim.SGD):
    """Its momentum starts at zero. torch's stays unwritten if fp16 skips the first step."""

    def __init__(self, parameters: Any, **settings: Any) -> None:
        super().__init__(parameters, fused=True, **settings)

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"] if group["momentum"] else ():
                if parameter.grad is not None:
                    self.momentum_of(parameter)
        return super().step(closure)

    def momentum_of(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if state.get("momentum_buffer") is None:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return state["momentum_buffer"]


def fused_optimizer(
    name: str,
    groups: Iterable[Any],
    weight_decay: float,
    momentum: float = 0.9,
    betas: tuple[float, float] = (0.9, 0.999),
    nesterov: bool = False,
) -> Optimizer:
    """sgd, adam or adamw. The schedule sets the rate."""
    if name == "sgd":
        return FusedSGD(groups, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name]
    return kind(groups, betas=betas, weight_decay=weight_decay, fused=True)


def decay_groups(
    network: nn.Module, decay_norm_bias: bool, only_trained: bool = False, **settings: Any
) -> list[dict[str, Any]]:
    """An optimizer's groups of parameters: those that decay, and any that do not."""
    exempt = set() if decay_norm_bias else norms_and_biases(network)
    parameters = [p for p in network.parameters() if p.requires_grad or not only_trained]
    groups = [
        {"params": [p for p in parameters if p not in exempt], **settings},
        {"params": [p for p in parameters if p in exempt], **settings, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def norms_and_biases(network: nn.Module) -> set[Tensor]:
    """Vectors of any kind, and what a timm network lists, such as its position embedding."""
    found: set[Tensor] = set()
    for module in network.modules():
        if callable(listed := getattr(module, "no_weight_decay", None)):
            names = listed()
            found.update(p for name, p in module.named_parameters() if name in names)
        for name, parameter in module.named_parameters(recurse=False):
            is_kernel = name == "weight" and hasattr(module, "kernel_size")
            if not is_kernel and parameter.squeeze().ndim <= 1:
                found.add(parameter)
    return found


def leave_unclipped(parameter: Tensor) -> None:
    """`run.update` leaves it out of the clipped norm, as it does any sharded parameter."""
    parameter.is_unclipped = True  # type: ignore[attr-defined]


def configure_batch_norm(model: nn.Module, momentum: float | None, eps: float | None) -> None:
    """None keeps a layer's own value."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = module.momentum if momentum is None else momentum
            module.eps = module.eps if eps is None else eps


def match_layouts(optimizer: Optimizer) -> None:
    """Fused kernels walk a weight and its state side by side in memory, whatever their strides."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            is_like = isinstance(value, Tensor) and value.shape == parameter.shape
            if is_like and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
