"""Building the head, loading trained networks, and embedding faces with them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.checkpoint import (
    WeightsFile,
    load_exactly,
    load_matching,
    open_weights,
    require_finite_weights,
)
from common.distributed import world_size
from common.errors import require, suggest
from common.inference import Inference, Samples
from common.logs import log
from common.normalize import Normalize
from common.precision import use_channels_last
from common.results import mean_over_sets
from common.shards import load_whole_state

from .backbones import build_backbone
from .formats import published
from .heads import MARGINS, Margin, PlainHead
from .options import Config
from .sharded_head import ShardedHead, matches_plain_head

Head = PlainHead | ShardedHead


def build_margin(name: str, scale: float, margin: float | None, easy_margin: bool) -> Margin:
    require(
        name in MARGINS,
        f"--head: there is no {name}.{suggest(name, MARGINS)} Choose from {', '.join(MARGINS)}.",
    )
    options: dict[str, Any] = {} if margin is None else {"margin": margin}
    return MARGINS[name](scale, **options, **({"easy_margin": True} if easy_margin else {}))


def build_head(
    classes: int,
    embedding_size: int,
    margin: Margin,
    focal_gamma: float = 0.0,
    sharded: bool = True,
    sample_rate: float = 1.0,
) -> Head:
    if sharded and classes >= world_size():  # else some rank would have no class
        if matches_plain_head(margin, focal_gamma):
            return ShardedHead(classes, embedding_size, margin, focal_gamma, sample_rate)
        differs = "The sharded head does not give what PlainHead in heads.py gives"
        remedy = "make the same edit in sharded_head.py"
        require(sample_rate == 1, f"{differs}. Drop --sample-rate, or {remedy}.")
        log.warning(f"{differs}, so PlainHead runs. For speed and memory, {remedy}.")
    return PlainHead(classes, embedding_size, margin, focal_gamma)


def _backbone_state(file: WeightsFile) -> dict[str, Tensor]:
    return file.state() if file.is_ours else published.backbone_state(file.contents, file.path)


def describe_network(file: WeightsFile, otherwise: Config) -> Config:
    """Our files hold their options. The keys of others tell the network, and no more."""
    if own := file.options(Config, None):
        return own
    name, size = published.recognise_backbone(_backbone_state(file), file.path)
    return dataclasses.replace(otherwise, backbone=name, embedding_size=size, drop_path=0.0)


def init_backbone(model: nn.Module, path: Path) -> None:
    file = open_weights(path, Config.TASK)
    state = _backbone_state(file)
    if hasattr(model, "timm") and not any(key.startswith("timm.") for key in state):
        state = {f"timm.{key}": value for key, value in state.items()}  # timm's own file
    load_matching(model, state, path)


def init_head(head: Head, path: Path) -> None:
    file = open_weights(path, Config.TASK)
    state = file.get("head", {}) if file.is_ours else published.head_state(file.contents, path)
    require("centres" in state, f"{path} holds no head. Give a file that training wrote.")
    (people, size), own = state["centres"].shape, head.state_dict()
    require(
        (people, size) == (head.classes, head.centres.shape[1]),
        f"{path} has centres of size {size} for {people:,} people, and this run needs size "
        f"{head.centres.shape[1]} for {head.classes:,}. Use the data and --embedding-size that it "
        "was trained with, or drop --init-head.",
    )
    used = {name: value for name, value in state.items() if name in own}
    require_finite_weights(used, path, ())
    load_whole_state(head, own | used)
    log.info(f"Loaded the head's {' and '.join(used)} from {path}.")


class Trained(NamedTuple):
    model: nn.Module
    cfg: Config
    threshold: float | None
    """The squared distance below which validation took two faces for the same person."""


def load_trained(checkpoint: Path | str, cfg: Path | str | None = None) -> Trained:
    """A network in eval mode, with what is known about it.

    The authors' files do not say how their input is normalised. It is taken to be [-1, 1], unless
    `cfg` names a recipe with another `mean` and `std`.
    """
    file = open_weights(checkpoint, Config.TASK)
    options = describe_network(file, file.options(Config, cfg) or Config())
    path, state = file.path, _backbone_state(file)
    validation = file.get("validation", {}).get("last") or {}
    threshold = file.get("threshold", mean_over_sets(validation, "threshold"))
    model = build_backbone(options.backbone, options.embedding_size)
    load_exactly(model, state, path)
    return Trained(model.eval(), options, threshold)


def load_model(checkpoint: Path | str, cfg: Path | str | None = None) -> nn.Module:
    """The backbone in eval mode: a normalised batch (B, 3, 112, 112) to embeddings (B, D)."""
    return load_trained(checkpoint, cfg).model


class Embeddings(NamedTuple):
    vectors: np.ndarray
    """(N, D): for each face the sum of its embedding and its mirror's, not yet normalised."""
    readable: np.ndarray
    """(N,): False for a face that was skipped. Its vector is zero."""


class Embedder:
    """Embeds a set of faces, sharing the work among the ranks."""

    def __init__(self, model: nn.Module, normalize: Normalize, inference: Inference) -> None:
        self.model, self.normalize, self.inference = model, normalize, inference

    @classmethod
    def of(cls, trained: Trained, inference: Inference) -> "Embedder":
        use_channels_last(trained.model.to(inference.device))
        normalize = Normalize(trained.cfg.mean, trained.cfg.std).to(inference.device)
        return cls(trained.model, normalize, inference)

    def __call__(self, faces: Samples) -> Embeddings:
        batches, skipped = self.inference.map(self._embed, faces)
        readable = np.ones(len(faces), bool)
        readable[skipped] = False
        vectors = np.zeros((len(faces), batches[0].shape[1]), np.float32)
        vectors[readable] = torch.cat(batches).numpy()
        return Embeddings(vectors, readable)

    @torch.no_grad()
    def directions(self, crops: Sequence[np.ndarray]) -> np.ndarray:
        """Unit embeddings of one batch of aligned crops, on this rank alone."""
        pixels = torch.from_numpy(np.stack(crops)).to(self.inference.device)
        return unit_length(self._embed(pixels).cpu().numpy())

    def _embed(self, pixels: Tensor) -> Tensor:
        images = self.normalize(pixels)
        return self.model(images).float() + self.model(images.flip(3)).float()


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
