"""CLIP as a classifier that needs no training: each class is the embedding of its description."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.encoders import open_clip_model

DEFAULT = "timm/vit_base_patch16_clip_224.openai"


class ZeroShot(nn.Module):
    """Normalised images to logits: their scaled cosines with each class's prompts."""

    classes: Tensor

    def __init__(self, clip: Any, tokenize: Any, prompts: Mapping[str, Sequence[str]]) -> None:
        super().__init__()
        with torch.no_grad():
            texts = [clip.encode_text(tokenize(each), normalize=True) for each in prompts.values()]
            classes = F.normalize(torch.stack([each.mean(0) for each in texts]))
            self.register_buffer("classes", classes * clip.logit_scale.exp(), persistent=False)
        self.visual, self._prompts = clip.visual, list(prompts.values())

    def get_extra_state(self) -> Tensor:
        """The prompts identify this teacher: their embeddings' last bits vary with the machine."""
        return torch.tensor(list(repr(self._prompts).encode()))

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_of(self.visual(images))

    def logits_of(self, embeddings: Tensor) -> Tensor:
        with torch.autocast(embeddings.device.type, enabled=False):  # close cosines need digits
            return F.normalize(embeddings.float(), dim=-1) @ self.classes.T


def load_clip(name: str, prompts: Mapping[str, Sequence[str]]) -> tuple[ZeroShot, dict[str, Any]]:
    """With its input's size, mean and std."""
    clip, tokenize = open_clip_model(name, DEFAULT)
    return ZeroShot(clip, tokenize, prompts), clip.visual.preprocess_cfg
