"""The device's arithmetic: mixed precision, memory layout and exact repeats."""

import os

import torch
from torch import Tensor, nn

from .doubts import anyway
from .errors import require
from .options import PrecisionName

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    def __init__(self, name: PrecisionName, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        has_bf16 = not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
        require(name != "bf16" or has_bf16, "--precision bf16: this GPU lacks it. Use fp16.")
        if name == "auto":
            name = "fp32" if not on_gpu else "bf16" if has_bf16 else "fp16"
        self.name, self.device = name, device
        if on_gpu:
            # What mixed precision keeps in float32 still gets the tensor cores, through TF32.
            torch.set_float32_matmul_precision("highest" if name == "fp32" else "high")

    def autocast(self) -> torch.autocast:
        if self.name == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, _DTYPES[self.name])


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


def use_channels_last(model: nn.Module) -> None:
    """Lay out 2D and 3D convolutions' weights as their fastest kernels want them."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for parameter in model.parameters():
        if parameter.ndim in layouts:
            parameter.data = parameter.data.to(memory_format=layouts[parameter.ndim])
