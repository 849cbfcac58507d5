"""Building a network from the options, and initialising, loading and freezing it."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.encoders import build_encoder, is_public
from common.errors import cannot_get, require
from common.logs import log
from common.optimizers import Encoder, configure_batch_norm
from common.weights import load_matching, open_weights, settle

from . import migrations
from .formats import published
from .model import (
    Backbone,
    EncoderBackbone,
    MultiAttentionNetwork,
    Network,
    PlainClassifier,
    Trunk,
    build_backbone,
    timm_name,
)
from .options import Config
from .verdicts import Grounds


def build_network(cfg: Config) -> Network:
    backbone: Backbone | EncoderBackbone
    if is_public(cfg.backbone):
        backbone, feature_layer, attention_layer = _cut_encoder(cfg)
    else:
        backbone = build_backbone(cfg.backbone)
        feature_layer = Config.feature_layer if cfg.feature_layer == "auto" else cfg.feature_layer
        attention_layer = cfg.attention_layer
        if attention_layer == "auto":
            attention_layer = Config.attention_layer
    configure_batch_norm(backbone, cfg.backbone_bn_momentum, eps=None)
    if cfg.network == "backbone":
        return PlainClassifier(backbone, cfg.classes, cfg.dropout)
    if cfg.network == "trunk":
        return Trunk(backbone, feature_layer, cfg.classes, cfg.trunk_dropout, cfg.width)
    return MultiAttentionNetwork(
        backbone,
        feature_layer=feature_layer,
        attention_layer=attention_layer,
        maps=cfg.maps,
        classes=cfg.classes,
        dropout=cfg.dropout,
        map_dropout=cfg.map_dropout,
        alpha=cfg.alpha,
        class_margins=cfg.class_margins,
        centre_margin=cfg.centre_margin,
        hidden=cfg.hidden_size,
        width=cfg.width,
        texture_window=cfg.texture_window if is_public(cfg.backbone) else 0,
    )


def _cut_encoder(cfg: Config) -> tuple[EncoderBackbone, str, str]:
    """The backbone up to --last-layer, and the names of its feature and attention layers."""
    size = cfg.input_size
    encoder = build_encoder(cfg.backbone, False, size, cfg.architecture, num_classes=0)
    backbone = EncoderBackbone(encoder, size, *cfg.scaling)
    feature, attention = backbone.usual_layers()
    feature = feature if cfg.feature_layer == "auto" else cfg.feature_layer
    attention = attention if cfg.attention_layer == "auto" else cfg.attention_layer
    tapped = {"--feature-layer": feature, "--attention-layer": attention}
    deepest = max(backbone.number(name, option) for option, name in tapped.items())
    last = deepest if cfg.last_layer == "auto" else backbone.number(cfg.last_layer, "--last-layer")
    require(
        last >= deepest or cfg.network != "full",
        f"--last-layer {cfg.last_layer} cuts off {backbone.stages[deepest]}, which the network "
        "uses. Name a later one, or auto.",
    )
    last = -1 if cfg.network == "trunk" else last  # a trunk cuts it itself
    return backbone.cut_after(backbone.stages[last]), feature, attention


def init_network(model: Network, backbone: str, pretrained: bool, init: Path | None) -> None:
    """Load `init`, over the published weights of any part of the backbone that it lacks."""
    state = _read_state(init, model) if init else {}
    needed = [f"backbone.{name}" for name, _ in model.backbone.named_parameters()]
    if pretrained and backbone != "tiny" and not all(name in state for name in needed):
        if isinstance(model.backbone, EncoderBackbone):
            whole = build_encoder(backbone, True, model.backbone.size, num_classes=0)
            model.backbone.timm.load_state_dict(whole.state_dict(), strict=False)  # ours is cut
            log.info(f"The backbone starts from {backbone}.")
        else:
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
        otherwise = "Or pass its weights as --init, or train from scratch with --no-pretrained."
        raise cannot_get(f"timm's {name}", error, otherwise) from None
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
    options = file.required_options(Config, cfg, "ffpp_efficientnet_b4.py")
    options = options if file.is_ours else settle(options)
    model = build_network(options)
    if file.is_ours:
        state = file.state()
    else:  # the authors' full network carries the plain classifier along, so it serves as either
        state = published.our_state(file.contents, model.backbone, file.path)
        state = {k: v for k, v in state.items() if k.split(".")[0] in dict(model.named_children())}
    return Trained(file.restore(model, state), options, file.get("classes"), file.get("crops"))


def trained_methods(checkpoint: Path | str) -> list[str] | None:
    """The methods of the fakes that it learnt from. None if the file does not say."""
    file = open_weights(checkpoint, Config.TASK)
    return file.get("methods") or migrations.methods_in_options(file.get("config", {}))


def fitted_grounds(checkpoint: Path | str) -> Grounds | None:
    """What validation has found for a verdict, if it saw these very weights."""
    file = open_weights(checkpoint, Config.TASK)
    stored = file.get("grounds")
    is_current = stored and stored.get("step", 0) == file.get("step")
    return Grounds.from_stored(stored) if is_current else None


def load_model(checkpoint: Path | str, cfg: Path | str | None = None) -> nn.Module:
    """The network in eval mode: RGB in [-1, 1], (B, 3, S, S), to logits. Class 0 is real."""
    return load_trained(checkpoint, cfg).model


def encoder_of(model: Network) -> Encoder:
    """What --tune and --layer-decay are about."""
    backbone = model.backbone
    return Encoder(backbone.timm if isinstance(backbone, EncoderBackbone) else backbone)


def groups_of(model: Network) -> dict[str, list[nn.Module]]:
    """What --freeze can name."""
    parts = {name.replace("independence", "centres"): part for name, part in model.named_children()}
    named = ("backbone", "attention", "texture", "centres")
    groups = {name: [parts[name]] for name in named if name in parts}
    head = nn.ModuleList(part for name, part in parts.items() if name != "backbone")
    groups["linear"] = [layer for layer in head.modules() if isinstance(layer, nn.Linear)]
    if isinstance(model.backbone, Backbone):
        return groups | {name: [stage] for name, stage in model.backbone.items()}
    layers = model.backbone.timm.named_modules()
    return groups | {name or "backbone": [layer] for name, layer in layers}
