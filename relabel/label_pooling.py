"""Label pooling: the target of a crop, from the label map under it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pool_labels(maps: Tensor, boxes: Tensor, num_classes: int) -> Tensor:
    """Probabilities (B, classes) for crops (B, 4), given as fractions (x1, y1, x2, y2).

    `maps` is (B, 2, k, H, W): each location's top k logits, then their classes. The result is the
    softmax of `roi_align` on the dense map, which is zero outside the top k. That is linear,
    so it takes one weight for each cell and no dense map.
    """
    logits, classes = maps.unbind(1)
    weighted = logits * _cell_weights(boxes, *maps.shape[3:])[:, None]
    pooled = weighted.new_zeros(len(maps), num_classes)
    return pooled.scatter_add_(1, classes.long().flatten(1), weighted.flatten(1)).softmax(1)


def whole_images(maps: Tensor) -> Tensor:
    """The boxes that give each map's global label."""
    return F.pad(maps.new_ones(len(maps), 2), (2, 0))


def roi_align(maps: Tensor, boxes: Tensor) -> Tensor:
    """Into one cell. Under --deterministic, torchvision's wrapper would start a compiler."""
    import torchvision  # noqa: F401 (it registers the kernel)

    scale, height, width, sampling_ratio, aligned = 1.0, 1, 1, -1, False
    return torch.ops.torchvision.roi_align(
        maps, boxes, scale, height, width, sampling_ratio, aligned
    )


def _cell_weights(boxes: Tensor, height: int, width: int) -> Tensor:
    """(B, H, W): what each cell adds to `roi_align`'s mean. A row's share times a column's."""
    lines = torch.eye(height + width, device=boxes.device)
    stripes = lines[:, :height, None] + lines[:, None, height:]  # a channel for each row and column
    x, y = boxes.float().unflatten(1, (2, 2)).unbind(2)
    cells = torch.stack([x * width, y * height], dim=2).flatten(1) - 0.5
    shares = roi_align(stripes[None], F.pad(cells, (1, 0))).flatten(1)
    rows, columns = shares.split([height, width], dim=1)
    # Both count only the samples that fall on the map, so their product has that share twice.
    on_the_map = rows.sum(1, keepdim=True).clamp_min(1e-12)
    return (rows / on_the_map)[:, :, None] * columns[:, None, :]
