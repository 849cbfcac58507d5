"""Page models that keep a line model whole: it reads each row of the page, and the rows unfold."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.options import Checkpointing

from .model import OrigamiNet
from .network.functional import elu, layer_norm
from .network.layout import Layout, ResidualLayout, Size
from .residual import Residual, ResidualNet, conv_norm


def join_rows(logits: Tensor, votes: Tensor, decided: bool) -> Tensor:
    """Rows of logits (B, R, W, K), end to end, as log-probabilities (B, T, K), as in SPAN.

    Several rows see each line. One speaks only if it beats both neighbours, by its count of sure
    characters and its learnt `votes` (B, R, W). So two rows fit into one. Class 1 parts the lines.
    """
    shares = logits.float().softmax(3)
    strength = (shares[..., 1:].amax(3).detach() + votes).sum(2) / 4
    around = F.pad(strength, (1, 1), value=-1e4)
    lead = strength - torch.maximum(around[:, :-2], around[:, 2:])
    speaks = (lead * (100 if decided else 1)).clamp(-12, 12).sigmoid()  # a tie would lose a line
    spoken = F.pad(shares[..., 1:] * speaks[..., None, None], (0, 0, 0, 0, 0, 1))
    characters = spoken[:, :-1:2] + spoken[:, 1::2]
    # Each row ends in a position that is a space or a blank, as the text needs.
    end = F.pad(torch.full_like(characters[:, :, :1, :1], 0.51), (0, characters.shape[3] - 1))
    characters = torch.cat([characters, end], 2).flatten(1, 2)
    blank = (1 - characters.sum(2, keepdim=True)).clamp(1e-6)
    return torch.cat([blank, characters], 2).clamp(1e-20).log()


class _Votes(nn.Linear):
    """It starts at zero, so that a line model reads pages before any training."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 1, bias=False)
        nn.init.zeros_(self.weight)


class ResidualRows(ResidualNet):
    def __init__(self, layout: ResidualLayout, classes: int, dropout: float) -> None:
        super().__init__(layout, classes, dropout)
        self.votes = _Votes(self.channels)

    def forward(self, images: Tensor) -> Tensor:
        features = self.row_features(images).movedim(1, 3)
        return join_rows(self.output(features), self.votes(features)[..., 0], not self.training)


class GatedRows(OrigamiNet):
    def __init__(self, layout: Layout, classes: int, checkpointing: Checkpointing) -> None:
        super().__init__(layout, classes, checkpointing)
        self.votes = _Votes(self.channels)

    def forward(self, images: Tensor) -> Tensor:
        window, step = self.layout.window
        features = layer_norm(self._features(images))
        scores, features = (
            F.avg_pool2d(x.to(images.dtype), (window, 1), (step, 1)).movedim(1, 3)
            for x in (elu(self.output(features)), features)
        )
        logits = F.layer_norm(scores, scores.shape[2:])
        return join_rows(logits, self.votes(features)[..., 0], not self.training)


class Stretch(nn.Module):
    """The paper's resize. Columns are averaged, so none is skipped, and each learns its place."""

    def __init__(self, channels: int, size: Size) -> None:
        super().__init__()
        self.size, self.places = size, nn.Parameter(0.5 * torch.randn(channels, 1, size[1]))

    def forward(self, x: Tensor) -> Tensor:
        x = F.adaptive_avg_pool2d(x, (x.shape[2], self.size[1]))
        return F.interpolate(x, self.size, mode="bilinear") + self.places.to(x.dtype)


class ResidualOrigami(ResidualNet):
    """OrigamiNet's unfolding on the residual encoder: stretch the map, and read down a column."""

    def __init__(self, layout: ResidualLayout, classes: int, dropout: float) -> None:
        super().__init__(layout, classes, dropout)
        width, inner = self.channels // 2, max(1, self.channels // 4)
        self.unfold = nn.Sequential(nn.Sequential(*conv_norm(self.channels, width, 1)))
        for layer in range(layout.layers):
            # A gate, as in the paper's blocks, can pass one column of a row and shut the others.
            conv, norm, _ = conv_norm(inner, 2 * inner, (3, 1), dilation=(1 + layer % 3, 1))
            widen = nn.Conv2d(inner, width, 1)
            nn.init.zeros_(widen.weight)  # it hides nothing at first
            narrow = conv_norm(width, inner, (1, 3))
            self.unfold.append(Residual(*narrow, conv, norm, nn.GLU(1), widen))
            if size := layout.stretches.get(layer):
                self.unfold.append(Stretch(width, size))
        # Averaging the columns leaves one character's signal faint, and a norm brings it back.
        self.norm, self.output = nn.BatchNorm1d(width), nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        column = self.unfold(self.row_features(images)).mean(3)
        return self.output(self.norm(column).transpose(1, 2))
