"""The multi-attentional network and the two that pretrain it: building, freezing and loading."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.checkpoint import (
    load_exactly,
    load_matching,
    open_weights,
)
from common.config import task_folder
from common.errors import UserError, require, suggest
from common.logs import log
from common.normalize import Normalize
from common.optimizers import configure_batch_norm, freeze_layers

from .attention import AttentionMaps, pool, pool_groups, resize
from .backbones import Backbone, build_backbone, timm_name
from .formats import published
from .independence import IndependenceLoss, regional_features, standardise
from .options import Config
from .texture import TextureEnhancement

HIDDEN = Config.hidden_size


class Details(NamedTuple):
    logits: Tensor
    """B × classes. Class 0 is real."""
    attention: Tensor
    """B × M × H × W."""
    texture: Tensor
    """The texture matrix, B × M × N."""
    regional: Tensor
    """The features of the independence and match losses, B × M × N."""


class MultiAttentionNetwork(nn.Module):
    def __init__(
        self,
        backbone: Backbone,
        feature_layer: str = "b2",
        attention_layer: str = "b5",
        maps: int = 4,
        classes: int = 2,
        dropout: float = 0.5,
        map_dropout: float = 0.25,
        alpha: float = 0.05,
        class_margins: tuple[float, float] = (0.2, -0.8),
        centre_margin: float = 0.8,
        hidden: int = HIDDEN,
    ) -> None:
        super().__init__()
        self.backbone, self.taps = backbone, (feature_layer, attention_layer, "final")
        self.map_dropout = map_dropout
        channels = backbone.channels(feature_layer, "--feature-layer")
        deep_channels = backbone.channels(attention_layer, "--attention-layer")
        self.attention = AttentionMaps(deep_channels, maps)
        self.texture = TextureEnhancement(channels, maps)
        self.project_texture = nn.Sequential(
            *(nn.Linear(maps * channels, hidden), nn.Hardswish()),
            *(nn.Linear(hidden, hidden), nn.Hardswish()),
        )
        self.project_global = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(backbone.channels("final"), hidden), nn.Hardswish()
        )
        self.classifier = nn.Sequential(
            nn.Linear(2 * hidden, hidden), nn.Hardswish(), nn.Linear(hidden, classes)
        )
        self.independence = IndependenceLoss(maps, channels, alpha, class_margins, centre_margin)

    def forward(self, images: Tensor, details: bool = False) -> Tensor | Details:
        """RGB in [-1, 1] to logits, or to the `Details` that the losses and pictures need."""
        shallow, deep, final = self.backbone(images, self.taps)
        attention = self.attention(deep)
        textures, means = self.texture(shallow, attention.shape[2:], attention)
        texture = F.normalize(pool_groups(textures, resize(attention, textures.shape[2:])), dim=2)

        kept = F.dropout(torch.ones_like(texture[..., :1]), self.map_dropout, self.training)
        weights = (attention * kept[..., None]).sum(1, keepdim=True)
        weights = resize(weights, final.shape[2:]) + 1e-8
        overall = pool(final, weights / weights.sum((2, 3), keepdim=True))[:, 0]
        both = [self.project_texture((texture * kept).flatten(1)), self.project_global(overall)]
        logits = self.classifier(torch.cat(both, dim=1))
        if not details:
            return logits
        return Details(logits, attention, texture, regional_features(standardise(means), attention))


class PlainClassifier(nn.Module):
    """The backbone alone: the first stage of training, and the paper's baseline."""

    def __init__(self, backbone: Backbone, classes: int = 2, dropout: float = 0.5) -> None:
        super().__init__()
        self.backbone, self.dropout = backbone, nn.Dropout(dropout)
        self.plain_classifier = nn.Linear(backbone.channels("final"), classes)

    def forward(self, images: Tensor) -> Tensor:
        (final,) = self.backbone(images, ["final"])
        return self.plain_classifier(self.dropout(final.mean((2, 3))))


class Trunk(nn.Module):
    """The backbone up to the feature layer, and one texture group without attention."""

    def __init__(
        self, backbone: Backbone, feature_layer: str = "b2", classes: int = 2, dropout: float = 0.0
    ) -> None:
        super().__init__()
        channels = backbone.channels(feature_layer, "--feature-layer")
        self.backbone, self.feature_layer = backbone.cut_after(feature_layer), feature_layer
        self.texture = TextureEnhancement(channels, groups=1)
        self.dropout = nn.Dropout(dropout)
        self.trunk_classifier = nn.Linear(channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        (shallow,) = self.backbone(images, [self.feature_layer])
        textures, _ = self.texture(shallow, [max(1, side // 5) for side in shallow.shape[2:]])
        return self.trunk_classifier(self.dropout(textures.mean((2, 3))))


Network = MultiAttentionNetwork | PlainClassifier | Trunk


MEAN = STD = (0.5, 0.5, 0.5)
"""Every backbone takes RGB in [-1, 1]."""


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
    file = open_weights(path, Config.TASK)
    return (
        file.state() if file.is_ours else published.our_state(file.contents, model.backbone, path)
    )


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
    return Trained(model.eval(), options, file.get("classes"), file.get("crops"))


def trained_methods(checkpoint: Path | str) -> list[str] | None:
    """The methods of the fakes that it learnt from. None if the file does not say."""
    file = open_weights(checkpoint, Config.TASK)
    return file.get("methods") or file.get("config", {}).get("methods") or None


def load_model(checkpoint: Path | str, cfg: Path | str | None = None) -> nn.Module:
    """The network in eval mode: RGB in [-1, 1], (B, 3, S, S), to logits. Class 0 is real."""
    return load_trained(checkpoint, cfg).model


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
        freeze_layers(groups[name])
        if name == "centres":  # they move by a rule of their own, in training mode
            groups[name][0].eval()
    require(
        any(parameter.requires_grad for parameter in model.parameters()),
        "--freeze leaves nothing to train. Drop one of its groups.",
    )
