"""The networks beside the paper's, which is in model.py, and all of them by name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from common.encoders import build_encoder, is_public
from common.errors import UserError

from .model import IR_UNITS, SIZE, PReLU, conv_norm, flat_output, improved_resnet, named_layers

ADAFACE_UNITS = {18: (2, 2, 2, 2), 50: IR_UNITS[50], 101: IR_UNITS[101]}
RESNET_UNITS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}

# Each stage: the first bottleneck's expansion, the stage's width, then the expansion and the
# number of the residual bottlenecks that follow.
MOBILE_STAGES = ((128, 64, 128, 4), (256, 128, 256, 6), (512, 128, 256, 2))


def build_backbone(
    name: str,
    embedding_size: int = 512,
    pretrained: bool = False,
    drop_path: float = 0.0,
    architecture: str | None = None,
) -> nn.Module:
    if is_public(name):
        return timm_backbone(name, embedding_size, pretrained, drop_path, architecture)
    family, _, depth = name.rpartition("_")
    if name == "tiny":
        network = improved_resnet((1, 1, 1, 1), embedding_size, (16, 32, 64, 128), stem_stride=2)
    elif name == "mobilefacenet":
        network = mobilefacenet(embedding_size)
    elif family == "resnet":
        network = resnet(RESNET_UNITS[int(depth)], embedding_size)
    elif family == "iresnet":
        network = iresnet(int(depth), embedding_size)
    elif family == "adaface_ir":
        network = improved_resnet(ADAFACE_UNITS[int(depth)], embedding_size, inner_norm=True)
    else:
        network = improved_resnet(IR_UNITS[int(depth)], embedding_size, excite=family == "ir_se")
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return network


def resnet(units: Sequence[int], embedding_size: int) -> nn.Module:
    from torchvision.models.resnet import Bottleneck, ResNet

    layers = ResNet(Bottleneck, list(units), num_classes=1, zero_init_residual=True)
    body = {name: layer for name, layer in layers.named_children() if name not in ("avgpool", "fc")}
    return named_layers(
        body=named_layers(**body),
        output=flat_output(2048, 4, embedding_size, dropout=0.5, affine=True),
    )


def timm_backbone(
    name: str, embedding_size: int, pretrained: bool, drop_path: float, architecture: str | None
) -> nn.Module:
    """Any timm network's pooled features, then a linear layer and BN."""
    options: dict[str, Any] = {"drop_path_rate": drop_path} if drop_path else {}
    body = build_encoder(name, pretrained, SIZE, architecture, num_classes=0, **options)
    try:
        with torch.no_grad():
            _, width = body.eval()(torch.zeros(2, 3, SIZE, SIZE)).shape
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"--backbone {name} cannot take faces of {SIZE} pixels "
            f"({' '.join(str(error).split())[:150]}). Choose another."
        ) from None
    output = named_layers(
        linear=nn.Linear(width, embedding_size, bias=False),
        embedding_norm=nn.BatchNorm1d(embedding_size),
    )
    return named_layers(timm=body.train(), output=output)


def mobilefacenet(embedding_size: int) -> nn.Module:
    body, width = [], 64
    for first_expansion, stage_width, expansion, count in MOBILE_STAGES:
        body.append(MobileBottleneck(width, first_expansion, stage_width, stride=2))
        width = stage_width
        body += [MobileBottleneck(width, expansion, width, stride=1) for _ in range(count)]
    return named_layers(
        stem=conv_norm(3, 64, 3, stride=2),
        depthwise=conv_norm(64, 64, 3, groups=64),
        body=nn.Sequential(*body),
        widen=conv_norm(width, 512, 1),
        output=named_layers(
            pool=named_layers(
                conv=nn.Conv2d(512, 512, 7, groups=512, bias=False), norm=nn.BatchNorm2d(512)
            ),
            flatten=nn.Flatten(),
            linear=nn.Linear(512, embedding_size, bias=False),
            embedding_norm=nn.BatchNorm1d(embedding_size),
        ),
    )


class MobileBottleneck(nn.Module):
    def __init__(self, inputs: int, expansion: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.residual = stride == 1
        self.expand = conv_norm(inputs, expansion, 1)
        self.depthwise = conv_norm(expansion, expansion, 3, stride, groups=expansion)
        self.project = conv_norm(expansion, outputs, 1, activate=False)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.project(self.depthwise(self.expand(x)))
        return x + branch if self.residual else branch


IRESNET_UNITS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 14, 3),
    100: (3, 13, 30, 3),
    200: (6, 26, 60, 6),
}


def iresnet(depth: int, embedding_size: int) -> nn.Module:
    """It differs from the IR network by a BN before each PReLU, and by having no dropout."""
    stem = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    layers, width = {"conv1": stem, "bn1": nn.BatchNorm2d(64), "prelu": PReLU(64)}, 64
    for stage, count in enumerate(IRESNET_UNITS[depth]):
        inputs, width = width, 64 << stage
        rest = (_Unit(width, width, stride=1) for _ in range(count - 1))
        layers[f"layer{stage + 1}"] = nn.Sequential(_Unit(inputs, width, stride=2), *rest)
    features = nn.BatchNorm1d(embedding_size)
    features.weight.requires_grad_(False)  # their files hold it, but it stays 1
    return named_layers(
        **layers,
        bn2=nn.BatchNorm2d(width),
        flatten=nn.Flatten(),
        fc=nn.Linear(width * 7 * 7, embedding_size),
        features=features,
    )


class _Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.bn2, self.prelu = nn.BatchNorm2d(outputs), PReLU(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, stride, padding=1, bias=False)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample.extend([shortcut, nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        return self.bn3(self.conv2(hidden)) + self.downsample(x)
