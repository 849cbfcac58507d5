"""A running average of the weights, which reads better than the weights themselves."""

import copy

import torch

from .model import OrigamiNet


def averaged_copy(model: OrigamiNet) -> OrigamiNet:
    return copy.deepcopy(model).requires_grad_(False).eval()


@torch.no_grad()
def update_average(average: OrigamiNet, model: OrigamiNet, step: int, most_decay: float) -> None:
    """average ← d · average + (1 − d) · model; d = (1 + n) / (10 + n), with n half the step."""
    decay = min(most_decay, (1 + step // 2) / (10 + step // 2))
    torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 1 - decay)
