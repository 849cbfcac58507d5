"""The network that pretrains and the classifier that is fine-tuned: building and loading."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.checkpoint import (
    check_checkpoint,
    is_ours,
    load_exactly,
    load_matching,
    read_torch_file,
    rename_keys,
    validated_weights,
)
from common.config import config_from_checkpoint
from common.errors import require
from common.normalize import Normalize

from .backbones import Backbone
from .formats import published
from .formats.flow import FlowSettings
from .options import Config, FinetuneConfig, VideoConfig
from .prototypes import read_prototypes, spread

STATISTICS = {
    "rgb": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "flow": ((0.5, 0.5), (0.226, 0.226)),  # no motion is 0
}
"""Each modality's mean and deviation, for values from 0 to 1."""
_KINETICS = ((0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989))


class VideoNetwork(nn.Module):
    """A backbone for each modality."""

    def __init__(self, backbones: Mapping[str, Backbone]) -> None:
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
        # A shared head too is called once for each modality, so its BN never mixes RGB with flow.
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


def build_backbone(cfg: Config, modality: str) -> Backbone:
    is_kinetics = (modality, cfg.statistics) == ("rgb", "kinetics")
    mean, std = _KINETICS if is_kinetics else STATISTICS[modality]
    return Backbone(cfg.backbone, len(mean), cfg.pooling, cfg.pooling_grid, (mean, std))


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
    model: VideoNetwork
    cfg: Config
    """The options of pretraining, which describe the backbone and its clips."""
    flow: FlowSettings | None
    """How the training flow was computed, if that is known."""
    classes: list[str]
    """Empty unless the model is a classifier."""


def load_trained(checkpoint: Path | str) -> Trained:
    """A checkpoint, an export, or torchvision's r2plus1d_18 or s3d, in eval mode."""
    path = Path(checkpoint)
    stored = published.download(path) if published.is_name(path) else read_torch_file(path)
    if is_ours(stored):
        cfg, state = _runs_of(stored, path)[0], validated_weights(stored)
        modality, classes = stored.get("modality"), stored.get("classes", [])
        flow = stored.get("flow") or stored.get("preprocessing", {}).get("flow")
        if "preprocessing" in stored:  # an export is the backbone, or it and the head in a row
            parts = [(r"^0\.", ""), (r"^1\.", "head.")] if classes else []
            state = rename_keys(state, [*parts, (r"^(?!head\.)", f"backbones.{modality}.")])
    else:
        (cfg, state, classes), modality, flow = published.read(stored, path), "rgb", None
    assert isinstance(cfg, Config)
    with torch.random.fork_rng(devices=[]):  # so that loading leaves a run's first weights alone
        model: VideoNetwork
        if not modality:
            model = build_network(cfg)
        elif classes:
            model = Classifier(modality, build_backbone(cfg, modality), len(classes))
        else:
            model = VideoNetwork({modality: build_backbone(cfg, modality)})
    load_exactly(model, state, path)
    return Trained(model.eval(), cfg, FlowSettings(**flow) if flow else None, classes)


def training_runs(checkpoint: Path) -> list[VideoConfig]:
    """The options of its pretraining, and of its fine-tuning. Other people's weights have none."""
    stored = None if published.is_name(checkpoint) else read_torch_file(checkpoint)
    return _runs_of(stored, checkpoint) if is_ours(stored) else []


def _runs_of(stored: Any, path: Path) -> list[VideoConfig]:
    is_finetuned = "pretraining" in stored
    check_checkpoint(stored, FinetuneConfig.TASK if is_finetuned else Config.TASK, path)
    if not is_finetuned:
        return [config_from_checkpoint(Config, stored, path)]
    pretraining = config_from_checkpoint(Config, {"config": stored["pretraining"]}, path)
    return [pretraining, config_from_checkpoint(FinetuneConfig, stored, path)]


def load_flow_classifier(checkpoint: Path, beside: Trained) -> Trained:
    """The second of two classifiers whose probabilities are averaged."""
    flow = load_trained(checkpoint)
    require(
        (beside.model.modalities, flow.model.modalities) == (("rgb",), ("flow",))
        and flow.classes
        and flow.classes == beside.classes,
        "--checkpoint and --flow-checkpoint must be classifiers of the same classes, from "
        "finetune.py with --modality rgb and --modality flow.",
    )
    return flow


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

    `cfg` is never needed: every file that this task reads describes itself.
    """
    trained = load_trained(checkpoint)
    return trained.model.backbones[choose_modality(trained, modality, checkpoint)]
