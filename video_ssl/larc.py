"""SGD with layer-wise adaptive rate control (You et al., 2017), without clipping."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from common.optimizers import FusedSGD


class LARC(FusedSGD):
    """Where neither norm is 0, g becomes `(g + wd·w) · trust·‖w‖ / (‖g‖ + wd·‖w‖ + 1e-8)`."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        trust: float = 0.001,
    ) -> None:
        super().__init__(parameters, momentum=momentum)
        self.weight_decay, self.trust = weight_decay, trust

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        weights = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        gradients = [weight.grad for weight in weights]
        weight_norms = torch.stack(torch._foreach_norm(weights))
        gradient_norms = torch.stack(torch._foreach_norm(gradients))
        rates = (
            self.trust * weight_norms / (gradient_norms + self.weight_decay * weight_norms + 1e-8)
        )
        rates = rates.where(weight_norms != 0, 1).where(gradient_norms != 0, 0)
        torch._foreach_add_(gradients, weights, alpha=self.weight_decay)
        torch._foreach_mul_(gradients, rates.unbind())
        return super().step(closure)
