"""Keeping groups of a network as they are: their weights, and their statistics too."""

from collections.abc import Iterable

from torch import nn

from common.errors import require, suggest

from .independence import IndependenceLoss
from .networks import Network


def groups_of(model: Network) -> dict[str, list[nn.Module]]:
    parts = {name.replace("independence", "centres"): part for name, part in model.named_children()}
    groups: dict[str, list[nn.Module]] = {
        name: [parts[name]]
        for name in ("backbone", "attention", "texture", "centres")
        if name in parts
    }
    groups["linear"] = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    return groups | {name: [stage] for name, stage in model.backbone.items()}


def freeze(model: Network, names: Iterable[str]) -> None:
    """Call it on a network in training mode. Dropout and stochastic depth go on."""
    groups = groups_of(model)
    for name in names:
        require(
            name in groups,
            f"--freeze: this network has no {name}.{suggest(name, groups)} "
            f"Choose from {', '.join(groups)}.",
        )
        for layer in nn.ModuleList(groups[name]).requires_grad_(False).modules():
            if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm | IndependenceLoss):
                layer.eval()
    require(
        any(parameter.requires_grad for parameter in model.parameters()),
        "--freeze leaves nothing to train. Drop one of its groups.",
    )
