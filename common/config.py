"""A training run's options: the defaults, then the recipe, then the flags."""

import argparse
import contextlib
import dataclasses
import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from . import slurm
from .errors import UserError, require
from .flags import given_flags, parse_flags
from .logs import log_later
from .options import CommonConfig, flag
from .recipes import former_values, read_recipe, typed_values
from .run_folder import RunFolder
from .script import run_script

AnyConfig = TypeVar("AnyConfig", bound=CommonConfig)

# Two ways to say one thing. Setting either takes back what a lower layer said with the other.
_TAKES_BACK = {"epochs": "steps", "val_data": "val_fraction", "val_fraction": "val_data"}


def load_config(
    config: type[AnyConfig],
    demo_data: Callable[[], Mapping[str, Any]] | None = None,
    args: Sequence[str] | None = None,
) -> AnyConfig:
    """Resolve the command line. `demo_data` writes the demo's data and returns its options."""
    args = sys.argv[1:] if args is None else args
    given = given_flags(config, args)
    recipe = find_recipe(config, _named_recipe(args) or task_folder(config) / config.DEFAULT_RECIPE)
    values: dict[str, Any] = _recipe_values(config, recipe) | {"cfg": recipe}
    parsed = parse_flags(config, args, default=config(**values))
    values = _overlay(values, {name: getattr(parsed, name) for name in given}, "the flags")
    values["cfg"] = recipe

    if parsed.data is None:
        if not (parsed.demo and demo_data):
            raise UserError(f"{recipe} names no training data. Pass --data PATH.")
        stated = {name: value for name, value in values.items() if name != "data"}
        values = {**demo_data(), **({"val_data": ()} if parsed.val_fraction else {}), **stated}
    if parsed.out is None:
        name = f"{recipe.stem}-{job}" if (job := slurm.job_name()) else recipe.stem
        values["out"] = Path("runs", task_folder(config).name, name)
    cfg = config(**values)
    cfg.check_best_metric_set()
    former = {name: value for name, value in former_values(recipe).items() if name not in given}
    return _as_it_started(cfg, former) if former else cfg


def _as_it_started(cfg: AnyConfig, former: dict[str, Any]) -> AnyConfig:
    """A run that began before its recipe was corrected continues with the former values."""
    assert cfg.out and cfg.cfg
    folder, started_with = RunFolder(cfg.out), {}
    with contextlib.suppress(OSError, ValueError, KeyError, UserError):  # resuming names the fault
        if folder.holds_run() and folder.config.exists():
            started_with = json.loads(folder.config.read_bytes())["config"]
        elif folder.holds_run() or cfg.resume not in ("auto", "never"):
            from .checkpoint import load_checkpoint

            path = folder.last if folder.holds_run() else Path(cfg.resume)
            started_with = load_checkpoint(path, cfg.TASK)["config"]
    kept = {name: value for name, value in former.items() if started_with.get(name, ...) == value}
    for name, value in kept.items():
        log_later(
            f"This run keeps the {flag(name)} {value} that it started with. "
            f"For new runs, its recipe now says {getattr(cfg, name)}."
        )
    return dataclasses.replace(cfg, **typed_values(kept, type(cfg), cfg.cfg))


def answer_help(config: type[CommonConfig]) -> None:
    """Print the help and exit, if it was asked for. Scripts call it before importing torch."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        run_script(lambda: load_config(config))


def config_from_recipe(config: type[AnyConfig], recipe: Path | str) -> AnyConfig:
    return config(**_recipe_values(config, find_recipe(config, Path(recipe))))


def find_recipe(config: type[CommonConfig], name: Path) -> Path:
    """A file, or else a shipped recipe: `small`, or `TASK/configs/small.py` from any folder."""
    task = task_folder(config)
    places = (name, task.parent / name, task / "configs" / f"{str(name).removesuffix('.py')}.py")
    return next((path for path in places if path.is_file()), name)


def config_from_checkpoint(
    config: type[AnyConfig], checkpoint: Mapping[str, Any], path: Path
) -> AnyConfig:
    """The options stored in a checkpoint. One that is missing there takes its default."""
    # A copied task folder may have options that this one lacks.
    known = {field.name for field in dataclasses.fields(config)}
    stored = {name: value for name, value in checkpoint["config"].items() if name in known}
    return config(**typed_values(stored, config, path))


def task_folder(config: type) -> Path:
    return Path(inspect.getfile(config)).resolve().parent


def _named_recipe(args: Sequence[str]) -> Path | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cfg", type=Path, nargs="?")
    return parser.parse_known_args(args)[0].cfg


def _recipe_values(config: type[CommonConfig], recipe: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for layer in read_recipe(recipe, config):
        values = _overlay(values, layer, str(recipe))
    return values


def _overlay(below: dict[str, Any], above: dict[str, Any], source: str) -> dict[str, Any]:
    merged = below | above
    for chosen, other in _TAKES_BACK.items():
        if above.get(chosen):
            both = f"Both {flag(chosen)} and {flag(other)} are set in {source}. Keep one."
            require(not above.get(other), both)
            merged[other] = getattr(CommonConfig, other)
    return merged
