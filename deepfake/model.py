"""The multi-attentional network, and the two that pretrain it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.colors import Normalize

from .attention import AttentionMaps, pool, pool_groups, resize
from .backbones import Backbone, EncoderBackbone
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
        backbone: Backbone | EncoderBackbone,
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
        width: int | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.taps = backbone, (feature_layer, attention_layer, "final")
        self.map_dropout = map_dropout
        shallow_channels = backbone.channels(feature_layer, "--feature-layer")
        channels = width or shallow_channels
        deep_channels = backbone.channels(attention_layer, "--attention-layer")
        self.attention = AttentionMaps(deep_channels, maps, width)
        self.texture = TextureEnhancement(channels, maps, shallow_channels)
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

    def __init__(
        self, backbone: Backbone | EncoderBackbone, classes: int = 2, dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.backbone, self.dropout = backbone, nn.Dropout(dropout)
        self.plain_classifier = nn.Linear(backbone.channels("final"), classes)

    def forward(self, images: Tensor) -> Tensor:
        (final,) = self.backbone(images, ["final"])
        return self.plain_classifier(self.dropout(final.mean((2, 3))))


class Trunk(nn.Module):
    """The backbone up to the feature layer, and one texture group without attention."""

    def __init__(
        self,
        backbone: Backbone | EncoderBackbone,
        feature_layer: str = "b2",
        classes: int = 2,
        dropout: float = 0.0,
        width: int | None = None,
    ) -> None:
        super().__init__()
        shallow_channels = backbone.channels(feature_layer, "--feature-layer")
        channels = width or shallow_channels
        self.backbone, self.feature_layer = backbone.cut_after(feature_layer), feature_layer
        self.texture = TextureEnhancement(channels, 1, shallow_channels)
        self.dropout = nn.Dropout(dropout)
        self.trunk_classifier = nn.Linear(channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        (shallow,) = self.backbone(images, [self.feature_layer])
        textures, _ = self.texture(shallow, [max(1, side // 5) for side in shallow.shape[2:]])
        return self.trunk_classifier(self.dropout(textures.mean((2, 3))))


Network = MultiAttentionNetwork | PlainClassifier | Trunk


MEAN = STD = (0.5, 0.5, 0.5)
"""Every backbone takes RGB in [-1, 1]."""


def build_normalize() -> Normalize:
    return Normalize(MEAN, STD)
