"""Where a face raised the probability of fake. Attention only tells where the network looked."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model import Backbone, Network
from ..options import Config


def evidence_maps(model: Network, images: Tensor) -> Tensor:
    """B × H × W: what each pixel adds to the log-odds of fake, to first order. Below 0 says real.

    It is gradient × activation, summed over channels. The network must be in eval mode.
    """
    maps: list[Tensor] = []

    def keep(module: nn.Module, inputs: Any, outputs: Tensor | list[Tensor]) -> Any:
        several = outputs if isinstance(outputs, list) else [outputs]
        # Detached, so that the backward pass ends here.
        maps.extend(each.detach().requires_grad_() for each in several)
        copies = [each.clone() for each in maps]
        return copies if isinstance(outputs, list) else copies[0]

    with _explained_part(model).register_forward_hook(keep), torch.enable_grad():
        logits = model(images)
        log_odds = logits[:, 1:].logsumexp(1) - logits[:, 0]
        gradients = torch.autograd.grad(log_odds.sum(), maps)

    total = torch.zeros_like(images[:, :1])
    for features, gradient in zip(maps, gradients, strict=True):
        shares = (features.detach() * gradient).sum(1, keepdim=True)
        spread = F.interpolate(shares, images.shape[2:], mode="bilinear")
        total += spread * shares[0].numel() / spread[0].numel()
    return total[:, 0]


def _explained_part(model: Network) -> nn.Module:
    """A public encoder's outputs, or else a shallow stage.

    Each cell of a deep stage sees most of the face. Once the network has been trained as a whole,
    its place says little about where a mark was.
    """
    if not isinstance(model.backbone, Backbone):
        return model.backbone
    stages = [stage for name, stage in model.backbone.items() if name == Config.feature_layer]
    return (stages or list(model.backbone.values()))[-1]  # a trunk may end earlier
