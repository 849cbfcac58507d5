"""Putting weights into a network: ours and other people's, and the input that they expect."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from .checkpoint import (
    check_checkpoint,
    is_ours,
    not_finite,
    read_torch_file,
    require_finite_weights,
    validated_weights,
)
from .config import (
    AnyConfig,
    config_from_checkpoint,
    config_from_recipe,
    options_at_start,
    typed_values,
)
from .encoders import describe
from .errors import name_some, require
from .logs import log, log_later
from .options import EncoderConfig
from .runtime.fingerprint import warn_of_other_code

AnyEncoderConfig = TypeVar("AnyEncoderConfig", bound=EncoderConfig)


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


def identity_of(model: nn.Module, *more: Tensor, settings: str = "") -> str:
    """A digest of the weights, and of what else decides an embedding."""
    digest = hashlib.sha256()
    for tensor in (*(tensor for _, tensor in sorted(model.state_dict().items())), *more):
        digest.update(tensor.cpu().contiguous().numpy().data)
    digest.update(settings.encode())
    return digest.hexdigest()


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


def with_encoder_values(cfg: AnyEncoderConfig, name: str | None) -> AnyEncoderConfig:
    """Fill in the options that are left to the public encoder `name`, if the network has one.

    A run that continues takes them from its own record, and so downloads nothing.
    """
    if cfg.tune != "all" and not (cfg.init or getattr(cfg, "pretrained", False)):
        log_later(
            f"warning: --tune {cfg.tune} freezes random weights. Pass --pretrained or --init."
        )
    wanted = [option for option in cfg.OF_ENCODER if getattr(cfg, option) is None]
    if name is None:
        usual = {option: getattr(type(cfg), option) for option in wanted}
        return dataclasses.replace(cfg, architecture=None, **usual)
    options = (*wanted, "architecture")
    started = options_at_start(cfg)
    if started.get(cfg.ENCODER) == getattr(cfg, cfg.ENCODER):
        values = {option: started.get(option) for option in options}
        return dataclasses.replace(cfg, **typed_values(values, type(cfg), cfg.out or Path()))
    if not wanted and cfg.architecture and json.loads(cfg.architecture)["of"] == name:
        return cfg  # as from --init
    own = describe(name)
    cfg = dataclasses.replace(cfg, **{option: getattr(own, option) for option in options})
    used = [getattr(cfg, "mean", own.mean), getattr(cfg, "std", own.std)]
    if getattr(cfg, "pretrained", False) and not np.allclose(used, [own.mean, own.std], atol=1e-3):
        mean, std = (" ".join(f"{value:g}" for value in each) for each in (own.mean, own.std))
        log_later(
            f"warning: {name} was trained with --mean {mean} --std {std}, and this run has other "
            "values. For the encoder's own, pass --mean None --std None."
        )
    return cfg
