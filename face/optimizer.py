"""SGD and AdamW that also take Partial FC's sparse gradients."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.adamw import adamw

from common.optimizers import FusedSGD, parameter_groups


class _Rowwise(torch.optim.Optimizer):
    """Gives each sparse gradient to `_step_rows`, and leaves the others to the stock step."""

    _step_rows: Callable[..., None]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    gradient, parameter.grad = parameter.grad, None
                    self._step_rows(parameter, gradient._indices()[0], gradient._values(), group)
        return super().step(closure)


class RowwiseSGD(_Rowwise, FusedSGD):
    """Where a gradient is sparse, only its rows decay, gain momentum and move."""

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


class RowwiseAdamW(_Rowwise, torch.optim.AdamW):
    """The same for AdamW. All rows share one count of steps, as in torch's SparseAdam."""

    def _step_rows(
        self, parameter: Tensor, rows: Tensor, gradient: Tensor, group: dict[str, Any]
    ) -> None:
        if not (state := self.state[parameter]):
            state["step"] = torch.zeros((), device=parameter.device)
            state.update({name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")})
        # Every repeat of a row gets their sum, and so writes the same result.
        first = torch.searchsorted(rows.sort().values, rows)
        gradient = torch.zeros_like(gradient).index_add_(0, first, gradient)[first]
        wholes = parameter, state["exp_avg"], state["exp_avg_sq"]
        weights, mean, square = parts = [whole[rows] for whole in wholes]
        adamw(
            *([weights], [gradient], [mean], [square], [], [state["step"]]),
            **{name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")},
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            fused=True,
            found_inf=getattr(self, "found_inf", None),  # fp16: after an overflow nothing changes
        )
        for whole, part in zip(wholes, parts, strict=True):
            whole.index_copy_(0, rows, part)


def build_optimizer(
    *networks: nn.Module,
    momentum: float,
    weight_decay: float,
    name: str = "sgd",
    decay_norm_bias: bool = True,
    rate_scales: Mapping[Tensor, float] | None = None,
) -> RowwiseSGD | RowwiseAdamW:
    """Weight decay never covers BN. The schedule sets the rate."""
    whole = nn.ModuleList(networks)
    norms = [layer for layer in whole.modules() if isinstance(layer, _BatchNorm)]
    of_norms = [p for layer in norms for p in layer.parameters(recurse=False)]
    groups = parameter_groups(whole, decay_norm_bias, rate_scales, never_decayed=of_norms)
    if name == "adamw":
        return RowwiseAdamW(groups, 0.0, (momentum, 0.999), weight_decay=weight_decay, fused=True)
    return RowwiseSGD(groups, lr=0.0, momentum=momentum, weight_decay=weight_decay)
