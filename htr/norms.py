"""Instance norm and layer norm for whole pages, whose millions of values trouble stock kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from common.precision import is_eager_cpu

EPSILON = 1e-5


def instance_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Normalise each channel of each sample of (B, C, H, W), then scale and shift it."""
    if torch.compiler.is_exporting():
        return _standardise(x, first_axis=2) * scale[:, None, None] + shift[:, None, None]
    if len(x) > 1:
        return F.instance_norm(x, weight=scale, bias=shift, eps=EPSILON)
    # The same for the one page that a GPU takes, without two launches to repeat the weights.
    return F.batch_norm(x.contiguous(), None, None, scale, shift, training=True, eps=EPSILON)


def layer_norm(batch: Tensor) -> Tensor:
    """Normalise each sample of (B, ...) over all its other axes."""
    if torch.compiler.is_exporting():
        return _standardise(batch, first_axis=1)
    if is_eager_cpu(batch):
        return F.layer_norm(batch, batch.shape[1:], eps=EPSILON)
    # By a reduction: CUDA's layer norm would leave each page to one block of threads.
    batch = batch.to(torch.promote_types(batch.dtype, torch.float32))
    variance, mean = torch.var_mean(batch, tuple(range(1, batch.ndim)), correction=0, keepdim=True)
    return (batch - mean) * (variance + EPSILON).rsqrt()


def _standardise(x: Tensor, first_axis: int) -> Tensor:
    """Means are taken an axis at a time. In onnxruntime, one sum over a whole page drifts."""

    def mean(values: Tensor) -> Tensor:
        for axis in reversed(range(first_axis, values.ndim)):
            values = values.mean(axis, keepdim=True)
        return values

    centred = x - mean(x)
    return centred * (mean(centred * centred) + EPSILON).rsqrt()
