"""Putting weights into a network: ours, other people's and timm's."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .checkpoint import (
    cannot_get,
    check_checkpoint,
    is_ours,
    not_finite,
    read_torch_file,
    require_finite_weights,
    validated_weights,
)
from .config import AnyConfig, config_from_checkpoint, config_from_recipe
from .errors import UserError, name_some, require, suggest
from .logs import log
from .runtime.fingerprint import warn_of_other_code


@dataclass(frozen=True)
class WeightsFile:
    """One of our checkpoints, already checked, or somebody else's file."""

    path: Path
    contents: Any
    is_ours: bool

    def state(self, *foreign_keys: str) -> dict[str, Tensor]:
        """The network's weights. `foreign_keys` are those of `bare_state`."""
        if self.is_ours:
            return validated_weights(self.contents)
        return bare_state(self.contents, self.path, *foreign_keys)

    def options(self, config: type[AnyConfig], recipe: Path | str | None) -> AnyConfig | None:
        """Ours hold their own. Other files need a recipe to describe them."""
        if self.is_ours:
            if recipe:
                log.warning(f"--cfg has no effect: {self.path} holds its own options.")
            return config_from_checkpoint(config, self.contents, self.path)
        return config_from_recipe(config, recipe) if recipe else None

    def check_code(self, model: nn.Module) -> None:
        """Warn if this network does not compute what the one that saved the file did."""
        warn_of_other_code(model, self.contents, self.path)

    def get(self, name: str, default: Any = None) -> Any:
        """What our training stored beside the weights."""
        return self.contents.get(name, default) if self.is_ours else default


def open_weights(path: Path | str, task: str) -> WeightsFile:
    stored = read_torch_file(path := Path(path))
    if ours := is_ours(stored):
        check_checkpoint(stored, task, path)
    return WeightsFile(path, stored, ours)


def rename_keys(state: Mapping[str, Tensor], rules: Iterable[tuple[str, Any]]) -> dict[str, Tensor]:
    """Apply each `re.sub` rule, in order, to every key."""
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return dict(state)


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
    require_finite_weights(matching, path, not_finite(model.state_dict()))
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
    require_finite_weights(matching, path, not_finite(model.state_dict()))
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


def timm_model(name: str, pretrained: bool, size: int | None = None, **options: Any) -> Any:
    """`size` is the images' side, which a transformer must know."""
    import timm

    try:
        if size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = size
        return timm.create_model(name, pretrained, **options)
    except Exception as error:  # timm and the hub's client raise many kinds
        raise cannot_get(f"timm/{name}", error) from None


def freeze(groups: Mapping[str, Iterable[nn.Module]], names: Iterable[str]) -> None:
    """Freeze the groups of layers that --freeze names. Call it on a network in training mode."""
    for name in names:
        if name not in groups:
            tops = [top for top in groups if "." not in top.removeprefix("timm.")]
            inside = ", or name a layer inside one" * (len(tops) < len(groups))
            raise UserError(
                f"--freeze: this network has no {name}.{suggest(name, groups)} "
                f"Choose from {name_some(tops, 20)}{inside}."
            )
        freeze_layers(groups[name])


def freeze_layers(layers: Iterable[nn.Module]) -> None:
    """Keep their weights and running statistics as they are. Dropout and drop path go on."""
    for layer in nn.ModuleList(layers).requires_grad_(False).modules():
        if getattr(layer, "track_running_stats", False):
            layer.eval()
