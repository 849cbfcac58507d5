"""Other people's weights: their key names, the network that those describe, and ONNX files."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.checkpoint import locate_weights
from common.config import config_from_checkpoint, config_from_recipe
from common.errors import UserError, require
from common.files import refuse_empty, refuse_newer_format, utf8_path
from common.logs import log
from common.weights import bare_state, rename_keys, settle

from ..backbones import ADAFACE_UNITS, IRESNET_UNITS, RESNET_UNITS
from ..model import IR_UNITS, SIZE
from ..options import Colors, Config

_IR = (
    (r"^input_layer\.0", "stem.conv"),
    (r"^input_layer\.1", "stem.norm"),
    (r"^input_layer\.2", "stem.prelu"),
    (r"shortcut_layer\.0", "shortcut.conv"),
    (r"shortcut_layer\.1", "shortcut.norm"),
    (r"res_layer\.0", "branch.norm1"),
    (r"res_layer\.1", "branch.conv1"),
    (r"res_layer\.2", "branch.prelu"),
    (r"res_layer\.3", "branch.conv2"),
    (r"res_layer\.4", "branch.norm2"),
    (r"res_layer\.5\.fc1", "branch.excite.reduce"),
    (r"res_layer\.5\.fc2", "branch.excite.expand"),
    (r"^output_layer\.0", "output.norm"),
    (r"^output_layer\.3", "output.linear"),
    (r"^output_layer\.4", "output.embedding_norm"),
)
# AdaFace's units have one more BN, which moves the later layers up by one.
_ADAFACE = (
    (r"res_layer\.2", "branch.inner_norm"),
    (r"res_layer\.([345])", lambda match: f"res_layer.{int(match[1]) - 1}"),
    *_IR,
)
_RESNET = (
    (r"^(?=conv1|bn1|layer)", "body."),
    (r"^bn_o1", "output.norm"),
    (r"^fc", "output.linear"),
    (r"^bn_o2", "output.embedding_norm"),
)
_MOBILE_BOTTLENECKS = [
    name
    for stage, count in ((3, 4), (4, 6), (5, 2))
    for name in (f"conv_{stage - 1}{stage}", *(f"conv_{stage}.model.{n}" for n in range(count)))
]
_MOBILE = (
    *((rf"^{name}\.", f"body.{number}.") for number, name in enumerate(_MOBILE_BOTTLENECKS)),
    (r"(?<=\d)\.conv\.(?=conv|bn|prelu)", ".expand."),
    (r"\.conv_dw\.", ".depthwise."),
    (r"^conv1", "stem"),
    (r"^conv2_dw", "depthwise"),
    (r"^conv_6_sep", "widen"),
    (r"^output_layer\.conv_6_dw", "output.pool"),
    (r"^output_layer\.bn", "output.embedding_norm"),
    (r"^output_layer", "output"),
    (r"\.bn\.", ".norm."),
)
# AdaFace's, beside its head; CVLface's model.pt; and CVLface's files on the hub.
_PREFIXES = ("model.", "net.", "model.net.")
# A key that only one family has, and that family's renaming.
_FAMILIES = {"input_layer.0.weight": _IR, "bn_o1.weight": _RESNET, "conv1.conv.weight": _MOBILE}


def _bare(stored: Any, path: Path) -> tuple[dict[str, Tensor], str]:
    """The backbone's own keys, and the prefix that they had."""
    require(
        not (isinstance(stored, Mapping) and "HEAD" in stored),
        f"{path} is the authors' head file. Give their backbone file, and this as --init-head.",
    )
    state = bare_state(stored, path, "state_dict", "state_dict_backbone", "model")
    prefix = next((p for p in _PREFIXES if f"{p}input_layer.0.weight" in state), "")
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}, prefix


def _has_adafaces_units(state: Mapping[str, Tensor]) -> bool:
    return "body.0.res_layer.2.running_mean" in state and "input_layer.0.weight" in state


