"""The backbones as named stages, the multi-attentional network, and the two that pretrain it."""

import statistics
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.colors import Normalize
from common.errors import UserError, require

from .attention import AttentionMaps, pool, pool_groups, resize
from .independence import IndependenceLoss, regional_features, standardise
from .options import Config
from .texture import TextureEnhancement

STOCHASTIC_DEPTH = 0.2


# For each stage of the tiny network: its stride, and its inner and outer widths.
_TINY_STAGES = ((1, 16, 16), (2, 32, 16), (2, 48, 32), (2, 64, 48), (1, 64, 48))


class Backbone(nn.ModuleDict):
    """EfficientNet, Xception or tiny: the stem `b0`, the stages from `b1` on, and `final`."""

    def forward(self, images: Tensor, taps: Collection[str]) -> list[Tensor]:
        """The outputs of the stages that `taps` names, in its order."""
        outputs, features = {}, images
        for name, stage in self.items():
            features = stage(features)
            if name in taps:
                outputs[name] = features
        return [outputs[name] for name in taps]

    def channels(self, name: str, option: str = "") -> int:
        require(
            name in self, f"{option}: this backbone has no {name}. Choose from {', '.join(self)}."
        )
        return [m for m in self[name].modules() if isinstance(m, nn.BatchNorm2d)][-1].num_features

    def cut_after(self, name: str) -> "Backbone":
        return Backbone(OrderedDict(list(self.items())[: list(self).index(name) + 1]))


