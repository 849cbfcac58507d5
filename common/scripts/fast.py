"""Running any network fast, for inference: BN folded, in half precision, in pieces of a good size.

It watches one pass to learn the network, and so needs no description of it. An edited one gains as
much. No engine and no compiler is used, since they take longer to start than most jobs do.
"""

import contextlib
import copy
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.utils._pytree import tree_leaves, tree_map

from ..options import PrecisionName
from ..precision import DTYPES, choose_precision, use_channels_last
from ..runtime.devices import keep_some_freed_memory
from . import winograd

Network = TypeVar("Network", bound=nn.Module)
Pass = Callable[[nn.Module, Tensor], Any]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_WEIGHTED = (*_CONVOLUTIONS, nn.Linear)
_BYTES_IN_A_PIECE = 28 << 20
"""Of the largest activation, on a CPU. Smaller pieces read the weights too often, and for larger
ones glibc asks the system for new pages each time."""
_TOLERANCE = 1e-3
_BUILDING = threading.Lock()


def speed_up(model: Network, precision: PrecisionName, device: torch.device) -> Network:
    """Put a network in eval mode on the device. Without gradients it then runs as `FastNetwork`."""
    model.forward = FastNetwork(model, precision, device)
    return model


class FastNetwork:
    """It computes with a copy, so the network's own weights stay as they are. It gives float32."""

    def __init__(self, model: nn.Module, precision: PrecisionName, device: torch.device) -> None:
        use_channels_last(model.to(device))
        self._model, self._device = model, device
        self.precision = choose_precision(precision, device, model, trains=False)
        if device.type == "cpu":
            keep_some_freed_memory()
        self._twin: nn.Module | None = None
        self._growth = 1.0

    def __call__(self, batch: Tensor, **options: Any) -> Any:
        if torch.is_grad_enabled():
            return type(self._model).forward(self._model, batch, **options)
        return self.run(lambda network, some: network(some, **options), batch)

    @torch.no_grad()
    def run(self, function: Pass, batch: Tensor) -> Any:
        """`function(network, batch)`, whose tensors have a row for each sample."""
        with _BUILDING:
            self._twin = twin = self._twin or self._build(function, batch[:1])
        dtype, size = DTYPES[self.precision], len(batch)
        if self._device.type == "cpu":
            largest = batch[0].numel() * self._growth * dtype.itemsize
            size = max(1, int(_BYTES_IN_A_PIECE / largest))
        with torch.autocast(self._device.type, dtype) if dtype != torch.float32 else _AS_IT_IS:
            pieces = [function(twin, some) for some in batch.tensor_split(-(-len(batch) // size))]
        result = tree_map(_join, *pieces)
        if dtype == torch.float16 and not all(x.isfinite().all() for x in _tensors(result)):
            return function(_copy_of(self._model), batch)  # its range is too small for some
        return result

    def _build(self, function: Pass, sample: Tensor) -> nn.Module:
        twin = _copy_of(self._model)
        expected, pairs, largest, final = _watch(function, twin, sample)
        self._growth = largest / sample.numel()
        for convolution, norm in pairs:
            _fold(convolution, norm)
        # Something else may read a convolution's output, or it may treat its weights otherwise.
        if pairs and not _agree(function(twin, sample), expected):
            twin = _copy_of(self._model)
        for name, layer in twin.named_modules() if self.precision != "fp32" else ():
            if name == final:
                _keep_in_float32(layer)
            elif type(layer) in _WEIGHTED:  # or autocast would convert it each time
                _convert_when_called(layer, DTYPES[self.precision])
        if self.precision == "fp32" and winograd.pays_on(self._device):
            for layer in filter(winograd.suits, twin.modules()):
                winograd.use_winograd(layer)
        use_channels_last(twin)
        return twin


_AS_IT_IS = contextlib.nullcontext()


def _copy_of(model: nn.Module) -> nn.Module:
    """Its layers are new, and share their tensors with the old until they get others."""
    shared: dict[int, Any] = {id(each): each for each in (*model.parameters(), *model.buffers())}
    shared[id(vars(model).get("forward"))] = None
    twin = copy.deepcopy(model, shared)
    vars(twin).pop("forward", None)
    return twin


class _Seen(NamedTuple):
    result: Any
    pairs: list[tuple]
    """Each convolution that goes straight into a BN, with that BN."""
    largest: int
    """Of the layers' outputs."""
    final: str | None
    """The name of the last layer with weights, if its output is the result."""


def _watch(function: Pass, model: nn.Module, sample: Tensor) -> _Seen:
    calls, pairs, sizes = Counter[nn.Module](), [], [sample.numel()]
    last: list[Any] = [None, None, None]
    weighted: list[Any] = [None, sample]

    def before(layer: nn.Module, inputs: tuple) -> None:
        if inputs and inputs[0] is last[1] and inputs[0]._version == last[2]:
            pairs.append((last[0], layer))

    def after(layer: nn.Module, _: tuple, output: Any) -> None:
        calls[layer] += 1
        sizes.extend(each.numel() for each in _tensors(output))
        if isinstance(layer, _CONVOLUTIONS) and isinstance(output, Tensor):
            last[:] = layer, output, output._version
        if type(layer) in _WEIGHTED:
            weighted[:] = layer, output

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_hook(after))
            if isinstance(layer, _BatchNorm) and layer.running_mean is not None:
                hooks.enter_context(layer.register_forward_pre_hook(before))
        result = function(model, sample)
    names = {layer: name for name, layer in model.named_modules()}
    is_result = any(x.untyped_storage() is weighted[1].untyped_storage() for x in _tensors(result))
    once = [pair for pair in pairs if calls[pair[0]] == calls[pair[1]] == 1]
    return _Seen(result, once, max(sizes), names.get(weighted[0]) if is_result else None)


def _fold(convolution: Any, norm: Any) -> None:
    statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
    folded = fuse_conv_bn_weights(convolution.weight, convolution.bias, *statistics)
    convolution._parameters.update(weight=folded[0], bias=folded[1])
    norm.forward = nn.Sequential(*norm.children()).forward  # timm's BN holds its activation


def _keep_in_float32(layer: nn.Module) -> None:
    """In bf16, logits near 10 would lie on a grid of 0.06."""

    def forward(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return type(layer).forward(layer, x.float())

    layer.forward = forward


def _convert_when_called(layer: nn.Module, dtype: torch.dtype) -> None:
    """Code that only reads a layer's weights, outside autocast, must find them in float32."""

    def convert(layer: Any, _: Any) -> None:
        if layer.weight.dtype != dtype and torch.is_autocast_enabled(layer.weight.device.type):
            own = layer.named_parameters(recurse=False)
            layer._parameters.update({n: nn.Parameter(p.to(dtype), False) for n, p in own})

    layer.register_forward_pre_hook(convert)


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _agree(actual: Any, expected: Any) -> bool:
    pairs = zip(_tensors(actual), _tensors(expected), strict=True)
    return all((a - e).float().norm() <= _TOLERANCE * e.float().norm() for a, e in pairs)


def _join(*pieces: Any) -> Any:
    if not isinstance(pieces[0], Tensor):
        return pieces[0]
    whole = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    return whole.float() if whole.is_floating_point() else whole
