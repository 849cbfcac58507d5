"""An ONNX face model, ours or another's, as a module that takes normalised RGB."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.checkpoint import locate_weights
from common.config import config_from_checkpoint, config_from_recipe
from common.errors import UserError, require
from common.files import refuse_newer_format, utf8_path
from common.logs import log
from common.weights import settle

from ..model import SIZE
from ..options import Colors, Config

EXPORT_VERSION = 1
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class OnnxNetwork(nn.Module):
    """It runs in onnxruntime, on the images' GPU if that build has CUDA. It cannot be trained."""

    colors: Colors = "rgb"
    has_mirror = False
    """Whether the graph adds the mirror image itself."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self._session, self._device = path, _open_session(path), torch.device("cpu")
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        task = self.metadata.get("task", "face") if "format_version" in self.metadata else "face"
        require(task == "face", f"{path} is an export of {task}. Give a face model.")
        (self._input, *more), outputs = self._session.get_inputs(), self._session.get_outputs()
        shape = self._input.shape
        self._channels_last = shape[-1:] == [3]
        wanted = [SIZE, SIZE, 3] if self._channels_last else [3, SIZE, SIZE]
        fits = len(shape) == 4 and self._input.type in _TYPES and not more
        require(
            fits
            and all(
                n == w or not isinstance(n, int) for n, w in zip(shape[1:], wanted, strict=True)
            )
            and sum(n != 1 for n in outputs[0].shape[1:]) <= 1
            and len(outputs) <= 2,  # AdaFace's also give the length; a detector gives many
            f"{path} maps {shape} to {len(outputs)} output(s) of {outputs[0].shape}. Give a model "
            f"that maps {SIZE} × {SIZE} faces to embeddings, such as w600k_r50.onnx of buffalo_l.",
        )

    def get_extra_state(self) -> Tensor:
        """What stands for its weights."""
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        return torch.tensor(list(digest + self.colors.encode()))

    def forward(self, images: Tensor) -> Tensor:
        if images.device != self._device:
            self._session, self._device = _open_session(self.path, images.device), images.device
        images = images.flip(1) if self.colors == "bgr" else images
        batch = (images.movedim(1, 3) if self._channels_last else images).cpu().numpy()
        batch = np.ascontiguousarray(batch, _TYPES[self._input.type])
        size = self._input.shape[0] if isinstance(self._input.shape[0], int) else len(batch)
        rows = np.arange(len(batch) + -len(batch) % size) % len(batch)  # a fixed batch is filled
        parts = [
            self._session.run(None, {self._input.name: batch[some]})[0].reshape(size, -1)
            for some in rows.reshape(-1, size)
        ]
        return torch.from_numpy(np.concatenate(parts)[: len(batch)]).to(images.device)


def _open_session(path: Path, device: torch.device | None = None) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise UserError(f"{path} needs onnxruntime. Run: pip install onnxruntime") from None
    require(path.is_file(), f"No file {path}. Check the path, and unpack any archive around it.")
    settings, providers = onnxruntime.SessionOptions(), list[Any](["CPUExecutionProvider"])
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 3
    if device and device.type == "cuda":
        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
        else:
            log.warning(f"{path} runs on the CPU. For the GPU: pip install onnxruntime-gpu")
    try:
        with utf8_path(path) as name:
            return onnxruntime.InferenceSession(name, settings, providers)
    except Exception as error:  # onnxruntime's errors share no other base
        reason = " ".join(str(error).split())[-200:]
        raise UserError(f"onnxruntime cannot open {path} ({reason}). Download it again.") from None


def open_onnx(
    path: Path,
    recipe: Path | str | None,
    colors: Colors | None,
    input_range: tuple[float, float] | None,
) -> tuple[OnnxNetwork, Config, float | None]:
    """The network, options that give its input's scaling, and its threshold if it has one."""
    network = OnnxNetwork(locate_weights(path))
    if {"format_version", "preprocessing", "config"} <= network.metadata.keys():
        require(
            not (recipe or colors or input_range),
            f"{path} is ours, and knows its input. Drop --cfg, --colors and --input-range.",
        )
        names = ("format_version", "preprocessing", "config", "threshold")
        stored = {name: json.loads(network.metadata.get(name, "null")) for name in names}
        refuse_newer_format(path, stored["format_version"], EXPORT_VERSION)
        how, cfg = stored["preprocessing"], config_from_checkpoint(Config, stored, path)
        network.has_mirror = not how["add_mirror"]
        cfg = dataclasses.replace(cfg, mean=tuple(how["mean"]), std=tuple(how["std"]))
        log.info(f"{path} takes RGB, as it says.")
        return network, cfg, stored["threshold"]
    if not (colors and (input_range or recipe)):
        raise UserError(
            f"{path} does not say what input it takes, and a wrong guess would go unnoticed. "
            "For InsightFace's packs, pass --colors rgb --input-range -1 1. For OpenCV's SFace "
            "and InsightFace's older MXNet models, pass --colors rgb --input-range 0 255."
        )
    network.colors = colors
    log.info(f"{path} takes {colors.upper()}, as was asked.")
    cfg = settle(config_from_recipe(Config, recipe)) if recipe else Config()
    return network, cfg.scaled_to(input_range), None
