"""Putting weights into a network: ours and other people's, and the input that they expect."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from .checkpoint import (
    check_checkpoint,
    is_ours,
    locate_weights,
    not_finite,
    read_torch_file,
    require_finite_weights,
    validated_weights,
)
from .config import AnyConfig, config_from_checkpoint, config_from_recipe, recorded_options
from .doubts import doubt, going_on
from .encoders import describe
from .errors import UserError, name_some, require
from .formats.folders import hiding
from .logs import log, log_later
from .options import EncoderConfig
from .runtime.fingerprint import other_code
from .start import task_folder

Network = TypeVar("Network", bound=nn.Module)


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

    def required_options(
        self, config: type[AnyConfig], recipe: Path | str | None, example: str
    ) -> AnyConfig:
        """`options`, where nothing else can describe the network. `example` names a recipe."""
        if (options := self.options(config, recipe)) is None:
            raise UserError(
                f"{self.path} does not describe its network. Name the recipe, as in "
                f"--cfg {task_folder(config) / 'configs' / example}."
            )
        return options

    def restore(self, model: Network, state: Mapping[str, Tensor]) -> Network:
        """The network in eval mode, with all of `state`: this file's weights, under our names."""
        load_exactly(model, state, self.path)
        self.require_same_code(model)
        return model.eval()

    def initialise(self, model: nn.Module, state: Mapping[str, Tensor]) -> None:
        """The same for --init, which loads what fits."""
        load_matching(model, state, self.path)
        self.check_code(model)

    def check_code(self, model: nn.Module) -> None:
        """For weights that will be trained on, and so may start an edited network."""
        if complaint := other_code(model, self.contents, self.path):
            log.warning(complaint)

    def require_same_code(self, model: nn.Module) -> None:
        """Refuse a network that does not compute what the one that saved the file did."""
        if complaint := other_code(model, self.contents, self.path):
            doubt(complaint)

    def get(self, name: str, default: Any = None) -> Any:
        """What our training stored beside the weights."""
        return self.contents.get(name, default) if self.is_ours else default


def open_weights(path: Path | str, task: str) -> WeightsFile:
    stored = read_torch_file(path := Path(path))
    if ours := is_ours(stored):
        check_checkpoint(stored, task, path)
    return WeightsFile(path, stored, ours)


def training_marks(checkpoint: Path | str) -> dict[str, Any] | None:
    """What `Run.note_files` has stored. None for other people's weights, and for their names."""
    path = locate_weights(Path(checkpoint))
    stored = read_torch_file(path) if path.is_file() else {}
    return stored.get("training_files") if is_ours(stored) else None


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
    if 2 * len(matching) < min(len(state), len(model.state_dict())):
        doubt(
            f"Only {len(matching)} of the {len(state)} tensors in {path} fit this network, so most "
            "of it would start at random. Choose the network that the file was made for."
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


def settle(
    cfg: AnyConfig, choose: Callable[[AnyConfig], Mapping[str, Any]] = lambda cfg: {}
) -> AnyConfig:
    """Fill in `cfg.left_open()`, before `Run` starts.

    A run that continues has them in its record, and so needs neither --init nor a download.
    A new one takes what the task's `choose` gives, and the rest from its public encoder.
    """
    recorded = recorded_options(cfg)
    with going_on(cfg.anyway or bool(recorded)), hiding(cfg.kept_apart):
        values = {n: getattr(recorded, n) for n in cfg.left_open()} if recorded else choose(cfg)
        cfg = dataclasses.replace(cfg, **values)
        if isinstance(cfg, EncoderConfig):
            if cfg.out and cfg.tune != "all" and not (recorded or cfg.starts_trained):
                doubt(
                    f"--tune {cfg.tune} would freeze random weights. Pass --pretrained or --init."
                )
            cfg = dataclasses.replace(cfg, **{} if recorded else _scaling_of_init(cfg))
            cfg = dataclasses.replace(cfg, **_encoder_values(cfg))
    return cfg


def _scaling_of_init(cfg: EncoderConfig) -> dict[str, Any]:
    wanted = [option for option in ("mean", "std") if getattr(cfg, option) is None]
    if not (cfg.out and cfg.init and wanted):
        return {}
    theirs = open_weights(cfg.init, cfg.TASK).get("config", {})
    return {option: theirs.get(option) for option in wanted}


def _encoder_values(cfg: EncoderConfig) -> dict[str, Any]:
    name = cfg.public_encoder
    wanted = [option for option in cfg.OF_ENCODER if getattr(cfg, option) is None]
    if name is None:
        return {"architecture": None} | {option: getattr(type(cfg), option) for option in wanted}
    if not wanted and cfg.architecture and json.loads(cfg.architecture)["of"] == name:
        return {}  # as from --init, or from a record
    own = describe(name)
    used = [cfg.mean or own.mean, cfg.std or own.std]
    if cfg.pretrained and not cfg.init and not np.allclose(used, [own.mean, own.std], atol=1e-3):
        mean, std = (" ".join(f"{value:g}" for value in each) for each in (own.mean, own.std))
        log_later(
            f"warning: {name} was trained with --mean {mean} --std {std}, and this run asks for "
            "other values. For the encoder's own, pass --mean None --std None."
        )
    return {option: getattr(own, option) for option in (*wanted, "architecture")}
