"""SGD that also takes Partial FC's sparse gradients."""

from typing import Any

import torch
from torch import Tensor, nn


class RowwiseSGD(torch.optim.SGD):
    """Where a gradient is sparse, only its rows decay, gain momentum and move."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    gradient, parameter.grad = parameter.grad.coalesce(), None
                    self._step_rows(parameter, gradient.indices()[0], gradient.values(), group)
        return super().step(closure)

    def _step_rows(
        self, parameter: Tensor, rows: Tensor, gradient: Tensor, group: dict[str, Any]
    ) -> None:
        state = self.state[parameter]
        if state.get("momentum_buffer") is None:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        weights = parameter[rows]
        gradient.add_(weights, alpha=group["weight_decay"])
        velocity = state["momentum_buffer"][rows].mul_(group["momentum"]).add_(gradient)
        state["momentum_buffer"].index_copy_(0, rows, velocity)
        parameter.index_copy_(0, rows, weights.add_(velocity, alpha=-group["lr"]))


def build_optimizer(*networks: nn.Module, momentum: float, weight_decay: float) -> RowwiseSGD:
    """SGD with weight decay on everything but BN. The schedule sets the rate."""
    decayed: list[nn.Parameter] = []
    batch_norm: list[nn.Parameter] = []
    for module in nn.ModuleList(networks).modules():
        group = batch_norm if isinstance(module, nn.modules.batchnorm._BatchNorm) else decayed
        group += module.parameters(recurse=False)
    groups: list[dict[str, Any]] = [
        {"params": decayed},
        {"params": batch_norm, "weight_decay": 0.0},
    ]
    return RowwiseSGD(groups, lr=0.0, momentum=momentum, weight_decay=weight_decay)
