"""Building a network from the options, giving it its first weights, and loading a trained one."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.checkpoint import check_checkpoint, is_ours, read_torch_file
from common.config import config_from_checkpoint, config_from_recipe, task_folder
from common.errors import UserError, require
from common.logs import log
from common.normalize import Normalize
from common.weights import load_exactly, load_matching

from . import published
from .backbones import build_backbone, timm_name
from .networks import MultiAttentionNetwork, Network, PlainClassifier, Trunk
from .options import Config

MEAN = STD = (0.5, 0.5, 0.5)
"""Every backbone takes RGB in [-1, 1]."""


def build_network(cfg: Config) -> Network:
    backbone = build_backbone(cfg.backbone)
    if cfg.network == "backbone":
        return PlainClassifier(backbone, cfg.classes, cfg.dropout)
    if cfg.network == "trunk":
        return Trunk(backbone, cfg.feature_layer, cfg.classes)
    return MultiAttentionNetwork(
        backbone,
        *(cfg.feature_layer, cfg.attention_layer, cfg.maps, cfg.classes),
        *(cfg.dropout, cfg.map_dropout, cfg.alpha, cfg.class_margins, cfg.centre_margin),
    )


def build_normalize() -> Normalize:
    return Normalize(MEAN, STD)


def init_network(model: Network, backbone: str, pretrained: bool, init: Path | None) -> None:
    """Load `init`, over the ImageNet weights of any part of the backbone that it lacks."""
    state = _read_state(init, model) if init else {}
    needed = [f"backbone.{name}" for name, _ in model.backbone.named_parameters()]
    if pretrained and backbone != "tiny" and not all(name in state for name in needed):
        model.load_state_dict(_imagenet_state(backbone, model), strict=False)
        log.info(f"The backbone starts from timm's {timm_name(backbone)}.")
    if init:
        if "trunk_classifier.weight" in state and isinstance(model, MultiAttentionNetwork):
            state = _spread_texture(state, model.texture.groups)
        load_matching(model, state, init)


def _read_state(path: Path, model: Network) -> dict[str, Tensor]:
    if is_ours(stored := read_torch_file(path)):
        stored = check_checkpoint(stored, Config.TASK, path)["model"]
    return published.our_state(stored, model.backbone, path)


def _imagenet_state(backbone: str, model: Network) -> dict[str, Tensor]:
    import timm

    name = timm_name(backbone)
    try:
        net = timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:  # the hub's client raises many kinds
        raise UserError(
            f"Cannot download timm's {name} ({type(error).__name__}). Fetch its weights "
            "elsewhere and pass the file as --init, or train from scratch with --no-pretrained."
        ) from None
    return published.our_state(net.state_dict(), model.backbone, Path(name))


def _spread_texture(state: dict[str, Tensor], groups: int) -> dict[str, Tensor]:
    """Start every map's texture group from the trunk's single one."""
    return state | {
        name: torch.cat([value] * groups)
        for name, value in state.items()
        if name.startswith("texture.") and ".extract." not in name and value.ndim
    }


class Trained(NamedTuple):
    model: Network
    cfg: Config
    classes: list[str] | None
    crops: dict[str, Any] | None
    """How prepare.py cropped the training faces; None if it did not."""


def load_trained(checkpoint: Path | str, cfg: Path | str | None = None) -> Trained:
    """A network in eval mode, with what is known about it. The authors' files need `cfg`."""
    path = Path(checkpoint)
    stored = read_torch_file(path)
    if is_ours(stored):
        state = check_checkpoint(stored, Config.TASK, path)["model"]
        options = config_from_checkpoint(Config, stored, path)
        load_exactly(model := build_network(options), state, path)
        return Trained(model.eval(), options, stored.get("classes"), stored.get("crops"))

    example = task_folder(Config) / "configs" / "ffpp_efficientnet_b4.py"
    require(cfg, f"{path} does not describe its network. Pass a recipe, as in --cfg {example}.")
    options = config_from_recipe(Config, str(cfg))
    model = build_network(options)
    state = published.our_state(stored, model.backbone, path)
    # The authors' full network carries the plain classifier along, so its file serves as either.
    parts = dict(model.named_children())
    load_exactly(model, {k: v for k, v in state.items() if k.split(".")[0] in parts}, path)
    return Trained(model.eval(), options, None, None)


def load_model(checkpoint: Path | str, cfg: Path | str | None = None) -> nn.Module:
    """The network in eval mode: RGB in [-1, 1], (B, 3, S, S), to logits. Class 0 is real."""
    return load_trained(checkpoint, cfg).model
