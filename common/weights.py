"""Putting stored weights into a network, ours or other people's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .errors import name_some, require
from .logs import log


def bare_state(stored: Any, path: Path, *keys: str) -> dict[str, Tensor]:
    """The state dict in a foreign file: under the first of `keys` that it has, or the whole file.

    The prefixes that DataParallel and torch.compile add are removed.
    """
    if isinstance(stored, Mapping):
        stored = next((stored[key] for key in keys if key in stored), stored)
    require(
        isinstance(stored, Mapping)
        and stored
        and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in stored.items()),
        f"{path} holds no network weights. Give a checkpoint or a saved state dict.",
    )
    return {
        key.removeprefix("module.").removeprefix("_orig_mod.").removeprefix("module."): value
        for key, value in stored.items()
    }


def load_matching(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    """Load the tensors whose names and shapes fit, log the others, and fail if none does."""
    matching, mismatches = _compare(model, state)
    require(
        any(tensor.is_floating_point() for tensor in matching.values()),
        f"No weight in {path} fits this network. Choose the network that the file was made for.",
    )
    model.load_state_dict(matching, strict=False)
    log.info(f"Loaded {len(matching)} of {len(model.state_dict())} tensors from {path}.")
    for kind, names in mismatches.items():
        log.warning(f"{kind}: {name_some(names, 20)}.")


def load_exactly(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    matching, mismatches = _compare(model, state)
    details = " ".join(f"{kind}: {name_some(names, 3)}." for kind, names in mismatches.items())
    require(
        not mismatches,
        f"{path} does not fit the network. {details} Use the recipe and code that made the file.",
    )
    model.load_state_dict(matching, strict=False)


def _compare(
    model: nn.Module, state: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    own = model.state_dict()
    shared = [name for name in own if name in state]
    mismatches = {
        # Old files lack BN's step counter, which nothing here reads.
        "Not in the file": [n for n in own if n not in state and "num_batches_tracked" not in n],
        "Not in the network": [name for name in state if name not in own],
        "Of another shape": [name for name in shared if own[name].shape != state[name].shape],
    }
    matching = {name: state[name] for name in shared if own[name].shape == state[name].shape}
    return matching, {kind: names for kind, names in mismatches.items() if names}
