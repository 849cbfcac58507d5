"""Label pooling as the paper describes it."""

import torch
from torchvision.ops import roi_align


def pool_densely(maps, boxes, num_classes):
    batch, _, _, height, width = maps.shape
    dense = maps.new_zeros(batch, num_classes, height, width)
    dense.scatter_(1, maps[:, 1].long(), maps[:, 0])
    corners = boxes * boxes.new_tensor([width, height, width, height]) - 0.5
    regions = torch.cat([torch.arange(batch, device=boxes.device)[:, None], corners], 1)
    return roi_align(dense, regions, output_size=1, aligned=False).flatten(1).softmax(1)
