"""The network that pretrains and the classifier that is fine-tuned: building and loading."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.checkpoint import (
    check_checkpoint,
    is_ours,
    load_exactly,
    load_matching,
    read_torch_file,
    validated_weights,
)
from common.config import config_from_checkpoint
from common.errors import require
from common.normalize import Normalize

from .backbones import Backbone
from .formats.flow import FlowSettings
from .options import Config, FinetuneConfig
from .prototypes import read_prototypes, spread

STATISTICS = {
    "rgb": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "flow": ((0.5, 0.5), (0.226, 0.226)),  # no motion is 0
}
"""Each modality's mean and deviation, for values from 0 to 1."""


class VideoNetwork(nn.Module):
    """A backbone for each modality."""

    def __init__(self, backbones: Mapping[str, Backbone]) -> None:
        super().__init__()
        self.modalities = tuple(backbones)
        self.feature_size = backbones[self.modalities[0]].size
        self.backbones = nn.ModuleDict(backbones)
        self.normalize = nn.ModuleDict({name: Normalize(*STATISTICS[name]) for name in backbones})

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

    def project(self, features: Tensor) -> Tensor:
        """(modality, ..., F) to unit float32 embeddings. Averaged modalities become one."""
        if self.averages:
            features = features.mean(0, keepdim=True)
        parts = features.chunk(len(self.heads))
        rows = [head(part.flatten(0, -2)) for head, part in zip(self.heads, parts, strict=True)]
        return F.normalize(torch.cat(rows).float(), dim=1).unflatten(0, features.shape[:-1])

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


def build_backbone(cfg: Config, modality: str) -> Backbone:
    channels = len(STATISTICS[modality][0])
    return Backbone(cfg.backbone, channels, cfg.pooling, cfg.pooling_grid)


def build_network(cfg: Config) -> ClusterNetwork:
    return ClusterNetwork(
        {modality: build_backbone(cfg, modality) for modality in cfg.modalities},
        *(cfg.hidden_size, cfg.embedding_size, cfg.prototypes),
        shared_head=cfg.shared_head,
        averages=cfg.mode == "average",
    )


def init_network(model: ClusterNetwork, init: Path | None, prototype_file: Path | None) -> None:
    """Spread the prototypes. Then `init` replaces what it fits, and last `prototype_file`."""
    prototypes = model.prototypes.detach()
    if not prototype_file:
        prototypes.copy_(spread(prototypes))
    if init:
        load_matching(model, load_trained(init).model.state_dict(), init)
    if prototype_file:
        prototypes.copy_(read_prototypes(prototype_file, *prototypes.shape))


class Trained(NamedTuple):
    model: ClusterNetwork | Classifier
    cfg: Config
    """The options of pretraining, which describe the backbone and its clips."""
    flow: FlowSettings | None
    """How the training flow was computed, if that is known."""
    classes: list[str]
    """Empty unless the model is fine-tuned."""


def load_trained(checkpoint: Path | str) -> Trained:
    """A pretrained or fine-tuned network in eval mode, with what is known about it."""
    path = Path(checkpoint)
    stored = read_torch_file(path)
    require(is_ours(stored), f"{path} is not ours. Give a checkpoint of train.py or finetune.py.")
    check_checkpoint(stored, FinetuneConfig.TASK if "pretraining" in stored else Config.TASK, path)
    require(
        "preprocessing" not in stored,
        f"{path} is an export of one backbone. Give the checkpoint that it was made from.",
    )
    model: ClusterNetwork | Classifier
    with torch.random.fork_rng(devices=[]):  # so that loading leaves a run's first weights alone
        if stored.get("task") == FinetuneConfig.TASK:
            cfg = config_from_checkpoint(Config, {"config": stored["pretraining"]}, path)
            modality = stored["modality"]
            model = Classifier(modality, build_backbone(cfg, modality), len(stored["classes"]))
        else:
            cfg = config_from_checkpoint(Config, stored, path)
            model = build_network(cfg)
    load_exactly(model, validated_weights(stored), path)
    flow = FlowSettings(**stored["flow"]) if stored.get("flow") else None
    return Trained(model.eval(), cfg, flow, stored.get("classes", []))


def choose_modality(trained: Trained, modality: str | None, path: Path | str) -> str:
    known = trained.model.modalities
    require(
        modality in (None, *known),
        f"{path} has no {modality} backbone. Use --modality {known[0]}, or another checkpoint.",
    )
    return modality or known[0]


def load_model(
    checkpoint: Path | str, cfg: Path | str | None = None, modality: str | None = None
) -> nn.Module:
    """A backbone in eval mode, by default RGB's: normalised (B, C, T, H, W) to features (B, F).

    `cfg` is never needed, as the authors published no weights.
    """
    trained = load_trained(checkpoint)
    return trained.model.backbones[choose_modality(trained, modality, checkpoint)]
