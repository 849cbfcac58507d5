"""Starting from trained weights: taking their network, and freezing parts of it."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from torch import nn

from common.checkpoint import open_weights
from common.errors import UserError, name_some, suggest
from common.optimizers import freeze_layers

from .model import describe_network
from .options import Config


def with_network_of_init(cfg: Config) -> Config:
    """Put the network that --init holds in place of `--backbone auto`."""
    if cfg.backbone != "auto":
        return cfg
    # A run that continues needs --init no more, and may have lost it.
    files = [cfg.init, cfg.out and cfg.out / "checkpoints/last.pt", Path(cfg.resume)]
    if not (path := next((file for file in files if file and file.is_file()), cfg.init)):
        raise UserError("This recipe takes its network from trained weights. Pass them as --init.")
    found = describe_network(open_weights(path, Config.TASK), cfg)
    names = ("backbone", "embedding_size", "mean", "std")
    return dataclasses.replace(cfg, **{name: getattr(found, name) for name in names})


def freeze(model: nn.Module, names: Iterable[str]) -> None:
    """Call it on a network in training mode."""
    groups = {name or "backbone": [layer] for name, layer in model.named_modules()}
    kinds = nn.modules.batchnorm._BatchNorm, nn.LayerNorm, nn.GroupNorm
    groups["norms"] = [layer for layer in model.modules() if isinstance(layer, kinds)]
    for name in names:
        if name not in groups:
            tops = [top for top in groups if "." not in top.removeprefix("timm.")]
            raise UserError(
                f"--freeze: this network has no {name}.{suggest(name, groups)} "
                f"Choose from {name_some(tops, 20)}, or name a layer inside one."
            )
        freeze_layers(groups[name])