def usual_colors(stored: Any, path: Path) -> Colors:
    """AdaFace's own files learnt from BGR. CVLface's copies of those networks did not."""
    state, prefix = _bare(stored, path)
    return "bgr" if _has_adafaces_units(state) and not prefix.endswith("net.") else "rgb"


def backbone_state(stored: Any, path: Path, colors: Colors) -> dict[str, Tensor]:
    """A bare state dict under our key names, whether it had the authors' or ours. It takes RGB."""
    state = _bare(stored, path)[0]
    rules = next((rules for key, rules in _FAMILIES.items() if key in state), ())
    state = rename_keys(state, _ADAFACE if _has_adafaces_units(state) else rules)
    if colors == "bgr":  # its first kernels are reversed
        state |= {k: v.flip(1) for k, v in state.items() if v.ndim == 4 and v.shape[1] == 3}
    return state


def recognise_backbone(stored: Any, path: Path) -> tuple[str, int]:
    """The backbone's name and embedding size."""
    state = backbone_state(stored, path, "rgb")
    if "features.running_mean" in state and "fc.weight" in state:
        units = sum(key.endswith(".bn3.weight") for key in state)
        depths = [depth for depth, each in IRESNET_UNITS.items() if sum(each) == units]
        require(depths, f"{path} holds an iResNet of {units} units. Use r18, 34, 50, 100 or 200.")
        return f"iresnet_{depths[0]}", len(state["fc.weight"])
    ir_units = sum(key.endswith("branch.conv1.weight") for key in state)
    resnet_units = sum(key.endswith("conv3.weight") for key in state)
    family = "ir_se" if "body.0.branch.excite.reduce.weight" in state else "ir"
    family = "adaface_ir" if "body.0.branch.inner_norm.weight" in state else family
    known = ADAFACE_UNITS if family == "adaface_ir" else IR_UNITS
    names = [f"{family}_{depth}" for depth, units in known.items() if sum(units) == ir_units]
    names += [f"resnet_{n}" for n, units in RESNET_UNITS.items() if sum(units) == resnet_units]
    if "widen.conv.weight" in state:
        names.append("mobilefacenet")
    if ir_units == 4:
        names.append("tiny")
    require(
        names and "output.linear.weight" in state,
        f"{path} holds none of the face backbones. Give one of our face checkpoints, "
        "or the weights of CurricularFace's or AdaFace's authors, CVLface's IR networks, "
        "or InsightFace's iResNet.",
    )
    return names[0], len(state["output.linear.weight"])


def head_state(stored: Any, path: Path) -> dict[str, Tensor]:
    """The authors' head under our key names. Their kernel has a column for each class."""
    state = bare_state(stored, path, "HEAD", "state_dict")
    if "head.kernel" in state:  # AdaFace's
        means = {n: state[f"head.batch_{n}"] for n in ("mean", "std") if f"head.batch_{n}" in state}
        margin = {f"margin.{name}": value.reshape(()) for name, value in means.items()}
        return {"centres": state["head.kernel"].T, **margin}
    require(
        "kernel" in state, f"{path} holds no head. Give the authors' head file, or one of ours."
    )
    return {"centres": state["kernel"].T} | ({"margin.t": state["t"]} if "t" in state else {})


EXPORT_VERSION = 1
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class OnnxNetwork(nn.Module):
    """It runs in onnxruntime, on the images' GPU if that build has CUDA. It cannot be trained."""

    colors: Colors = "rgb"
    has_mirror = False
    """Whether the graph adds the mirror image itself."""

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
        import onnxruntime
    except ImportError:
        raise UserError(f"{path} needs onnxruntime. Run: pip install onnxruntime") from None
    require(path.is_file(), f"No file {path}. Check the path, and unpack any archive around it.")
    refuse_empty(path)
    settings, providers = onnxruntime.SessionOptions(), list[Any](["CPUExecutionProvider"])
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 3
    if device.type == "cuda":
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
