"""Parameters whose rows are split over the ranks. Stored state holds them whole, in row order."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .distributed import is_main, rank, share_of, world_size
from .files import writing

_ROWS_PER_MESSAGE = 16_384


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


def sharded_parameter(my_rows: Tensor, total_rows: int) -> nn.Parameter:
    """A parameter that holds the rows `share_of(total_rows)` of a larger matrix."""
    parameter = nn.Parameter(my_rows)
    parameter.total_rows = total_rows  # type: ignore[attr-defined]
    return parameter


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "total_rows")


def whole_state(part: Stateful, scratch: Path) -> dict[str, Any]:
    """A state dict with its shards joined, valid on rank 0. Every rank must call it.

    The joined rows lie in a nameless, memory-mapped file in `scratch`, not in memory.
    """
    state = part.state_dict()
    if world_size() == 1:
        return state
    return _map_shards(part, state, lambda rows, total: _join(rows, total, scratch))


def load_whole_state(part: Stateful, state: dict[str, Any]) -> None:
    """Load a state dict that holds shards whole. Only this rank's rows of it are read."""

    def my_rows(whole: Tensor, total: int) -> Tensor:
        rows = share_of(total)
        return whole[rows.start : rows.stop] if len(whole) == total else whole

    state = _map_shards(part, state, my_rows)
    if isinstance(part, Optimizer):
        # Its settings come from the options, and its tensors must not stay views of the file.
        state = {
            "param_groups": part.state_dict()["param_groups"],
            "state": {
                number: {k: v.clone() if isinstance(v, Tensor) else v for k, v in slots.items()}
                for number, slots in state["state"].items()
            },
        }
    part.load_state_dict(state)
    if isinstance(part, Optimizer):
        match_layouts(part)


def match_layouts(optimizer: Optimizer) -> None:
    """Fused kernels walk a weight and its state side by side in memory, whatever their strides."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            is_like = isinstance(value, Tensor) and value.shape == parameter.shape
            if is_like and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _map_shards(
    part: Stateful, state: dict[str, Any], change: Callable[[Tensor, int], Tensor]
) -> dict[str, Any]:
    """Apply `change` to the entries of `state` that have a row for each row of a shard."""
    if isinstance(part, nn.Module):
        changed = {
            name: change(state[name], parameter.total_rows)  # type: ignore[attr-defined]
            for name, parameter in part.named_parameters()
            if is_sharded(parameter) and name in state
        }
        return state | changed
    if isinstance(part, Optimizer):
        parameters = [p for group in part.param_groups for p in group["params"]]
        slots = dict(state["state"])
        for number, parameter in enumerate(parameters):
            if is_sharded(parameter) and number in slots:
                slots[number] = {
                    name: change(value, parameter.total_rows) if np.ndim(value) else value
                    for name, value in slots[number].items()
                }
        return state | {"state": slots}
    return state


def _join(rows: Tensor, total: int, scratch: Path) -> Tensor:
    if not is_main():
        for message in rows.split(_ROWS_PER_MESSAGE):
            dist.send(message.cpu().contiguous(), dst=0)
        return rows

    shape = (total, *rows.shape[1:])
    with writing(scratch):
        scratch.mkdir(parents=True, exist_ok=True)
        # Written, and only then mapped: a full disk is an error here, but a crash in a mapping.
        with tempfile.TemporaryFile(dir=scratch) as file:
            for sender in range(world_size()):
                count = len(share_of(total, sender))
                for start in range(0, count, _ROWS_PER_MESSAGE):
                    if sender == rank():
                        message = rows[start : start + _ROWS_PER_MESSAGE].cpu().contiguous()
                    else:
                        length = min(_ROWS_PER_MESSAGE, count - start)
                        message = torch.empty(length, *shape[1:], dtype=rows.dtype)
                        dist.recv(message, src=sender)
                    file.write(message.numpy().data)
            file.flush()
            size = math.prod(shape) * rows.element_size()
            mapped = np.memmap(file, np.uint8, "r+", shape=(size,))
    return torch.from_numpy(mapped).view(rows.dtype).view(shape)
