"""Building a network from the options, and initialising, loading and freezing it."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.config import task_folder
from common.errors import UserError
from common.logs import log
from common.optimizers import configure_batch_norm
from common.weights import load_exactly, load_matching, open_weights

from .backbones import build_backbone, timm_name
from .formats import published
from .model import MultiAttentionNetwork, Network, PlainClassifier, Trunk
from .options import Config


def build_network(cfg: Config) -> Network:
    backbone = build_backbone(cfg.backbone)
    configure_batch_norm(backbone, cfg.backbone_bn_momentum, eps=None)
    if cfg.network == "backbone":
        return PlainClassifier(backbone, cfg.classes, cfg.dropout)
    if cfg.network == "trunk":
        return Trunk(backbone, cfg.feature_layer, cfg.classes, cfg.trunk_dropout)
    return MultiAttentionNetwork(
        backbone,
        feature_layer=cfg.feature_layer,
        attention_layer=cfg.attention_layer,
        maps=cfg.maps,
        classes=cfg.classes,
        dropout=cfg.dropout,
        map_dropout=cfg.map_dropout,
        alpha=cfg.alpha,
        class_margins=cfg.class_margins,
        centre_margin=cfg.centre_margin,
        hidden=cfg.hidden_size,
    )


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
    file = open_weights(path, Config.TASK)
    if not file.is_ours:
        return published.our_state(file.contents, model.backbone, path)
    file.check_code(model)
    return file.state()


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
    file = open_weights(checkpoint, Config.TASK)
    if (options := file.options(Config, cfg)) is None:
        example = task_folder(Config) / "configs" / "ffpp_efficientnet_b4.py"
        raise UserError(
            f"{file.path} does not describe its network. Pass a recipe, as in --cfg {example}."
        )
    model = build_network(options)
    if file.is_ours:
        state = file.state()
    else:  # the authors' full network carries the plain classifier along, so it serves as either
        state = published.our_state(file.contents, model.backbone, file.path)
        state = {k: v for k, v in state.items() if k.split(".")[0] in dict(model.named_children())}
    load_exactly(model, state, file.path)
    file.check_code(model)
    return Trained(model.eval(), options, file.get("classes"), file.get("crops"))


def trained_methods(checkpoint: Path | str) -> list[str] | None:
    """The methods of the fakes that it learnt from. None if the file does not say."""
    file = open_weights(checkpoint, Config.TASK)
    return file.get("methods") or file.get("config", {}).get("methods") or None


def load_model(checkpoint: Path | str, cfg: Path | str | None = None) -> nn.Module:
    """The network in eval mode: RGB in [-1, 1], (B, 3, S, S), to logits. Class 0 is real."""
    return load_trained(checkpoint, cfg).model


def groups_of(model: Network) -> dict[str, list[nn.Module]]:
    """What --freeze can name."""
    parts = {name.replace("independence", "centres"): part for name, part in model.named_children()}
    named = ("backbone", "attention", "texture", "centres")
    groups = {name: [parts[name]] for name in named if name in parts}
    groups["linear"] = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    return groups | {name: [stage] for name, stage in model.backbone.items()}
