"""Label pooling: the target of a crop, from the label map under it."""

import torch
from torch import Tensor


def pool_labels(maps: Tensor, boxes: Tensor, num_classes: int) -> Tensor:
    """Probabilities (B, classes) for crops (B, 4), given as fractions (x1, y1, x2, y2).

    `maps` is (B, 2, k, H, W): each location's top k logits, then their classes. The result is the
    softmax of `roi_align` on the dense map, which is zero outside the top k. That pooling is linear
    and separable, so it takes one weight for each cell and no dense map.
    """
    logits, classes = maps.unbind(1)
    x1, y1, x2, y2 = boxes.float().unbind(1)
    rows = _cell_weights(y1, y2, maps.shape[3])
    columns = _cell_weights(x1, x2, maps.shape[4])
    weighted = logits * (rows[:, :, None] * columns[:, None, :])[:, None]
    pooled = weighted.new_zeros(len(maps), num_classes)
    return pooled.scatter_add_(1, classes.long().flatten(1), weighted.flatten(1)).softmax(1)


def _cell_weights(low: Tensor, high: Tensor, size: int) -> Tensor:
    """(B, size): what each cell of one axis adds to the mean of `roi_align`'s samples."""
    start = low[:, None] * size - 0.5
    width = (high[:, None] * size - 0.5 - start).clamp_min(1)
    count = width.ceil()
    # However large a box is, no more than size + 5 of its samples come near the map.
    first_near = ((-1 - start) * count / width - 0.5).floor().clamp_min(0)
    numbers = first_near + torch.arange(size + 5, device=low.device)
    positions = start + (numbers + 0.5) * width / count
    shares = ((numbers < count) & (positions >= -1) & (positions <= size)) / count

    # A sample is clamped to the border, and split between the two nearest cells.
    positions = positions.clamp(0, size - 1)
    below = positions.long()
    above_shares = shares * (positions - below)
    weights = positions.new_zeros(len(low), size + 1)
    weights.scatter_add_(1, below, shares - above_shares).scatter_add_(1, below + 1, above_shares)
    return weights[:, :size]
