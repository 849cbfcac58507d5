"""Building a network from the options, and loading a trained one."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from common.checkpoint import check_checkpoint, is_ours, read_torch_file
from common.config import config_from_checkpoint
from common.errors import require
from common.weights import load_exactly, load_matching

from .backbones import Backbone
from .flow import FlowSettings
from .networks import STATISTICS, Classifier, ClusterNetwork
from .options import Config, FinetuneConfig
from .prototypes import read_prototypes, spread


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
    load_exactly(model, stored["model"], path)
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
