"""Where a face raised the probability of fake. Attention only tells where the network looked."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .model import Network, PlainClassifier, Trunk


def evidence_maps(model: Network, images: Tensor) -> Tensor:
    """B × H × W: each pixel's share of the log-odds of fake, to first order. Below 0 says real.

    It is gradient × activation at the feature maps that the network pools over space, which for a
    plain backbone is the class activation map. The network must be in eval mode.
    """
    pooled: list[Tensor] = []

    def keep(place: int) -> Any:
        def hook(module: Any, inputs: Any, outputs: Any) -> list[Tensor]:
            outputs = [each.detach() for each in outputs]  # so the backward pass ends here
            pooled.append(outputs[place].requires_grad_())
            return outputs

        return hook

    # The backbone's last tap is pooled, unless it is a trunk's, which only feeds the textures.
    places: dict[Any, int] = {} if isinstance(model, Trunk) else {model.backbone: -1}
    places |= {model.texture: 0} if not isinstance(model, PlainClassifier) else {}
    hooks = [module.register_forward_hook(keep(place)) for module, place in places.items()]
    try:
        with torch.enable_grad():
            logits = model(images)
            log_odds = logits[:, 1:].logsumexp(1) - logits[:, 0]
            gradients = torch.autograd.grad(log_odds.sum(), pooled)
    finally:
        for hook in hooks:
            hook.remove()

    total = torch.zeros_like(images[:, :1])
    for features, gradient in zip(pooled, gradients, strict=True):
        shares = (features.detach() * gradient).sum(1, keepdim=True)
        spread = F.interpolate(shares, images.shape[2:], mode="bilinear")
        total += spread * shares[0].numel() / spread[0].numel()
    return total[:, 0]
