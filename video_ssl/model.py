"""The network that pretrains, and the classifier that is fine-tuned."""

import copy
import itertools
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.colors import Normalize

from .backbones import Backbone, FrameEncoder
from .views import VIEWS

STATISTICS = {name: view.statistics for name, view in VIEWS.items()}


class VideoNetwork(nn.Module):
    """A backbone for each modality."""

    def __init__(self, backbones: Mapping[str, Backbone | FrameEncoder]) -> None:
        super().__init__()
        self.modalities = tuple(backbones)
        self.feature_size = backbones[self.modalities[0]].size
        self.backbones = nn.ModuleDict(backbones)
        self.normalize = nn.ModuleDict(
            {name: Normalize(*(b.statistics or STATISTICS[name])) for name, b in backbones.items()}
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
        shared_head: bool = True,
        averages: bool = False,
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
        *(nn.Linear(inputs, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU(inplace=True)),
        *(nn.Linear(hidden, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU(inplace=True)),
        nn.Linear(hidden, outputs),
    )


class Classifier(VideoNetwork):
    def __init__(self, modality: str, backbone: Backbone, classes: int, dropout: float = 0) -> None:
        super().__init__({modality: backbone})
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(backbone.size, classes))

    def forward(self, clips: Tensor) -> Tensor:
        """uint8 (video, clip, T, H, W, C) to the mean of each video's logits."""
        return self.head(self.features(self.modalities[0], clips)).mean(1)
