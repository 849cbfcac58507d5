"""Which weights train, how fast, and with which optimizer."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .errors import UserError, name_some, require, suggest
from .options import TuneMode
from .shards import is_sharded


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


def fused_optimizer(
    name: str,
    groups: Iterable[Any],
    weight_decay: float,
    momentum: float = 0.9,
    betas: tuple[float, float] = (0.9, 0.999),
    nesterov: bool = False,
) -> Optimizer:
    """sgd, adam or adamw. The schedule sets the rate."""
    if name == "sgd":
        return FusedSGD(groups, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name]
    return kind(groups, betas=betas, weight_decay=weight_decay, fused=True)


def parameter_groups(
    network: nn.Module,
    decay_norm_bias: bool = True,
    rate_scales: Mapping[Tensor, float] | None = None,
    only_trained: bool = False,
    never_decayed: Iterable[Tensor] = (),
) -> list[dict[str, Any]]:
    """An optimizer's groups: those that decay and those that do not, each split by `lr_scale`.

    A checkpoint numbers the parameters in this order, so `only_trained` must stay as a run began.
    """
    exempt = set(never_decayed) | (set() if decay_norm_bias else _norms_and_biases(network))
    parameters = [p for p in network.parameters() if p.requires_grad or not only_trained]
    require(parameters, "--freeze leaves nothing to train. Drop one of its layers.")
    groups: dict[tuple[bool, float], dict[str, Any]] = {}
    for weight in sorted(parameters, key=exempt.__contains__):
        scale = rate_scales.get(weight, 1.0) if rate_scales else 1.0
        group = groups.setdefault((weight in exempt, scale), {"params": [], "lr_scale": scale})
        group["params"].append(weight)
        if weight in exempt:
            group["weight_decay"] = 0.0
    return list(groups.values())


def _norms_and_biases(network: nn.Module) -> set[Tensor]:
    """Vectors of any kind, and what a timm network lists, such as its position embedding."""
    found: set[Tensor] = set()
    for module in network.modules():
        if callable(listed := getattr(module, "no_weight_decay", None)):
            names = listed()
            found.update(p for name, p in module.named_parameters() if name in names)
        for name, parameter in module.named_parameters(recurse=False):
            is_kernel = name == "weight" and hasattr(module, "kernel_size")
            # A rank's share of a matrix may be one row.
            if not (is_kernel or is_sharded(parameter)) and parameter.squeeze().ndim <= 1:
                found.add(parameter)
    return found


def leave_unclipped(parameter: Tensor) -> None:
    """`run.update` leaves it out of the clipped norm, as it does any sharded parameter."""
    parameter.is_unclipped = True  # type: ignore[attr-defined]


def configure_batch_norm(model: nn.Module, momentum: float | None, eps: float | None) -> None:
    """None keeps a layer's own value."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = module.momentum if momentum is None else momentum
            module.eps = module.eps if eps is None else eps


@dataclass(frozen=True)
class Encoder:
    """The part of a network that was trained elsewhere: `network`, less its `new` layers."""

    network: nn.Module
    new: Sequence[nn.Module] = ()

    def tune(self, mode: TuneMode) -> None:
        """Freeze all that `mode` does not train. Call it on a network in training mode."""
        new = set(nn.ModuleList(self.new).modules())
        layers = [layer for layer in self.network.modules() if layer not in new]
        norms = [layer for layer in layers if "norm" in type(layer).__name__.lower()]
        require(
            mode != "norms" or any(list(layer.parameters(recurse=False)) for layer in norms),
            "--tune norms: this encoder has no norm with weights. Use --tune all or none.",
        )
        for layer in set(layers) - set({"all": layers, "norms": norms, "none": []}[mode]):
            _freeze_own(layer)

    def rate_scales(self, decay: float) -> dict[Tensor, float]:
        """`decay` for the weights of the last block, its square for the one before, and so on."""
        if decay == 1:
            return {}
        new = set(nn.ModuleList(self.new).parameters())
        weights = dict(self.network.named_parameters())
        blocks = self._block_numbers(list(weights))
        top = max(blocks.values()) + (not new)  # where the new layers stand
        return {p: decay ** (top - blocks[name]) for name, p in weights.items() if p not in new}

    def _block_numbers(self, names: list[str]) -> dict[str, int]:
        if callable(matcher := getattr(self.network, "group_matcher", None)):
            from timm.models import group_parameters

            return group_parameters(self.network, matcher(coarse=False), reverse=True)
        # A block is a name up to its first index, such as body.3, or all that lies between two.
        blocks = itertools.groupby(names, lambda name: re.findall(r"^.*?[._]\d+\.", name))
        return {name: number for number, (_, block) in enumerate(blocks) for name in block}


def named_layers(model: nn.Module) -> dict[str, list[nn.Module]]:
    """Groups for `freeze`: each layer by its own name, and all norms together."""
    kinds = nn.modules.batchnorm._BatchNorm, nn.LayerNorm, nn.GroupNorm
    norms: list[Any] = [layer for layer in model.modules() if isinstance(layer, kinds)]
    return {name: [layer] for name, layer in model.named_modules() if name} | {"norms": norms}


def freeze(groups: Mapping[str, Iterable[nn.Module]], names: Iterable[str]) -> None:
    """Freeze the groups of layers that --freeze names. Call it on a network in training mode."""
    for name in names:
        if name not in groups:
            tops = [top for top in groups if "." not in top.removeprefix("timm.")]
            inside = ", or name a layer inside one" if len(tops) < len(groups) else ""
            raise UserError(
                f"--freeze: this network has no {name}.{suggest(name, groups)} "
                f"Choose from {name_some(tops, 20)}{inside}."
            )
        for layer in nn.ModuleList(groups[name]).modules():
            _freeze_own(layer)


def _freeze_own(layer: nn.Module) -> None:
    """Its weights and running statistics stay as they are. Dropout and drop path go on."""
    for weight in layer.parameters(recurse=False):
        weight.requires_grad_(False)
    if getattr(layer, "track_running_stats", False):
        layer.eval()
