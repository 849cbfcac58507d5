"""Label maps from crops. Any classifier is localized once it is shown a part of the image alone."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.options import PrecisionName

from ..teacher import Teacher, ends_in_average_pooling, explained
from ..weights import Trained
from .patch_teacher import PatchTeacher, has_patches

DEFAULT_GRIDS = (4,)


def crop_boxes(grids: Sequence[int]) -> Tensor:
    """(crops, 4) fractions (x1, y1, x2, y2): for each N, N × N crops that overlap by half."""
    return torch.cat(
        [
            torch.tensor([[x, y, x + 2, y + 2]]) / (n + 1)
            for n in grids
            for y, x in itertools.product(range(n), repeat=2)
        ]
    )


def cell_shares(boxes: Tensor, cells: int) -> Tensor:
    """(cells, cells, crops): each crop's say in each cell. It fades from its centre to its edge."""
    centres = (torch.arange(cells)[:, None, None] + 0.5) / cells
    start, end = boxes[:, :2], boxes[:, 2:]
    x, y = (torch.minimum(centres - start, end - centres) / (end - start)).clamp_min(0).unbind(2)
    return F.normalize(y[:, None] * x[None], p=1, dim=2)


class CropTeacher(Teacher):
    """Classifies overlapping crops, each at the teacher's size, and blends their logits."""

    def __init__(
        self,
        classifier: Trained,
        device: torch.device,
        outputs: list[list[int]] | None = None,
        size: int | None = None,
        top_k: int | None = None,
        temperature: float = 1.0,
        precision: PrecisionName = "auto",
        grids: Sequence[int] = DEFAULT_GRIDS,
    ) -> None:
        super().__init__(classifier, device, outputs, size, top_k, temperature, precision)
        self._grids, self._crop_size = sorted(set(grids)), self.size
        finest, boxes = max(grids), crop_boxes(self._grids)
        self.size = -(-self._crop_size * (finest + 1) // 2)  # so that no crop is enlarged
        self.passes, self._corners = len(boxes), (boxes * self.size).round().long().tolist()
        self._shares = cell_shares(boxes, 2 * finest + 2 if finest > 1 else 1).to(self._device)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"size": self._crop_size, "crops": self._grids}

    def located_logits(self, images: Tensor) -> Tensor:
        size = self._crop_size
        crops = [
            F.interpolate(
                images[..., top:bottom, left:right], size, mode="bilinear", antialias=True
            )
            for left, top, right, bottom in self._corners
        ]
        with explained(self._model, f"take crops of {size} pixels"):
            logits = self._network(torch.cat(crops)).unflatten(0, (len(crops), -1))
        return torch.einsum("yxn,nbc->byxc", self._shares, logits.float())


def usual_teacher(classifier: Trained) -> type[Teacher]:
    """Crops cost many passes, so they serve only where one pass cannot."""
    if has_patches(classifier.model):
        return PatchTeacher
    pools = ends_in_average_pooling(classifier.model, classifier.preprocessing.size)
    return Teacher if pools else CropTeacher
