"""Building a network from the options, and initialising and loading it."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.checkpoint import check_checkpoint, is_ours, read_torch_file, validated_weights
from common.config import config_from_checkpoint, config_from_recipe
from common.doubts import going_on
from common.errors import UserError, require
from common.weights import WeightsFile, load_exactly, load_matching, rename_keys

from .formats import published
from .formats.encoders import EmbedText, load_encoder, names_encoder
from .formats.prepared import FlowSettings
from .goca import prototype_spread_loss
from .model import Backbone, Classifier, ClusterNetwork, VideoNetwork
from .options import Config, FinetuneConfig, VideoConfig
from .views import view_called

_KINETICS = ((0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989))


def build_backbone(cfg: Config, modality: str) -> Backbone:
    is_kinetics = (modality, cfg.statistics) == ("rgb", "kinetics")
    mean, std = _KINETICS if is_kinetics else view_called(modality).statistics
    return Backbone(cfg.backbone, cfg.pooling, cfg.pooling_grid, (mean, std), cfg.s3d_form)


def choose_open_options(cfg: Config) -> dict[str, Any]:
    """An S3D keeps the form that the weights of --init were trained in."""
    if "s3d_form" not in cfg.left_open():
        return {}
    theirs = load_trainable(cfg.init).cfg if cfg.init else None
    return {"s3d_form": theirs.s3d_form if theirs and theirs.backbone == "s3d" else "authors"}


def build_network(cfg: Config) -> ClusterNetwork:
    return ClusterNetwork(
        {modality: build_backbone(cfg, modality) for modality in cfg.modalities},
        cfg.hidden_size,
        cfg.embedding_size,
        cfg.prototypes,
        shared_head=cfg.shared_head,
        averages=cfg.mode == "average",
    )


def init_network(model: ClusterNetwork, init: Path | None, prototype_file: Path | None) -> None:
    """Spread the prototypes. Then `init` replaces what it fits, and last `prototype_file`."""
    prototypes = model.prototypes.detach()
    if not prototype_file:
        prototypes.copy_(spread(prototypes))
    if init:
        with going_on(True):  # an edited network may start from the old one's weights
            state = load_trainable(init).model.state_dict()
        load_matching(model, state, init)
    if prototype_file:
        prototypes.copy_(read_prototypes(prototype_file, *prototypes.shape))


_SPREADING_STEPS = 200


def spread(prototypes: Tensor) -> Tensor:
    """Move unit rows (K, D) apart, by projected gradient descent on `prototype_spread_loss`."""
    for step in range(_SPREADING_STEPS):
        prototypes = prototypes.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(prototype_spread_loss(prototypes), prototypes)
        rate = 0.1 * len(prototypes) * (1 - step / _SPREADING_STEPS) ** 2
        prototypes = F.normalize(prototypes - rate * gradient, dim=1)
    return prototypes.detach()


def read_prototypes(path: Path, count: int, size: int) -> Tensor:
    require(path.is_file(), f"--prototype-file: no file {path}. Check the path.")
    try:
        rows = torch.from_numpy(np.load(path, mmap_mode="r").astype(np.float32).view(np.ndarray))
    except Exception:  # a damaged header raises many kinds
        raise UserError(f"{path} is not an array of numbers. Write it with numpy.save.") from None
    require(
        rows.shape == (count, size),
        f"{path} has the shape {tuple(rows.shape)}, not ({count}, {size}). "
        "Make --prototypes and --embedding-size its rows and columns.",
    )
    lengths = rows.norm(dim=1, keepdim=True)
    require(
        lengths.isfinite().all() and lengths.all(),
        f"{path} has a row that is zero or not finite. Give each prototype a direction.",
    )
    return rows / lengths


class Trained(NamedTuple):
    model: VideoNetwork
    cfg: Config
    """The options of pretraining, which describe the backbone and its clips."""
    flow: FlowSettings | None
    """How the training flow was computed, if that is known."""
    classes: list[str]
    """Empty unless the model is a classifier."""
    takes_stills: bool = False
    """An image encoder that no recipe gives clips."""
    embed_text: EmbedText | None = None

    def clips(self, asked: int | None) -> int | None:
        """How many stand for a video, as `Views` takes it."""
        return asked or (None if self.takes_stills else 10)


def load_trained(checkpoint: Path | str, cfg: Path | str | None = None) -> Trained:
    """What `load_trainable` takes, or an image encoder, whose clips the recipe `cfg` may shape."""
    if not names_encoder(checkpoint):
        return load_trainable(checkpoint)
    recipe = config_from_recipe(Config, cfg) if cfg else None
    backbone, side, embed_text = load_encoder(str(checkpoint), recipe.crop_size if recipe else None)
    # Saved galleries name their model by these values.
    clips = recipe or Config(long_frames=2, stride=4, crop_size=side, short_side=(side, side))
    model = VideoNetwork({"rgb": backbone}).eval()
    return Trained(model, dataclasses.replace(clips, data=None), None, [], not recipe, embed_text)


def load_trainable(checkpoint: Path | str) -> Trained:
    """A checkpoint, an export, or torchvision's r2plus1d_18 or s3d, in eval mode."""
    require(
        not names_encoder(checkpoint),
        f"{checkpoint} is an image encoder, which only evaluate.py and predict.py take. "
        "Give a checkpoint, or torchvision's r2plus1d_18 or s3d.",
    )
    path = Path(checkpoint)
    stored = published.download(path) if published.is_name(path) else read_torch_file(path)
    is_export = is_ours(stored) and "preprocessing" in stored
    if is_ours(stored):
        cfg, state = _runs_of(stored, path)[0], validated_weights(stored)
        modality, classes = stored.get("modality"), stored.get("classes", [])
        flow = stored.get("flow") or stored.get("preprocessing", {}).get("flow")
        if is_export:  # an export is the backbone, or it and the head in a row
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
    saved = exported_part(model, modality) if is_export else model
    WeightsFile(path, stored, is_ours(stored)).require_same_code(saved)
    return Trained(model.eval(), cfg, FlowSettings(**flow) if flow else None, classes)


