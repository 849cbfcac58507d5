"""Running a face network from an ONNX file."""

import dataclasses
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.checkpoint import locate_weights
from common.config import config_from_checkpoint, config_from_recipe
from common.errors import UserError, require
from common.files import refuse_empty, refuse_newer_format, sha256_of, utf8_path
from common.logs import log
from common.weights import settle

from ..model import SIZE
from ..options import Colors, Config

EXPORT_VERSION = 1
_SFACE = {
    "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",  # OpenCV's 2021dec
    "fb143eea07838aa532d1c95df5f69899974ea0140e1fba05e94204be13ed74ee",  # its int8bq
    "487a139eb85ccd5ff30aef7d0add7f12d2bb7abb90c5f08a7f481b452a660e00",  # that, less unused inputs
}
_SFACE_INPUT: tuple[Colors, tuple[float, float]] = ("rgb", (0, 255))
_SFACE_THRESHOLD = 1.274
"""OpenCV's, a cosine of 0.363."""
_SFACE_STRANGERS = {1e-6: 0.488, 1e-5: 0.451, 1e-4: 0.398, 1e-3: 0.337, 1e-2: 0.264, 0.5: 0.048}
"""Measured on the first four portraits of each of CFP's 500 people."""
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class OnnxNetwork(nn.Module):
    """It runs in onnxruntime, on the images' GPU if that build has CUDA. It cannot be trained."""

    colors: Colors = "rgb"
    has_mirror = False
    """Whether the graph adds the mirror image itself."""
    strangers: dict[float, float] | None = None
    """For rising shares of the pairs of two people, the cosine that they exceed."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self._device = path, torch.device("cpu")
        self._session = _open_session(path, self._device)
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
        content = self.path.read_bytes()
        digest = hashlib.sha256(content)
        # Weights may lie in other files, each named in an entry whose key is `location`.
        entries = re.finditer(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])", content)
        names = {content[e.end() : e.end() + _varint(e[1])] for e in entries}
        for path in filter(
            Path.is_file, (self.path.parent / os.fsdecode(n) for n in sorted(names))
        ):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return torch.tensor(list(digest.digest() + self.colors.encode()))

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


def _varint(encoded: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(encoded))


def _open_session(path: Path, device: torch.device) -> Any:
    try:
        import onnx
        import onnxruntime
    except ImportError as error:
        raise UserError(f"{path} needs {error.name}. Run: pip install onnx onnxruntime") from None
    require(path.is_file(), f"No file {path}. Check the path, and unpack any archive around it.")
    refuse_empty(path)
    settings, providers = onnxruntime.SessionOptions(), list[Any](["CPUExecutionProvider"])
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 3
    # Quantised weights are unpacked once, and not at every call.
    settings.add_session_config_entry("session.disable_quant_qdq", "1")
    if device.type == "cuda":
        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
        else:
            log.warning(f"{path} runs on the CPU. For the GPU: pip install onnxruntime-gpu")
    try:
        with utf8_path(path) as name:
            model = onnx.load(name, "protobuf")
        _tidy(model.graph, on_cpu=len(providers) == 1)
        return onnxruntime.InferenceSession(model.SerializeToString(), settings, providers)
    except Exception as error:  # onnxruntime's errors share no other base
        reason = " ".join(str(error).split())[-200:]
        raise UserError(f"onnxruntime cannot open {path} ({reason}). Download it again.") from None


def _tidy(graph: Any, on_cpu: bool) -> None:
    """Drop the inputs that nothing uses, and spell PReLU out: as one it is the slowest layer."""
    from onnx.helper import make_node

    nodes, used = [], {name for node in graph.node for name in node.input}
    for node in graph.node:
        if on_cpu and node.op_type == "PRelu":
            (x, slope), (y,) = node.input, node.output
            nodes += [
                make_node("Relu", [x], [f"{y}/above"]),
                make_node("Sub", [x, f"{y}/above"], [f"{y}/below"]),
                make_node("Mul", [f"{y}/below", slope], [f"{y}/sloped"]),
                make_node("Add", [f"{y}/above", f"{y}/sloped"], [y]),
            ]
        else:
            nodes.append(node)
    inputs = [graph.input[0], *(each for each in graph.input[1:] if each.name in used)]
    for field, kept in ((graph.node, nodes), (graph.input, inputs)):
        del field[:]
        field.extend(kept)


def is_onnx(checkpoint: Path | str) -> bool:
    path = Path(checkpoint)
    return (path if path.suffix else locate_weights(path)).suffix.lower() == ".onnx"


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
    is_sface = sha256_of(network.path) in _SFACE
    if is_sface and not recipe:
        colors, input_range = colors or _SFACE_INPUT[0], input_range or _SFACE_INPUT[1]
        if (colors, tuple(input_range)) == _SFACE_INPUT:
            network.strangers = _SFACE_STRANGERS
            return network, Config().scaled_to(input_range), _SFACE_THRESHOLD
    if not (colors and (input_range or recipe)):
        raise UserError(
            f"{path} does not say what input it takes, and a wrong guess would go unnoticed. "
            "For InsightFace's packs, pass --colors rgb --input-range -1 1. For its older "
            "MXNet models, and for copies of SFace, pass --colors rgb --input-range 0 255."
        )
    network.colors = colors
    log.info(f"{path} takes {colors.upper()}, as was asked.")
    cfg = settle(config_from_recipe(Config, recipe)) if recipe else Config()
    return network, cfg.scaled_to(input_range), None
