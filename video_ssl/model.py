"""The backbones, the network that pretrains, and the classifier that is fine-tuned."""

import copy
import itertools
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.colors import Normalize

from .options import BackboneName, Pooling, S3dForm

Statistics = tuple[Sequence[float], Sequence[float]]


class Backbone(nn.Module):
    """From a clip (B, C, T, H, W) to its features (B, F)."""

    def __init__(
        self,
        name: BackboneName,
        pooling: Pooling,
        grid: int,
        statistics: Statistics,
        s3d_form: S3dForm,
    ) -> None:
        """`statistics` are the mean and deviation that its input must be normalised with."""
        super().__init__()
        self.statistics = statistics
        build = {"r2plus1d_18": _r2plus1d_18, "s3d": _s3d, "tiny": _tiny}[name]
        self.body, width = build(len(statistics[0]))
        if name == "s3d" and s3d_form != "torchvision":
            _as_the_authors_s3d(self.body)
        self.pooling, self.grid, self.size = pooling, grid, width * grid**2

    def forward(self, clips: Tensor) -> Tensor:
        return pool(self.body(clips), self.pooling, self.grid)


class FrameEncoder(nn.Module):
    """A public image encoder, averaged over a clip's frames. It sees no motion."""

    def __init__(self, encoder: nn.Module, statistics: Statistics, size: int) -> None:
        super().__init__()
        self.encoder, self.statistics, self.size = encoder, statistics, size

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


class VideoNetwork(nn.Module):
    """A backbone for each modality."""

    def __init__(self, backbones: Mapping[str, Backbone | FrameEncoder]) -> None:
        super().__init__()
        self.modalities = tuple(backbones)
        self.feature_size = backbones[self.modalities[0]].size
        self.backbones = nn.ModuleDict(backbones)
        self.normalize = nn.ModuleDict(
            {name: Normalize(*backbone.statistics) for name, backbone in backbones.items()}
        )

    def features(self, modality: str, clips: Tensor) -> Tensor:
        """uint8 (video, clip, T, H, W, C) to (video, clip, F)."""
        normalized = self.normalize[modality](clips.flatten(0, 1))
        return self.backbones[modality](normalized).unflatten(0, clips.shape[:2])


class ClusterNetwork(VideoNetwork):
    """Backbones, projection heads, and the prototypes that all modalities share."""

    def __init__(
        self,
        backbones: Mapping[str, Backbone],
        hidden_size: int,
        embedding_size: int,
        prototypes: int,
        shared_head: bool,
        averages: bool,
    ) -> None:
        super().__init__(backbones)
        self.averages = averages
        self.streams = 1 if averages else len(backbones)
        self.heads = nn.ModuleList(
            _projection_head(self.feature_size, hidden_size, embedding_size)
            for _ in range(1 if shared_head else self.streams)
        )
        self.prototypes = nn.Parameter(F.normalize(torch.randn(prototypes, embedding_size), dim=1))

    def forward(self, clips: Mapping[str, Sequence[Tensor]]) -> Tensor:
        """Each modality's clips, in groups of one length, to (modality, clip, video, D)."""
        features = [
            torch.cat([self.features(modality, group) for group in clips[modality]], dim=1)
            for modality in self.modalities
        ]
        return self.project(torch.stack(features).transpose(1, 2))

    def project(self, features: Tensor, heads: Sequence[nn.Module] | None = None) -> Tensor:
        """(modality, ..., F) to unit float32 embeddings. Averaged modalities become one."""
        if self.averages:
            features = features.mean(0, keepdim=True)
        # A shared head too is called once for each modality, so its BN never mixes the views.
        pairs = zip(features, itertools.cycle(heads or self.heads))
        rows = [head(part.flatten(0, -2)) for part, head in pairs]
        return F.normalize(torch.cat(rows).float(), dim=1).unflatten(0, features.shape[:-1])

    def project_set(self, features: Tensor) -> Tensor:
        """`project` in eval mode. A shared head's running statistics fit neither modality, so its
        BN takes those of the features that it is given."""
        if len(self.heads) == self.streams or features[0].shape[:-1].numel() == 1:
            return self.project(features)
        head = torch.func.replace_all_batch_norm_modules_(copy.deepcopy(self.heads[0]))
        return self.project(features, [head])

    @torch.no_grad()
    def normalize_prototypes(self) -> None:
        self.prototypes.copy_(F.normalize(self.prototypes, dim=1))


def _projection_head(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, outputs),
    )


class Classifier(VideoNetwork):
    def __init__(self, modality: str, backbone: Backbone, classes: int, dropout: float = 0) -> None:
        super().__init__({modality: backbone})
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(backbone.size, classes))

    def forward(self, clips: Tensor) -> Tensor:
        """uint8 (video, clip, T, H, W, C) to the mean of each video's logits."""
        return self.head(self.features(self.modalities[0], clips)).mean(1)
