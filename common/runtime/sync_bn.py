"""BN over all ranks' samples, which neither waits for the device nor breaks a compiled graph.

torch's own does both, to guard against a rank without samples. Our sampler never makes one.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..distributed import all_gather, sum_in_place, world_size
from ..errors import require


class SyncedBatchNorm(nn.SyncBatchNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training or world_size() == 1:
            return nn.modules.batchnorm._BatchNorm.forward(self, x)
        if self.momentum is None or not self.track_running_stats:  # rare, and left to torch
            return super().forward(x)
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        if x.is_cuda and not torch.compiler.is_compiling():
            return _Fused.apply(x, self.weight, self.bias, self)
        return self._in_plain_operations(x)

    def _in_plain_operations(self, x: Tensor) -> Tensor:
        assert (
            self.running_mean is not None
            and self.running_var is not None
            and self.momentum is not None
        )
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
        own = torch.stack([mean, variance, torch.full_like(mean, x.numel() // x.shape[1])])
        means, variances, counts = all_gather(own[None]).unbind(1)
        total = counts.sum(0)
        mean = (counts * means).sum(0) / total
        variance = (counts * (variances + (means - mean).square())).sum(0) / total
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * total / (total - 1), self.momentum)
        shape, scale = (-1, *[1] * (x.ndim - 2)), (variance + self.eps).rsqrt()
        y = (wide - mean.view(shape)) * (scale * self.weight if self.affine else scale).view(shape)
        return (y if self.bias is None else y + self.bias.view(shape)).to(x.dtype)


class SyncedBatchNormAct(SyncedBatchNorm):
    """In place of timm's BN, which holds its activation."""

    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(x)))


class _Fused(torch.autograd.Function):
    """The same in CUDA's kernels for it, which are faster without a compiler."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, layer: Any) -> Tensor:
        x = _dense(x)
        mean, inverse_std = torch.batch_norm_stats(x, layer.eps)
        own = torch.cat([mean, inverse_std, mean.new_full((1,), x.numel() // x.shape[1])])
        means, inverse_stds, counts = all_gather(own[None]).split([len(mean), len(mean), 1], dim=1)
        running = (layer.running_mean, layer.running_var, layer.momentum, layer.eps)
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            x, means.contiguous(), inverse_stds.contiguous(), *running, counts[:, 0].contiguous()
        )
        ctx.save_for_backward(x, weight, mean, inverse_std, counts.to(torch.int32))
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, layer.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std, counts = ctx.saved_tensors
        shared, needs = (_dense(gradient), x, mean, inverse_std, weight), ctx.needs_input_grad[:3]
        *sums, of_weight, of_bias = torch.batch_norm_backward_reduce(*shared, *needs)
        of_input = None
        if needs[0]:  # the exchange of gradients averages those of the weights
            total, of_products = sum_in_place(torch.stack(sums))
            of_input = torch.batch_norm_backward_elemt(*shared, total, of_products, counts)
        return of_input, of_weight if needs[1] else None, of_bias if needs[2] else None, None


def _dense(x: Tensor) -> Tensor:
    return x if x.movedim(1, -1).is_contiguous() and x.ndim > 3 else x.contiguous()


def synchronise_batch_norm(model: nn.Module) -> nn.Module:
    """Every BN as one of ours, under the same names, and with timm's activations kept."""
    from timm.layers import BatchNormAct2d, SyncBatchNormAct, convert_sync_batchnorm

    stock = nn.modules.batchnorm._BatchNorm
    ours: dict[type, type] = {
        nn.SyncBatchNorm: SyncedBatchNorm,
        SyncBatchNormAct: SyncedBatchNormAct,
    }
    known = [kind.forward for kind in (stock, nn.SyncBatchNorm, BatchNormAct2d, SyncedBatchNorm)]
    for name, layer in model.named_modules():
        require(
            not isinstance(layer, stock) or type(layer).forward in known,
            f"--sync-bn would replace {name}, a {type(layer).__name__}, and lose its own forward. "
            "Write it as a stock BN inside a module of yours, or pass --no-sync-bn.",
        )
    model = convert_sync_batchnorm(model)
    for layer in model.modules():
        layer.__class__ = ours.get(type(layer), type(layer))
    return model
