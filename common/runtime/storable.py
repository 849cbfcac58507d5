"""Turning a user's state into what `torch.load(weights_only=True)` opens, and back."""

import copy
import io
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError

_ARRAY = "numpy.ndarray"


def storable_constant(value: Any) -> Any:
    """Arrays become tensors, or lists if they hold no numbers."""
    return map_leaves(value, lambda leaf: _plain(leaf, _as_tensor))


def storable_state(state: Any) -> Any:
    """Arrays are marked, so that `restored_state` can give them back as arrays."""
    return map_leaves(state, lambda leaf: _plain(leaf, lambda array: {_ARRAY: _as_tensor(array)}))


def restored_state(stored: Any) -> Any:
    def restore(leaf: Any) -> Any:
        if not isinstance(leaf, dict):
            return leaf
        values = leaf[_ARRAY]
        return values.numpy().copy() if isinstance(values, Tensor) else np.array(values)

    return map_leaves(stored, restore)


def require_storable(name: str, value: Any) -> None:
    """Try it, without the tensors' data."""
    file = io.BytesIO()
    try:
        torch.save(map_leaves(value, lambda leaf: 0 if isinstance(leaf, Tensor) else leaf), file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:  # pickling raises nearly anything
        raise UserError(
            f"{name} holds Python objects, which a checkpoint cannot, since opening it must run no "
            "code. Give tensors, arrays, numbers and strings, in lists, tuples and dictionaries."
        ) from None


def _plain(leaf: Any, convert_array: Callable[[np.ndarray], Any]) -> Any:
    if isinstance(leaf, np.ndarray):
        return convert_array(leaf)
    if isinstance(leaf, np.generic):
        return leaf.item()
    return str(leaf) if isinstance(leaf, PurePath) else leaf


def _as_tensor(array: np.ndarray) -> Any:
    return torch.from_numpy(array.copy()) if array.dtype.kind in "biufc" else array.tolist()


def map_leaves(nested: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(nested, dict) and _ARRAY not in nested:
        changed = copy.copy(nested)  # a state dict has attributes
        changed.clear()
        for key, value in nested.items():
            changed[key.item() if isinstance(key, np.generic) else key] = map_leaves(value, change)
        return changed
    if type(nested) in (list, tuple):
        return type(nested)(map_leaves(item, change) for item in nested)
    return change(nested)


def tensors_in(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, Mapping | list | tuple):
        for item in nested.values() if isinstance(nested, Mapping) else nested:
            yield from tensors_in(item)
