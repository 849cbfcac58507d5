"""A network's output on one fixed input. Stored beside its weights, it tells if the code differs.

Names and shapes of weights cannot tell ReLU from SiLU, and a hash of the source would take every
comment and release for a change. It is computed on the CPU in float32, whatever training used.
"""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..checkpoint import is_ours, map_leaves, tensors_in, validated_weights
from ..cluster import launched_rank
from ..distributed import single_process
from ..logs import warn_once
from ..seeds import Stream, seeded_globals

KEY = "network_fingerprint"
_VERSION = 1
"""A release that corrects what a network computes raises it, and so ignores the older ones."""
_TOLERANCE = 1e-3
"""Of the output's length. Other CPUs and versions of torch differ by under a tenth of that."""


def fingerprint(
    model: Any, state: Mapping[str, Tensor], example: Any, folder: str
) -> dict[str, Any] | None:
    """Of `model` with the weights `state`. Only the shapes and types of `example` count."""
    shapes = map_leaves(example, lambda x: f"{x.dtype} {' '.join(map(str, x.shape))}")
    try:
        output = _output(model, state, shapes)
    except TypeError:  # its `forward` takes other arguments, so it is like no network that runs
        output = []
    except Exception as error:  # an edited network may raise anything, and must still be saved
        warn_once(f"The network fails on its example input ({error}), so it has no fingerprint.")
        return None
    facts = {"version": _VERSION, "folder": folder, "weights": _size(state)}
    return {**facts, "input": shapes, "output": output}


def other_code(model: Any, stored: Any, path: Path) -> str | None:
    """A complaint if `model`, given the weights in `stored`, computes other outputs than it did."""
    saved = stored.get(KEY) if is_ours(stored) and launched_rank() == 0 else None
    if not saved or saved["version"] != _VERSION:
        return None
    state = validated_weights(stored)
    if set(state) != set(model.state_dict()) or not math.isclose(_size(state), saved["weights"]):
        return None  # loading names other layers; and changed weights explain anything
    try:
        now, then = np.array(_output(model, state, saved["input"])), np.array(saved["output"])
    except Exception:  # as with --init for another image size
        return None
    error = np.linalg.norm(now - then) if now.shape == then.shape else np.inf
    if error <= _TOLERANCE * np.linalg.norm(then):
        return None
    return (
        f"{path} was saved by other code: with its weights, this network gives other outputs. "
        f"Load it with the scripts of {saved['folder']}, as they were then. The source.zip in "
        f"its run folder holds them: unzip that, and use {Path(saved['folder']).name}/ there."
    )


def _size(state: Mapping[str, Any]) -> float:
    return sum(float(each.abs().sum(dtype=torch.float64)) for each in tensors_in(state))


@torch.no_grad()
def _output(model: nn.Module, state: Mapping[str, Tensor], shapes: Any) -> list[float]:
    """Up to 64 of its values. A copy computes them, so that training notices nothing."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    on_cpu = {id(own): state.get(name, own).detach().to("cpu", copy=True) for name, own in tensors}
    twin, rng = copy.deepcopy(model, on_cpu).eval(), np.random.RandomState(0)  # a frozen stream

    def noise(shape: str) -> Tensor:
        kind, *sides = shape.removeprefix("torch.").split()
        values = torch.from_numpy(rng.random_sample(tuple(map(int, sides))))
        return (256 * values if kind == "uint8" else values).to(getattr(torch, kind))

    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"  # some CPUs have TF32 too
    try:
        with single_process(), seeded_globals(0, Stream.STEP), torch.autocast("cpu", enabled=False):
            values = torch.cat([x.flatten() for x in tensors_in(twin(map_leaves(shapes, noise)))])
    finally:
        matmul.fp32_precision = before
    return values[:: math.ceil(len(values) / 64)].nan_to_num().tolist()
