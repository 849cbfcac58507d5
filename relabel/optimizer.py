"""AdamP, which the paper uses with CutMix. The schedule sets the rate."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_EPSILON = 1e-8


class AdamP(torch.optim.Optimizer):
    """Nesterov's Adam, whose steps do not lengthen a weight that a norm follows (Heo et al., 2021).

    It has the state of timm's, which waits for the device at each weight to decide that.
    """

    def __init__(
        self, groups: Iterable[Any], betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._step(weights, group["lr"], group["weight_decay"], *group["betas"])

    def _step(
        self, weights: list[Any], lr: float, decay: float, beta1: float, beta2: float
    ) -> None:
        states, gradients = [self.state[w] for w in weights], [w.grad for w in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(
                    step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                )
            state["step"] += 1
        means, squares = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq"))
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - beta2)
        sizes = torch._foreach_sqrt(squares)
        torch._foreach_mul_(sizes, [(1 - beta2 ** state["step"]) ** -0.5 for state in states])
        torch._foreach_add_(sizes, _EPSILON)
        moves = torch._foreach_div(torch._foreach_lerp(means, gradients, 1 - beta1), sizes)
        for weight, move, state in zip(weights, moves, states, strict=True):
            share = _make_tangent(move, weight) if weight.ndim > 1 else 1.0
            weight.mul_(1 - lr * decay * share).sub_(move, alpha=lr / (1 - beta1 ** state["step"]))


def _make_tangent(move: Tensor, weight: Any) -> Tensor:
    """Where the loss ignores the length of each filter, or else of the whole weight, the move loses
    its part along it. Returns the share of the weight decay that then applies."""
    axes, width = list(range(1, weight.ndim)), weight[0].numel()
    pairs = [(weight, weight), (weight.grad, weight.grad), (weight, weight.grad), (weight, move)]
    filters = torch.stack([(one * other).sum(axes, keepdim=True) for one, other in pairs])
    whole = filters.sum(1, keepdim=True)

    def examine(sums: Tensor, size: int) -> tuple[Tensor, Tensor]:
        lengths = sums[:2].sqrt().clamp_min(_EPSILON)
        is_ignored = (sums[2] / lengths.prod(0)).abs().max() < 0.1 / size**0.5
        return is_ignored, sums[3] / lengths[0].square()

    (by_filter, along_filter), (by_whole, along_whole) = (
        examine(filters, width),
        examine(whole, weight.numel()),
    )
    move.addcmul_(weight, along_filter.where(by_filter, along_whole * by_whole), value=-1)
    return 1 - 0.9 * (by_filter | by_whole)