def exported_part(model: VideoNetwork, modality: str) -> nn.Module:
    backbone = model.backbones[modality]
    return nn.Sequential(backbone, model.head) if isinstance(model, Classifier) else backbone


def small_clips(cfg: Config, modality: str) -> Tensor:
    frames, side = min(cfg.long_frames, 8), min(cfg.crop_size, 64)
    channels = len(view_called(modality).statistics[0])
    return torch.empty(1, 1, frames, side, side, channels, dtype=torch.uint8)


def training_runs(checkpoint: Path) -> list[VideoConfig]:
    """The options of its pretraining, and of its fine-tuning. Other people's weights have none."""
    is_name = published.is_name(checkpoint) or names_encoder(checkpoint)
    stored = None if is_name else read_torch_file(checkpoint)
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
        beside.model.modalities == ("rgb",) != flow.model.modalities
        and flow.classes
        and flow.classes == beside.classes,
        "--checkpoint and --flow-checkpoint must be classifiers of the same classes, from "
        "finetune.py with --modality rgb and with the second view's.",
    )
    return flow


def choose_modality(trained: Trained, modality: str | None, path: Path | str) -> str:
    known = trained.model.modalities
    require(
        modality in (None, *known),
        f"{path} has no {modality} backbone. Use --modality {' or '.join(known)}.",
    )
    return modality or known[0]


def load_model(
    checkpoint: Path | str, cfg: Path | str | None = None, modality: str | None = None
) -> nn.Module:
    """A backbone in eval mode, by default RGB's: normalised (B, C, T, H, W) to features (B, F).

    Every file that this task reads describes itself, so `cfg` is only for an image encoder.
    """
    trained = load_trained(checkpoint, cfg)
    return trained.model.backbones[choose_modality(trained, modality, checkpoint)]
