"""The paper's optimizers. The schedule sets the rate."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from common.optimizers import decay_groups, fused_optimizer
from common.tuning import split_by_rate


def build_optimizer(
    name: str,
    model: nn.Module,
    momentum: float,
    weight_decay: float,
    decay_norm_bias: bool = True,
    rate_scales: Mapping[Tensor, float] | None = None,
) -> torch.optim.Optimizer:
    groups = split_by_rate(decay_groups(model, decay_norm_bias), rate_scales)
    betas = (momentum, 0.999)
    if name != "adamp":
        return fused_optimizer(name, groups, weight_decay, momentum, betas, nesterov=momentum > 0)
    from timm.optim import AdamP

    return AdamP(groups, 0.0, betas, weight_decay=weight_decay, nesterov=True)
