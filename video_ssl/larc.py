"""SGD with layer-wise adaptive rate control (You et al., 2017), without clipping."""

from collections.abc import Iterable
from typing import Any

import torch

from common.optimizers import FusedSGD


class LARC(FusedSGD):
    """Where neither norm is 0, g becomes `(g + wd·w) · trust·‖w‖ / (‖g‖ + wd·‖w‖ + 1e-8)`."""

    def __init__(
        self,
        parameters: Iterable[Any],
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        trust: float = 0.001,
    ) -> None:
        parameters = list(parameters)
        # A group that states a weight decay, which is 0, is exempt from ours.
        groups = [each for each in parameters if isinstance(each, dict) and "weight_decay" in each]
        self._exempt = {parameter for group in groups for parameter in group["params"]}
        super().__init__(parameters, momentum=momentum)
        self.weight_decay, self.trust = weight_decay, trust

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        weights = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        for is_exempt, decay in ((False, self.weight_decay), (True, 0.0)):
            if some := [weight for weight in weights if (weight in self._exempt) == is_exempt]:
                self._adapt(some, decay)
        return super().step(closure)

    def _adapt(self, weights: list[Any], decay: float) -> None:
        gradients = [weight.grad for weight in weights]
        weight_norms = torch.stack(torch._foreach_norm(weights))
        gradient_norms = torch.stack(torch._foreach_norm(gradients))
        rates = self.trust * weight_norms / (gradient_norms + decay * weight_norms + 1e-8)
        rates = rates.where(weight_norms != 0, 1).where(gradient_norms != 0, 0)
        torch._foreach_add_(gradients, weights, alpha=decay)
        torch._foreach_mul_(gradients, rates.unbind())
