"""What a release offered, and nothing here uses any more."""

from collections.abc import Iterable
from typing import Literal

from torch import Tensor, nn

from common import tuning
from common.errors import require

from ..model import Network
from ..options import AgdaMode, Config
from ..train import _TrainingLoss
from ..weights import groups_of

BackboneName = Literal[
    "efficientnet_b0", "efficientnet_b1", "efficientnet_b2", "efficientnet_b3", "efficientnet_b4",
    "efficientnet_b5", "efficientnet_b6", "efficientnet_b7", "xception", "tiny",
]  # fmt: skip


def loss_terms(
    model: Network, images: Tensor, labels: Tensor, mode: AgdaMode | None
) -> tuple[dict[str, Tensor], Tensor]:
    """The unweighted terms, and the logits. Without a mode for AGDA there is no second pass."""
    cfg = Config(agda=mode) if mode else Config(augmented_weight=0.0)
    return _TrainingLoss(model, cfg, lambda function: function)(images, labels)[1:]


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
    tuning.freeze(groups_of(model), names)
    require(any(p.requires_grad for p in model.parameters()), "--freeze leaves nothing to train.")
