"""Public image encoders as backbones: timm's, and CLIP, which also embeds words."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from common.encoders import build_encoder, describe, is_clip, is_public, open_clip_model
from common.errors import require

from ..model import FrameEncoder

DEFAULT_CLIP = "timm/vit_base_patch32_clip_224.openai"
"""A quarter of the cost of the one with patches of 16."""
EmbedText = Callable[[str], Tensor]


class Encoder(NamedTuple):
    backbone: FrameEncoder
    side: int
    embed_text: EmbedText | None = None


def names_encoder(checkpoint: Path | str) -> bool:
    name = str(checkpoint)
    return (is_public(name) or is_clip(name)) and not Path(name).is_file()


def load_encoder(name: str, side: int | None) -> Encoder:
    """At `side`, or else at its own size."""
    if is_clip(name):
        return _load_clip(name, side)
    known = describe(name)
    encoder = build_encoder(name, True, side := side or known.image_size, num_classes=0)
    size = getattr(encoder, "head_hidden_size", encoder.num_features)
    return Encoder(FrameEncoder(encoder, (known.mean, known.std), size), side)


def _load_clip(name: str, side: int | None) -> Encoder:
    clip, tokenize = open_clip_model(name, DEFAULT_CLIP)
    known = clip.visual.preprocess_cfg
    own = int(torch.tensor(known["size"]).min())
    require(side in (None, own), f"{name} takes {own} pixels. Drop --cfg, or set that crop_size.")

    @torch.no_grad()
    def embed_text(text: str) -> Tensor:
        require(text.strip(), "--text is empty. Describe what the video shows.")
        tokens = tokenize([text, f"{text} more"])
        require(not tokens[0].equal(tokens[1]), f"--text is longer than {name} reads. Shorten it.")
        return clip.encode_text(tokens[:1], normalize=True)

    backbone = FrameEncoder(clip.visual, (known["mean"], known["std"]), embed_text("a").shape[1])
    return Encoder(backbone, own, embed_text)
