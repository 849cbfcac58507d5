"""The device's arithmetic: mixed precision, memory layout and exact repeats."""

import os
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .doubts import anyway
from .errors import require
from .options import PrecisionName

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FEWEST_WEIGHTS = 500_000
"""In a smaller network, converting costs a CPU more than bf16 saves."""


def has_bf16(device: torch.device) -> bool:
    """In its instructions. Without them, it is emulated slowly."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    is_capped = "BF16" not in (isa := os.environ.get("ONEDNN_MAX_CPU_ISA", "BF16").upper())
    can = torch.cpu.get_capabilities()
    return bool(can.get("avx512_bf16") or can.get("amx_bf16")) and not (is_capped and "AVX" in isa)


def choose_precision(
    name: PrecisionName, device: torch.device, model: nn.Module | None, trains: bool = True
) -> PrecisionName:
    """What `auto` stands for. On a CPU, depthwise convolutions train more slowly in bf16."""
    on_gpu = device.type == "cuda"
    require(
        name != "bf16" or not on_gpu or has_bf16(device),
        "--precision bf16: this GPU lacks it. Use fp16.",
    )
    if name != "auto":
        return name
    if on_gpu:
        return "bf16" if has_bf16(device) else "fp16"
    if not (model and has_bf16(device)):
        return "fp32"
    is_small = sum(weight.numel() for weight in model.parameters()) < _FEWEST_WEIGHTS
    convolutions = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d))
    is_depthwise = any(1 < layer.groups == layer.in_channels for layer in convolutions)
    return "fp32" if is_small or (trains and is_depthwise) else "bf16"


class Precision:
    def __init__(self, name: PrecisionName, device: torch.device) -> None:
        self.name, self.device = choose_precision(name, device, None), device
        if device.type == "cuda":
            # What mixed precision keeps in float32 still gets the tensor cores, through TF32.
            torch.set_float32_matmul_precision("highest" if self.name == "fp32" else "high")

    def autocast(self) -> torch.autocast:
        if self.name == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, DTYPES[self.name])


def choose_algorithms(device: torch.device, deterministic: bool, shapes_vary: bool = False) -> None:
    """Let cuDNN search for its fastest kernels, or hold everything to repeatable ones."""
    if device.type == "cuda":  # the search starts again for every new shape
        torch.backends.cudnn.benchmark = not (deterministic or shapes_vary)
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            # torch refuses a kernel that has no repeatable form. Told only to warn, it also leaves
            # fused attention as it is, which is not repeatable.
            torch.use_deterministic_algorithms(True, warn_only=anyway.get())
            torch.backends.cuda.enable_flash_sdp(not anyway.get())
            torch.backends.cuda.enable_mem_efficient_sdp(not anyway.get())
            torch.backends.cuda.enable_cudnn_sdp(False)


def is_eager_cpu(tensor: Tensor) -> bool:
    """Whether a layer runs as it is written, on a CPU, where a hand-written path may pay."""
    is_plain = tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return tensor.is_cpu and is_plain and not torch.compiler.is_compiling()


def pad_small_maps(model: nn.Module, precision: PrecisionName) -> None:
    """For training on a CPU, where oneDNN corrupts the gradient of a kernel that covers its map.

    Any kernel can be hit in half precision, and one that is long in time in float32 too.
    """
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d) and layer.padding_mode == "zeros":
            is_long = isinstance(layer, nn.Conv3d) and layer.kernel_size[0] > 3
            if precision != "fp32" or is_long:
                vars(layer)["_conv_forward"] = partial(_convolve, layer)


def _convolve(layer: Any, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    kernel, axes = layer.kernel_size, range(-len(layer.kernel_size), 0)
    if not torch.is_grad_enabled() or all(maps.shape[axis] > kernel[axis] for axis in axes):
        return type(layer)._conv_forward(layer, maps, weight, bias)
    if isinstance(layer.padding, str):
        maps = F.pad(maps, layer._reversed_padding_repeated_twice)
    else:  # torch's list misses a padding that was set later, as in dilating a backbone
        maps = F.pad(maps, [_along(layer.padding, axis) for axis in axes[::-1] for _ in range(2)])
    # A stride with nowhere to go sets off the same fault.
    stride = [_along(layer.stride, axis) if maps.shape[axis] > kernel[axis] else 1 for axis in axes]
    convolve = F.conv2d if len(kernel) == 2 else F.conv3d
    return convolve(maps, weight, bias, stride, 0, layer.dilation, layer.groups)


def _along(setting: int | tuple[int, ...], axis: int) -> int:
    return setting if isinstance(setting, int) else setting[axis]


def use_channels_last(model: nn.Module) -> None:
    """Lay out 2D and 3D convolutions' weights as their fastest kernels want them."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for parameter in model.parameters():
        if parameter.ndim in layouts:
            parameter.data = parameter.data.to(memory_format=layouts[parameter.ndim])
