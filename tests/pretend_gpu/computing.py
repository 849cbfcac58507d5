"""A pretend GPU with real numbers. It computes on the CPU, under CUDA's own autocast."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .autograd import layout

_GPU, _CPU = torch.device("cuda", 0), torch.device("cpu")
_PRODUCTS = ("convolution", "convolution_backward", "mm", "addmm", "bmm")
_TAKE_HOST_TENSORS = (
    "copy_",
    "_foreach_copy_",
    "index",
    "index_put",
    "index_put_",
    "_index_put_impl_",
)


class OnCard(torch.Tensor):
    """It says that it is on cuda:0. Its values are in `real_values`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    rounds_to_tf32 = False

    @staticmethod
    def __new__(cls, real):
        place = {"strides": real.stride(), "storage_offset": real.storage_offset()}
        self = cls._make_wrapper_subclass(cls, real.shape, **place, dtype=real.dtype, device=_GPU)
        self.real_values = real
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})

    def tolist(self):
        return self.real_values.tolist()

    def data_ptr(self):
        return self.real_values.data_ptr()

    def record_stream(self, stream):
        pass

    def __repr__(self):
        return f"OnCard({self.real_values})"

    def __format__(self, spec):
        return format(self.real_values, spec)

    def __reduce_ex__(self, protocol):
        return OnCard, (self.real_values,)

    def __deepcopy__(self, memo):
        memo[id(self)] = twin = OnCard(self.real_values.clone()).requires_grad_(self.requires_grad)
        vars(twin).update(vars(self) | vars(twin))
        return twin

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.real_values = other.real_values


class ComputingDevice(TorchDispatchMode):
    """It counts nothing."""

    peak_bytes = 1

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})

    def wait(self, why):
        pass

    def note_memory(self):
        pass


def _compute(operation, args, kwargs):
    name = operation.overloadpacket.__name__
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    cards = {id(each.real_values): each for each in tensors if isinstance(each, OnCard)}
    target = torch.device(kwargs["device"]).type if kwargs.get("device") is not None else None
    if not cards and target != "cuda":
        return operation(*args, **kwargs)
    hosts = [each for each in tensors if not isinstance(each, OnCard)]
    may_mix = name in _TAKE_HOST_TENSORS and (
        name == "copy_" or not any(args[0] is h for h in hosts)
    )
    if cards and any(each.ndim for each in hosts) and not (may_mix or "ctc_loss" in name):
        raise RuntimeError(f"{name} mixes CPU and CUDA tensors")
    args, kwargs = tree_map_only(OnCard, lambda each: each.real_values, (args, kwargs))
    with torch._C._DisableAutocast():
        result = _kernel(operation, name, args, kwargs | ({"device": _CPU} if target else {}))
    if target == "cpu":
        return result
    writes = operation._schema.is_mutable or operation.namespace == "c10d"

    def on_card(real):
        if writes and (card := cards.get(id(real))) is not None:
            if (card.shape, card.stride()) != (real.shape, real.stride()):
                with torch._C._DisableTorchDispatch():
                    torch.Tensor.data.__set__(card, OnCard(real))
            return card
        return real if writes and any(real is each for each in hosts) else OnCard(real)

    return tree_map_only(torch.Tensor, on_card, result)


def _kernel(operation, name, args, kwargs):
    """The CPU's, but where CUDA has another."""
    if name.startswith("_fused_"):
        lists = [each for each in args if isinstance(each, list) and each][: 3 + ("adam" in name)]
        if any(len(set(map(layout, row))) > 1 for row in zip(*lists, strict=True)):
            raise RuntimeError(f"{name}: CUDA refuses tensors whose strides differ")
    if name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        return False
    if name in ("_softmax", "_log_softmax") and args[2]:  # from half precision to float32
        return operation(args[0].float(), args[1], False)
    if name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        return operation(*args[:3], args[1].dtype).to(args[3])
    if name in _PRODUCTS and "out" not in kwargs:
        return _on_tensor_cores(operation, name, args, kwargs)
    return _SYNC_BN.get(name, operation)(*args, **kwargs)


def _on_tensor_cores(operation, name, args, kwargs):
    """They sum half precision in float32, and may cut float32 to ten bits first."""
    (dtype,) = {each.dtype for each in args if isinstance(each, torch.Tensor)}
    if dtype in (torch.float16, torch.bfloat16):
        result = operation(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda each: each.to(dtype), result)
    allowed = "convolution" in name or torch.get_float32_matmul_precision() != "highest"
    if OnCard.rounds_to_tf32 and allowed and dtype == torch.float32:
        args = tree_map_only(torch.Tensor, _as_tf32, args)
    return operation(*args, **kwargs)


def _as_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) if x.ndim > 1 else x


def _over_channels(values, x, otherwise=None):
    return otherwise if values is None else values.view(-1, *[1] * (x.ndim - 2))


def _statistics(x, eps):
    variance, mean = torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0)
    return mean, (variance + eps).rsqrt()


def _joined(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    total, shares = counts.sum(), counts[:, None] / counts.sum()
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _normalised(x, weight, bias, mean, inverse_std, eps):
    y = (x - _over_channels(mean, x)) * _over_channels(inverse_std, x)
    return (y * _over_channels(weight, x, 1) + _over_channels(bias, x, 0)).to(x.dtype)


def _gradient_sums(gradient, x, mean, inverse_std, *_):
    axes = [0, *range(2, x.ndim)]
    total, products = (
        gradient.float().sum(axes),
        (gradient * (x - _over_channels(mean, x))).sum(axes),
    )
    return total, products, products * inverse_std, total.clone()


def _input_gradient(gradient, x, mean, inverse_std, weight, total, products, counts):
    slope = _over_channels(inverse_std**2 * products / counts.sum(), x)
    rest = (
        gradient - _over_channels(total / counts.sum(), x) - (x - _over_channels(mean, x)) * slope
    )
    return (rest * _over_channels(inverse_std, x) * _over_channels(weight, x, 1)).to(x.dtype)


_SYNC_BN = {
    "batch_norm_stats": _statistics,
    "batch_norm_gather_stats_with_counts": _joined,
    "batch_norm_elemt": _normalised,
    "batch_norm_backward_reduce": _gradient_sums,
    "batch_norm_backward_elemt": _input_gradient,
}