class EvenlyPaddedConv(nn.Conv2d):
    """Stride 2 with TensorFlow's padding for even sizes, which the authors use for every size."""

    def forward(self, features: Tensor) -> Tensor:
        total = self.kernel_size[0] - 2
        return super().forward(F.pad(features, (total // 2, total - total // 2) * 2))


class SqueezeExcite(nn.Module):
    """timm's, but with a sum: a mean's gradient is written out in full, in the wrong layout."""

    def __init__(self, conv_reduce: nn.Module, conv_expand: nn.Module) -> None:
        super().__init__()
        self.conv_reduce, self.conv_expand = conv_reduce, conv_expand

    def forward(self, features: Tensor) -> Tensor:
        sums = features.sum((2, 3), keepdim=True, dtype=torch.float32)
        means = (sums / (features.shape[2] * features.shape[3])).to(features.dtype)
        return features * self.conv_expand(F.silu(self.conv_reduce(means))).sigmoid()


def timm_name(name: str) -> str:
    """The EfficientNets' weights are AdvProp's, which expect input in [-1, 1]."""
    return "legacy_xception.tf_in1k" if name == "xception" else f"tf_{name}.ap_in1k"


def build_backbone(name: str) -> Backbone:
    stages = _tiny() if name == "tiny" else _xception() if name == "xception" else _efficient(name)
    names = [*(f"b{number}" for number in range(len(stages) - 1)), "final"]
    return Backbone(OrderedDict(zip(names, stages, strict=True)))


def _efficient(name: str) -> list[nn.Module]:
    import timm
    from timm.layers import BatchNormAct2d, Conv2dSame

    net: Any = timm.create_model(timm_name(name), drop_path_rate=STOCHASTIC_DEPTH, num_classes=0)
    for path, layer in reversed(list(net.named_modules())):  # parts before what holds them
        if isinstance(layer, Conv2dSame):
            net.set_submodule(path, _evenly_padded(layer))
        elif path.endswith(".se"):
            net.set_submodule(path, SqueezeExcite(layer.conv_reduce, layer.conv_expand))
        elif isinstance(layer, BatchNormAct2d):
            # Kept as one layer, it would lose its activation when BN is synchronised.
            norm = nn.BatchNorm2d(layer.num_features, layer.eps)
            act = layer.act if isinstance(layer.act, nn.Identity) else nn.SiLU()
            net.set_submodule(path, nn.Sequential(OrderedDict(norm=norm, act=act)))
    stem = nn.Sequential(OrderedDict(conv=net.conv_stem, bn=net.bn1))
    return [stem, *net.blocks, nn.Sequential(OrderedDict(conv=net.conv_head, bn=net.bn2))]


def _evenly_padded(layer: Any) -> nn.Conv2d:
    conv = EvenlyPaddedConv(
        layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, groups=layer.groups
    )
    conv.weight, conv.bias = layer.weight, layer.bias
    return conv


def _xception() -> list[nn.Module]:
    import timm

    net = timm.create_model(timm_name("xception"), num_classes=0)

    def convolutions(*numbers: int) -> nn.Module:
        names = [f"{kind}{number}" for number in numbers for kind in ("conv", "bn", "act")]
        return nn.Sequential(OrderedDict((name, net.get_submodule(name)) for name in names))

    blocks = [net.get_submodule(f"block{number}") for number in range(1, 13)]
    return [convolutions(1, 2), *blocks, convolutions(3, 4)]


def _tiny() -> list[nn.Module]:
    def layer(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    stages, width = [layer(3, 16, 3, stride=2)], 16
    for stride, inner, outer in _TINY_STAGES:
        narrowing = layer(inner, outer, 1)[:2] if inner != outer else []
        stages.append(layer(width, inner, 3, stride) + narrowing)
        width = outer
    return [nn.Sequential(*stage) for stage in (*stages, layer(width, 128, 1))]


class EncoderBackbone(nn.Module):
    """A public encoder. Its stages go by timm's names, such as blocks.5; the last is `final`."""

    scale: Tensor
    shift: Tensor

    def __init__(self, timm: Any, size: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.timm, self.size = timm, size
        # Like every backbone it takes RGB in [-1, 1], on which AGDA and users' programs rely.
        means, stds = torch.tensor(mean)[:, None, None], torch.tensor(std)[:, None, None]
        self.register_buffer("scale", 0.5 / stds, persistent=False)
        self.register_buffer("shift", (0.5 - means) / stds, persistent=False)
        maps = _stage_outputs(timm, size)
        self.strides = [size / each.shape[2] for each in maps]
        described = [stage["module"] for stage in timm.feature_info]
        is_named = len(set(described)) == len(maps)
        self.stages = described if is_named else [f"b{n}" for n in range(len(maps))]
        # A few of a transformer's channels are a hundred times as large as the rest.
        self.norms = nn.ModuleList(nn.BatchNorm2d(each.shape[1], affine=False) for each in maps)

    def forward(self, images: Tensor, taps: Collection[str]) -> list[Tensor]:
        """The standardised outputs of the stages that `taps` names, in its order."""
        numbers = sorted({self.number(name) for name in taps})
        maps = self.timm.forward_intermediates(
            images * self.scale + self.shift, indices=numbers, intermediates_only=True
        )
        outputs = {n: self.norms[n](each) for n, each in zip(numbers, maps, strict=True)}
        return [outputs[self.number(name)] for name in taps]

    def number(self, name: str, option: str = "") -> int:
        if name not in (*self.stages, "final"):
            raise UserError(
                f"{option}: this backbone has no {name}. Choose from {', '.join(self.stages)}."
            )
        return len(self.stages) - 1 if name == "final" else self.stages.index(name)

    def channels(self, name: str, option: str = "") -> int:
        return self.norms[self.number(name, option)].num_features  # type: ignore[return-value]

    def cut_after(self, name: str) -> Self:
        """Remove what comes later, so that it is neither computed nor stored."""
        last = self.number(name)
        self.timm.prune_intermediate_layers([last], prune_norm=True, prune_head=True)
        self.stages, self.norms = self.stages[: last + 1], self.norms[: last + 1]
        return self

    def usual_layers(self) -> tuple[str, str]:
        """A feature layer and an attention layer.

        Attention comes from the middle one of the stages whose stride is nearest to the paper's 16,
        and the textures from the stage before it.
        """
        misfits = [abs(stride - 16) for stride in self.strides[: len(self.stages)]]
        middle = statistics.median_low(n for n, each in enumerate(misfits) if each == min(misfits))
        return self.stages[max(0, middle - 1)], self.stages[middle]


@torch.no_grad()
def _stage_outputs(timm: Any, size: int) -> list[Tensor]:
    require(
        hasattr(timm, "forward_intermediates"),
        f"--backbone: this version of timm gives no feature maps of a {type(timm).__name__}. "
        "Update timm, or choose another.",
    )
    try:
        maps = timm.eval().forward_intermediates(
            torch.zeros(1, 3, size, size), intermediates_only=True
        )
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"--backbone cannot take crops of {size} pixels "
            f"({' '.join(str(error).split())[:150]}). --image-size None takes its own size."
        ) from None
    timm.train()
    return maps


class Seen(NamedTuple):
    logits: Tensor
    """B × classes. Class 0 is real."""
    appearance: Tensor
    """B × C: the mean of the backbone's last features. It tells a strange face."""


class Details(NamedTuple):
    """What `Seen` holds, and the full network's own."""

    logits: Tensor
    appearance: Tensor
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
        hidden: int = Config.hidden_size,
        width: int | None = None,
        texture_window: int = 0,
    ) -> None:
        super().__init__()
        self.backbone, self.taps = backbone, (feature_layer, attention_layer, "final")
        self.map_dropout = map_dropout
        shallow_channels = backbone.channels(feature_layer, "--feature-layer")
        channels = width or shallow_channels
        deep_channels = backbone.channels(attention_layer, "--attention-layer")
        self.attention = AttentionMaps(deep_channels, maps, width)
        self.texture = TextureEnhancement(channels, maps, shallow_channels, texture_window)
        self.project_texture = nn.Sequential(
            nn.Linear(maps * channels, hidden),
            nn.Hardswish(),
            nn.Linear(hidden, hidden),
            nn.Hardswish(),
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
        regional = regional_features(standardise(means), attention)
        return Details(logits, _appearance(final), attention, texture, regional)


class PlainClassifier(nn.Module):
    """The backbone alone: the first stage of training, and the paper's baseline."""

    def __init__(self, backbone: Backbone | EncoderBackbone, classes: int, dropout: float) -> None:
        super().__init__()
        self.backbone, self.dropout = backbone, nn.Dropout(dropout)
        self.plain_classifier = nn.Linear(backbone.channels("final"), classes)

    def forward(self, images: Tensor, details: bool = False) -> Tensor | Seen:
        (final,) = self.backbone(images, ["final"])
        logits = self.plain_classifier(self.dropout(final.mean((2, 3))))
        return Seen(logits, _appearance(final)) if details else logits


class Trunk(nn.Module):
    """The backbone up to the feature layer, and one texture group without attention."""

    def __init__(
        self,
        backbone: Backbone | EncoderBackbone,
        feature_layer: str,
        classes: int,
        dropout: float,
        width: int | None,
    ) -> None:
        super().__init__()
        shallow_channels = backbone.channels(feature_layer, "--feature-layer")
        channels = width or shallow_channels
        self.backbone, self.feature_layer = backbone.cut_after(feature_layer), feature_layer
        self.texture = TextureEnhancement(channels, 1, shallow_channels)
        self.dropout = nn.Dropout(dropout)
        self.trunk_classifier = nn.Linear(channels, classes)

    def forward(self, images: Tensor, details: bool = False) -> Tensor | Seen:
        (shallow,) = self.backbone(images, [self.feature_layer])
        textures, _ = self.texture(shallow, [max(1, side // 5) for side in shallow.shape[2:]])
        logits = self.trunk_classifier(self.dropout(textures.mean((2, 3))))
        return Seen(logits, _appearance(shallow)) if details else logits


def _appearance(features: Tensor) -> Tensor:
    return features.detach().mean((2, 3), dtype=torch.float32)


Network = MultiAttentionNetwork | PlainClassifier | Trunk


MEAN = STD = (0.5, 0.5, 0.5)
"""Every backbone takes RGB in [-1, 1]."""


def build_normalize() -> Normalize:
    return Normalize(MEAN, STD)
