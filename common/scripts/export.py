"""Writing a trained network as ONNX or safetensors, with what is needed to feed and read it."""

import importlib.util
import json
import logging
import os
import re
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint import map_leaves
from ..errors import require
from ..logs import log
from ..options import CommonConfig, EncoderConfig, plain
from ..results import write_result
from ..runtime.fingerprint import KEY, fingerprint
from ..weights import training_marks

FORMAT_VERSION = 1
_OPSET = 18
_TOLERANCE = 1e-3
"""Of the largest output."""
_WITHHELD = "(withheld)"


@dataclass(frozen=True, kw_only=True)
class Exportable:
    model: nn.Module
    """As `load_model` returns it."""
    cfg: CommonConfig
    shape: Sequence[int]
    """Of one input sample, channels first."""
    mean: Sequence[float]
    std: Sequence[float]
    preprocessing: Mapping[str, Any]
    """How a file becomes pixels of that shape."""
    output: str
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What the outputs mean, such as class names."""
    traceable: nn.Module | None = None
    """The same function in layers that ONNX has, if the model has others."""
    free_width: bool = False
    free_height: bool = False
    example: Tensor | None = None
    """A batch for the fingerprint, if one sample of `shape` would take long."""
    checkpoint: Path | None = None
    """The file that it was loaded from."""

    def metadata(self) -> dict[str, str]:
        """Both formats store only strings, so each value but the task's name is JSON."""
        scaling = {"shape": list(self.shape), "scale": 1 / 255, "mean": self.mean, "std": self.std}
        values = {
            "format_version": FORMAT_VERSION,
            "config": shareable_options(self.cfg),
            "training_files": self.checkpoint and training_marks(self.checkpoint),
            "preprocessing": {**scaling, **self.preprocessing},
            **self.facts,
        }
        encoded = {name: json.dumps(value) for name, value in values.items()}
        return {"task": self.cfg.TASK, **encoded}


def shareable_options(cfg: CommonConfig) -> dict[str, Any]:
    """Without any path, and without the names that tell of a user, a client or a machine."""

    def is_path(value: Any) -> bool:
        if isinstance(value, str) and "/" in value.strip("/"):
            return bool(re.match(r"(~|\.{0,2})/[\w.-]+/", value)) or os.path.exists(value)  # noqa: PTH110
        return isinstance(value, Path)

    def without_paths(value: Any) -> Any:
        return map_leaves(value, lambda leaf: _WITHHELD if is_path(leaf) else leaf)

    values = {each.name: without_paths(getattr(cfg, each.name)) for each in fields(cfg)}
    values |= {name: getattr(type(cfg), name) for name in cfg.PRIVATE}
    values["best_metric"] = cfg.best_metric.rpartition("/")[2]
    if isinstance(cfg, EncoderConfig) and cfg.architecture:
        described = without_paths(json.loads(cfg.architecture))
        if not str(cfg.public_encoder).startswith("hf-hub:timm/"):  # the rest builds it
            described["of"] = values[cfg.ENCODER] = f"local-dir:{described['kind']}"
        values["architecture"] = json.dumps(described)
    return plain(values)


def write_export(network: Exportable, out: Path) -> None:
    """The format follows from the name. A file that fails its check is not written."""
    if out.suffix.lower() == ".onnx":
        check = f" onnxruntime is off by {_write_onnx(network, out):.1e} of the largest output."
    else:
        _write_safetensors(network, out)
        check = ""
    log.info(f"Wrote {out}.{check}")


def _write_safetensors(network: Exportable, out: Path) -> None:
    import safetensors.torch

    # Copies, since the format refuses tensors that share memory or have gaps.
    state = network.model.state_dict()
    state = {k: v.clone(memory_format=torch.contiguous_format) for k, v in state.items()}
    example = torch.empty(1, *network.shape) if network.example is None else network.example
    found = fingerprint(network.model, state, example, network.cfg.TASK)
    metadata = {"format": "pt", **network.metadata(), KEY: json.dumps(found)}
    content = safetensors.torch.save(state, metadata)
    torch.testing.assert_close(safetensors.torch.load(content), state, rtol=0, atol=0)
    write_result(out, content)


def _write_onnx(network: Exportable, out: Path) -> float:
    missing = [n for n in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(n)]
    require(not missing, f"ONNX export needs more packages: pip install {' '.join(missing)}")
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)

    free = {0: "batch"} | ({len(network.shape): "width"} if network.free_width else {})
    free |= {len(network.shape) - 1: "height"} if network.free_height else {}
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            (network.traceable or network.model).eval(),
            (_random_input(network, 2),),
            input_names=["input"],
            output_names=[network.output],
            dynamic_shapes=(free,),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update(network.metadata())
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    size = sum(tensor.nbytes for tensor in network.model.state_dict().values())
    require(
        size < 1.5e9, f"The network is too large for one ONNX file. Use {out.stem}.safetensors."
    )
    with tempfile.TemporaryDirectory() as scratch:
        program.save(draft := Path(scratch, "model.onnx"), external_data=False)
        error = _compare_with_onnxruntime(network, draft)
        require(
            error <= _TOLERANCE,
            f"onnxruntime's result differs from torch's by {error:.1e} of the largest output, so "
            f"{out} is not written. Update onnxscript and onnxruntime, or export as .safetensors.",
        )
        write_result(out, draft.read_bytes())
    return error


@torch.no_grad()
def _compare_with_onnxruntime(network: Exportable, path: Path) -> float:
    """On other sizes than the one that was traced."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    errors = []
    for batch in (1, 3):
        inputs = _random_input(network, batch)
        if network.free_width and batch == 1:
            inputs = torch.cat([inputs, inputs[..., 5:]], dim=-1)
        if network.free_height and batch == 1:
            inputs = torch.cat([inputs, inputs[..., 5:, :]], dim=-2)
        expected, (actual,) = network.model(inputs), session.run(None, {"input": inputs.numpy()})
        errors.append((torch.from_numpy(actual) - expected).abs().max() / expected.abs().max())
    return float(torch.stack(errors).max())


def _random_input(network: Exportable, batch: int) -> Tensor:
    pixels = torch.rand(batch, *network.shape, generator=torch.Generator().manual_seed(batch))
    scaled = (pixels.movedim(1, -1) - torch.tensor(network.mean)) / torch.tensor(network.std)
    return scaled.movedim(-1, 1).contiguous()
