"""SGD that also takes Partial FC's sparse gradients."""

from typing import Any

import torch
from torch import Tensor, nn

from common.optimizers import FusedSGD


class RowwiseSGD(FusedSGD):
    """Where a gradient is sparse, only its rows decay, gain momentum and move."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    gradient, parameter.grad = parameter.grad, None
                    self._step_rows(parameter, gradient._indices()[0], gradient._values(), group)
        return super().step(closure)

    def _step_rows(
        self, parameter: Tensor, rows: Tensor, gradient: Tensor, group: dict[str, Any]
    ) -> None:
        """Rows may repeat, since merging them would wait for the GPU. Only the gradient adds up."""
        kept, decay, rate = group["momentum"], group["weight_decay"], group["lr"]
        momentum, weights = self.momentum_of(parameter), parameter[rows]
        velocity = momentum[rows]
        if (overflow := getattr(self, "found_inf", None)) is None:
            velocity.mul_(kept).add_(weights, alpha=decay)
        else:  # fp16: after an overflow nothing may change
            velocity = velocity.where(overflow > 0, kept * velocity + decay * weights)
            gradient, rate = gradient.masked_fill_(overflow > 0, 0), rate * (overflow == 0)
        momentum.index_copy_(0, rows, velocity).index_add_(0, rows, gradient)
        torch.index_select(momentum, 0, rows, out=velocity)
        parameter.index_copy_(0, rows, weights.sub_(velocity.mul_(rate)))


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
