"""Muon (Jordan et al., 2024): momentum whose matrix is made orthogonal before it is applied.

torch's takes no convolution. It and timm's work in bf16, which most laptops only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring every singular value near 1, by five steps of Newton and Schulz's quintic."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.AdamW):
    """Groups that say `orthogonal=True` take Muon's step, and the others AdamW's.

    Muon's is scaled to the usual size of AdamW's (Liu et al., 2025), so one rate serves both.
    """

    def __init__(
        self, groups: Iterable[Any], weight_decay: float, momentum: float, dtype: torch.dtype
    ) -> None:
        super().__init__(groups, 0.0, (momentum, 0.99), weight_decay=weight_decay, foreach=True)
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in (group for group in self.param_groups if group.get("orthogonal")):
            kept, rate = group["betas"][0], group["lr"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not (state := self.state[weight]):
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - kept), kept)
                update = orthogonalise(ahead.flatten(1).to(self._dtype))
                weight.mul_(1 - rate * group["weight_decay"])
                size = 0.2 * rate * max(update.shape) ** 0.5
                weight.sub_(update.reshape(weight.shape), alpha=size)
                weight.grad = None  # AdamW then passes it over
        return super().step(closure)


def muon_groups(groups: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Set apart the kernels that mix channels. The first layer's and the last's are not such."""
    split = []
    for group in groups:
        for orthogonal in (True, False):
            own = [p for p in group["params"] if (p.ndim == 4 and p.shape[1] > 3) == orthogonal]
            if own:
                split.append(group | {"params": own, "orthogonal": orthogonal})
    return split
