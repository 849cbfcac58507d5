"""Networks from a clip (B, C, T, H, W) to its features (B, F)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from common.encoders import build_encoder, describe

from .options import BackboneName, Pooling, S3dForm


class Backbone(nn.Module):
    def __init__(
        self,
        name: BackboneName,
        channels: int,
        pooling: Pooling,
        grid: int,
        statistics: tuple[Sequence[float], Sequence[float]] | None = None,
        s3d_form: S3dForm = "torchvision",
    ) -> None:
        """`statistics` are the mean and deviation that its input must be normalised with."""
        super().__init__()
        self.statistics = statistics
        build = {"r2plus1d_18": _r2plus1d_18, "s3d": _s3d, "tiny": _tiny}[name]
        self.body, width = build(channels)
        if name == "s3d" and s3d_form != "torchvision":
            _as_the_authors_s3d(self.body)
        self.pooling, self.grid, self.size = pooling, grid, width * grid**2

    def forward(self, clips: Tensor) -> Tensor:
        return pool(self.body(clips), self.pooling, self.grid)


class FrameEncoder(nn.Module):
    """A public image encoder, averaged over a clip's frames. It sees no motion."""

    def __init__(self, name: str, side: int) -> None:
        super().__init__()
        self.encoder, known = build_encoder(name, True, side, num_classes=0), describe(name)
        self.statistics = known.mean, known.std
        self.size: int = getattr(self.encoder, "head_hidden_size", self.encoder.num_features)

    def forward(self, clips: Tensor) -> Tensor:
        frames = clips.transpose(1, 2)
        return self.encoder(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]).mean(1)


def pool(features: Tensor, pooling: Pooling, grid: int) -> Tensor:
    """Adaptive pooling to 1 × grid × grid, flattened. ONNX lacks torch's layers for it."""
    rows, columns = (
        [slice(cell * side // grid, -(-(cell + 1) * side // grid)) for cell in range(grid)]
        for side in features.shape[3:]
    )
    reduce = Tensor.amax if pooling == "max" else Tensor.mean
    cells = [reduce(features[..., row, column], (2, 3, 4)) for row in rows for column in columns]
    return torch.stack(cells, dim=2).flatten(1)


def _r2plus1d_18(channels: int) -> tuple[nn.Module, int]:
    from torchvision.models.video import r2plus1d_18

    net = r2plus1d_18()
    _keep_channels(net.stem[0], channels)
    return nn.Sequential(net.stem, net.layer1, net.layer2, net.layer3, net.layer4), 512


def _s3d(channels: int) -> tuple[nn.Module, int]:
    from torchvision.models.video import s3d

    body = s3d().features
    for layer in body.modules():
        if isinstance(layer, nn.BatchNorm3d):
            layer.momentum = 0.1  # torchvision's 0.001 is too slow from scratch
    _keep_channels(body[0][0][0], channels)
    return body, 1024


def _as_the_authors_s3d(body: nn.Module) -> None:
    for layer in body.modules():
        if isinstance(layer, nn.BatchNorm3d):
            layer.eps = 1e-5
        elif isinstance(layer, nn.Conv3d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")


def _tiny(channels: int) -> tuple[nn.Module, int]:
    layers: list[nn.Module] = []
    for width, time_stride in ((16, 1), (32, 2), (64, 2)):
        conv = nn.Conv3d(channels, width, 3, (time_stride, 2, 2), padding=1, bias=False)
        layers += [conv, nn.BatchNorm3d(width), nn.ReLU(inplace=True)]
        channels = width
    return nn.Sequential(*layers), channels


def _keep_channels(conv: nn.Conv3d, channels: int) -> None:
    conv.weight = nn.Parameter(conv.weight.detach()[:, :channels].clone())
    conv.in_channels = channels
