"""The network for export. Today it is the one that trains."""

import copy

from torch import Tensor, nn

from .origami import OrigamiNet


class StockNet(nn.Module):
    def __init__(self, model: OrigamiNet) -> None:
        super().__init__()
        self.net = copy.deepcopy(model)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)
