"""InsightFace's iResNets, under the key names of its `arcface_torch` files."""

from collections import OrderedDict

from torch import Tensor, nn

from .prelu import PReLU

IRESNET_UNITS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 14, 3),
    100: (3, 13, 30, 3),
    200: (6, 26, 60, 6),
}


def iresnet(depth: int, embedding_size: int) -> nn.Module:
    """It differs from the IR network by a BN before each PReLU, and by having no dropout."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 64, 3, padding=1, bias=False), bn1=nn.BatchNorm2d(64), prelu=PReLU(64)
    )
    width = 64
    for stage, count in enumerate(IRESNET_UNITS[depth]):
        inputs, width = width, 64 << stage
        rest = (_Unit(width, width, stride=1) for _ in range(count - 1))
        layers[f"layer{stage + 1}"] = nn.Sequential(_Unit(inputs, width, stride=2), *rest)
    features = nn.BatchNorm1d(embedding_size)
    features.weight.requires_grad_(False)  # their files hold it, but it stays 1
    layers.update(
        bn2=nn.BatchNorm2d(width),
        flatten=nn.Flatten(),
        fc=nn.Linear(width * 7 * 7, embedding_size),
        features=features,
    )
    return nn.Sequential(layers)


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
