"""The paper's optimizers. The schedule sets the rate."""

import torch
from torch import nn

from common.optimizers import decay_groups, fused_optimizer


def build_optimizer(
    name: str, model: nn.Module, momentum: float, weight_decay: float, decay_norm_bias: bool = True
) -> torch.optim.Optimizer:
    groups, betas = decay_groups(model, decay_norm_bias), (momentum, 0.999)
    if name != "adamp":
        return fused_optimizer(name, groups, weight_decay, momentum, betas, nesterov=momentum > 0)
    from timm.optim import AdamP

    return AdamP(groups, 0.0, betas, weight_decay=weight_decay, nesterov=True)
