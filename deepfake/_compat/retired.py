"""What a release offered, and nothing here uses any more."""

from collections.abc import Iterable

import torch.nn.functional as F
from torch import Tensor, nn

from common import weights
from common.errors import require

from .. import agda
from ..model import MultiAttentionNetwork, Network
from ..options import AgdaMode
from ..weights import groups_of


def loss_terms(
    model: Network, images: Tensor, labels: Tensor, mode: AgdaMode | None
) -> tuple[dict[str, Tensor], Tensor]:
    """The unweighted terms, and the logits. Without a mode for AGDA there is no second pass."""
    if not isinstance(model, MultiAttentionNetwork):
        logits = model(images)
        return {"class_loss": F.cross_entropy(logits, labels)}, logits

    first = model(images, details=True)
    terms = {
        "class_loss": F.cross_entropy(first.logits, labels),
        "independence_loss": model.independence(first.regional, labels),
    }
    if mode:
        degraded, drawn = agda.augment(images, first.attention, mode)
        second = model(degraded, details=True)
        model.independence.move_centres(second.regional.detach(), labels)
        terms["augmented_loss"] = F.cross_entropy(second.logits, labels)
        terms["match_loss"] = agda.match_loss(first.regional, second.regional, drawn)
    return terms, first.logits


class GroupedConv(nn.Conv2d):
    """Keeps the size of its input."""

    def __init__(self, inputs: int, outputs: int, kernel: int, groups: int) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2, groups=groups)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features)


class DepthwiseConv(nn.Conv2d):
    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features)


def freeze(model: Network, names: Iterable[str]) -> None:
    weights.freeze(groups_of(model), names)
    require(any(p.requires_grad for p in model.parameters()), "--freeze leaves nothing to train.")
