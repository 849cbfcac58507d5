"""Label maps from one pass of CLIP. Its class token tells what is there, and its patches where."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats.clip import ZeroShot
from ..teacher import Teacher, explained

_OF_IMAGE, _OF_PATCH = 0.5, 2.0
"""The weights of the two. With more of the first, one object's class spreads over the others."""


def has_patches(model: nn.Module) -> bool:
    """Whether it is a CLIP with open_clip's own transformer, read at its class token."""
    visual = model.visual if isinstance(model, ZeroShot) else None
    return getattr(visual, "pool_type", None) == "tok" and not getattr(visual, "attn_pool", None)


class PatchTeacher(Teacher):
    def describe(self) -> dict[str, Any]:
        return super().describe() | {"patches": [_OF_IMAGE, _OF_PATCH]}

    def located_logits(self, images: Tensor) -> Tensor:
        with explained(self._model, f"label patches at {images.shape[-1]} pixels"):
            logits = self._network.run(_logits_of_tokens, images)
        side = round((logits.shape[1] - 1) ** 0.5)
        patches = logits[:, 1:].mT.unflatten(2, (side, side))
        # Patches favour some classes everywhere. Each image is centred on its own, so that its map
        # depends on no other, and so not on how the classes are balanced.
        patches = patches - patches.mean((2, 3), keepdim=True)
        # A single patch's noise would fill the top k.
        patches = F.avg_pool2d(patches, 3, 1, 1, count_include_pad=False)
        return _OF_IMAGE * logits[:, :1, None] + _OF_PATCH * patches.movedim(1, 3)


def _logits_of_tokens(clip: Any, images: Tensor) -> Tensor:
    """(B, 1 + patches, classes). The last block passes on each patch's own value, and no more."""
    net = clip.visual
    *blocks, last = net.transformer.resblocks
    patches, places = net.conv1(images), net.positional_embedding
    grid = places[1:].T.unflatten(1, net.grid_size)[None]
    patches = patches + F.interpolate(grid, patches.shape[2:], mode="bicubic", antialias=True)
    first = (net.class_embedding + places[0]).expand(len(images), 1, -1)
    tokens = net.ln_pre(torch.cat([first, patches.flatten(2).mT], 1))
    for block in blocks:
        tokens = block(tokens)
    normed, attention = last.ln_1(tokens), last.attn
    whole = tokens[:, :1] + last.ls_1(last.attention(normed[:, :1], normed, normed))
    whole = whole + last.ls_2(last.mlp(last.ln_2(whole)))
    weight, bias = attention.in_proj_weight.chunk(3)[2], attention.in_proj_bias.chunk(3)[2]
    values = attention.out_proj(F.linear(normed[:, 1:], weight, bias))
    return clip.logits_of(net.ln_post(torch.cat([whole, values], 1)) @ net.proj)
