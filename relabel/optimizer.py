"""The paper's optimizers. Weight decay covers all parameters, and the schedule sets the rate."""

import torch
from torch import nn

from common.optimizers import FusedSGD


def build_optimizer(
    name: str, model: nn.Module, momentum: float, weight_decay: float
) -> torch.optim.Optimizer:
    parameters, betas = list(model.parameters()), (momentum, 0.999)
    if name == "sgd":
        return FusedSGD(
            parameters, momentum=momentum, weight_decay=weight_decay, nesterov=momentum > 0
        )
    if name == "adamw":
        return torch.optim.AdamW(parameters, 0.0, betas, weight_decay=weight_decay, fused=True)
    from timm.optim import AdamP

    return AdamP(parameters, 0.0, betas, weight_decay=weight_decay, nesterov=True)
