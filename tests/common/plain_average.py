"""The plain way to average gradients, as an oracle for ours."""

import torch

from common.distributed import gather_objects, sum_in_place, world_size
from common.shards import is_sharded


def average_gradients(parameters):
    for parameter in parameters:
        if is_sharded(parameter):  # it already sums what every rank's loss contributed
            if parameter.grad is not None:
                parameter.grad /= world_size()
        elif any(gather_objects(parameter.grad is not None)):
            mine = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = sum_in_place(mine.contiguous()) / world_size()
