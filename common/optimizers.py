"""SGD in one fused kernel, and keeping an optimizer's state fit for such kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class FusedSGD(torch.optim.SGD):
    """Its momentum starts at zero. torch's stays unwritten if fp16 skips the first step."""

    def __init__(self, parameters: Any, **settings: Any) -> None:
        super().__init__(parameters, fused=True, **settings)

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"] if group["momentum"] else ():
                if parameter.grad is not None:
                    self.momentum_of(parameter)
        return super().step(closure)

    def momentum_of(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if state.get("momentum_buffer") is None:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return state["momentum_buffer"]


def match_layouts(optimizer: Optimizer) -> None:
    """Fused kernels walk a weight and its state side by side in memory, whatever their strides."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            is_like = isinstance(value, Tensor) and value.shape == parameter.shape
            if is_like and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
