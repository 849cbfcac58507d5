"""Which of a network's layers train, and how fast: --tune, --layer-decay and --freeze."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .errors import UserError, name_some, require, suggest
from .options import TuneMode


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


def split_by_rate(
    groups: Iterable[dict[str, Any]], scales: Mapping[Tensor, float] | None
) -> list[dict[str, Any]]:
    """An optimizer's groups, with one for each `lr_scale`, which `schedules.set_lr` applies."""
    if not scales:
        return list(groups)
    split = []
    for group in groups:
        by_scale: dict[float, list[Tensor]] = {}
        for weight in group["params"]:
            by_scale.setdefault(scales.get(weight, 1.0), []).append(weight)
        split += [group | {"params": each, "lr_scale": scale} for scale, each in by_scale.items()]
    return split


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
            inside = ", or name a layer inside one" * (len(tops) < len(groups))
            raise UserError(
                f"--freeze: this network has no {name}.{suggest(name, groups)} "
                f"Choose from {name_some(tops, 20)}{inside}."
            )
        freeze_layers(groups[name])


def freeze_layers(layers: Iterable[nn.Module]) -> None:
    """Keep their weights and running statistics as they are. Dropout and drop path go on."""
    for layer in nn.ModuleList(layers).modules():
        _freeze_own(layer)


def _freeze_own(layer: nn.Module) -> None:
    for weight in layer.parameters(recurse=False):
        weight.requires_grad_(False)
    if getattr(layer, "track_running_stats", False):
        layer.eval()
