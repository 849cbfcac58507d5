"""A script's options: the defaults, then the recipe, then the flags; or what a run recorded."""

import argparse
import contextlib
import dataclasses
import io
import re
import runpy
import sys
import traceback
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from . import cluster
from .checkpoint import DamagedFile, load_checkpoint
from .doubts import anyway
from .errors import UserError, require, suggest
from .files import is_cached, is_there
from .logs import log, log_later
from .migrations import FORMERLY, was_corrected
from .options import CommonConfig, check_options, flag, plain, typed_values
from .runtime.run_folder import RunFolder
from .start import ROOT, source_folder, task_folder

AnyConfig = TypeVar("AnyConfig", bound=CommonConfig)
Options = TypeVar("Options")

# Two ways to say one thing. Setting either takes back what a lower layer said with the other.
_TAKES_BACK = {"epochs": "steps", "val_data": "val_fraction", "val_fraction": "val_data"}


def load_config(
    config: type[AnyConfig],
    demo_data: Callable[[], Mapping[str, Any]] | None = None,
    args: Sequence[str] | None = None,
) -> AnyConfig:
    """Resolve the command line. `demo_data` writes the demo's data and returns its options."""
    args = _arguments(args)
    given = given_flags(config, args)
    folder = source_folder(config)
    named = _named_recipe(args) or (folder and folder / config.DEFAULT_RECIPE)
    recipe = named and find_recipe(config, named)
    cfg, values = _resolve(config, recipe, args, given)
    if recipe and (base := _base_for_own_data(cfg, recipe)):
        log_later(f"For your own data, {base} takes the place of the demo's settings.")
        cfg, values = _resolve(config, recipe, args, given, base)
    cfg = dataclasses.replace(cfg, **_kept_options(cfg, values, given))

    if cfg.data is None and recipe:
        if not (cfg.demo and demo_data):
            raise UserError(f"{recipe} names no training data. Pass --data PATH.")
        stated = values.keys() - {"data"} | ({"val_data"} if cfg.val_fraction else set())
        cfg = dataclasses.replace(cfg, **{k: v for k, v in demo_data().items() if k not in stated})
    cfg.check_best_metric_set()
    for complaint in _unused_flags(cfg, given):
        log_later(f"warning: {complaint}")
    object.__setattr__(cfg, "from_flags", given)
    return cfg


def _resolve(
    config: type[AnyConfig],
    recipe: Path | None,
    args: list[str],
    given: set[str],
    for_demo: Path | None = None,
) -> tuple[AnyConfig, dict[str, Any]]:
    """The options, and those of them that the recipe or a flag has stated."""
    values = _recipe_values(config, recipe, for_demo) if recipe else {}
    values["cfg"] = recipe
    parsed = _parse(config, args, default=config(**values))
    values = _overlay(values, {name: getattr(parsed, name) for name in given}, "the flags")
    name = "-".join(filter(None, (recipe.stem if recipe else "run", cluster.job_name())))
    values |= {"cfg": recipe, "out": parsed.out or Path("runs", config.task_name(), name)}
    return config(**parsed.implied_defaults() | values), values


def _base_for_own_data(cfg: CommonConfig, recipe: Path) -> Path | None:
    """None if the demo's recipe was asked for by name, or the run has begun with it."""
    if not (cfg.OWN_DATA_RECIPE and cfg.demo and cfg.data) or is_cached(cfg.data):
        return None
    recorded = recorded_options(cfg)
    if _run(recipe).get("demo") or (recorded and recorded.demo):
        return None
    return find_recipe(type(cfg), Path(cfg.OWN_DATA_RECIPE))


def recorded_options(cfg: AnyConfig) -> AnyConfig | None:
    """Of the run that `cfg` continues. None for a new run, or a fault that resuming will name."""
    if cfg.out is None or cfg.resume == "never":
        return None
    folder = RunFolder(cfg.out)
    paths = [folder.last, folder.previous] if cfg.resume == "auto" else [Path(cfg.resume)]
    for path in filter(is_there, paths):
        with contextlib.suppress(DamagedFile):
            return config_from_checkpoint(type(cfg), load_checkpoint(path, cfg.TASK), path)
    return None


def _kept_options(cfg: CommonConfig, stated: Collection[str], given: set[str]) -> dict[str, Any]:
    """A run continues with its record, unless the recipe or a flag now says something else."""
    if not (recorded := recorded_options(cfg)):
        return {}
    # Another recipe also speaks through the defaults that it leaves alone.
    is_same_recipe = Path(recorded.cfg or "").name == Path(cfg.cfg or "").name
    free = {*cfg.FREE_ON_RESUME, *cfg.left_open(), *given}
    stated = {*stated, *cfg.STARTING_FILES}
    before, kept = _before_corrections(cfg), {}
    for name in (field.name for field in dataclasses.fields(cfg) if field.name not in free):
        then, now = getattr(recorded, name), getattr(cfg, name)
        is_unsaid = name not in stated and (is_same_recipe or name in cfg.FORMERLY)
        is_corrected = name in before and was_corrected(plain(then), before[name])
        if name in FORMERLY:  # it has no flag
            kept[name] = then
        elif plain(then) != plain(now) and (is_unsaid or is_corrected):
            log_later(
                f"This run keeps the {flag(name)} {then} that it started with. New runs get {now}."
            )
            kept[name] = then
    return kept


def _before_corrections(cfg: CommonConfig) -> dict[str, Any]:
    """What our recipes under `cfg` once said, less the options that are set above them."""
    before: dict[str, Any] = {}
    for file, names in _run_layers(cfg.cfg) if cfg.cfg else ():
        before = {name: value for name, value in before.items() if name not in names}
        if file.resolve().parent == task_folder(type(cfg)) / "configs":
            before |= cfg.CORRECTED_RECIPES.get(file.name, {})
    return before


def config_from_recipe(config: type[AnyConfig], recipe: Path | str) -> AnyConfig:
    return config(**_recipe_values(config, find_recipe(config, Path(recipe))))


def find_recipe(config: type[CommonConfig], name: Path) -> Path:
    """A file, or else a shipped recipe: `small`, or `TASK/configs/small.py` from any folder."""
    task = task_folder(config)
    shipped = task / "configs" / f"{str(name).removesuffix('.py')}.py"
    places = (name, task.parent / name, ROOT / name, shipped)
    return next((path for path in places if path.is_file()), name)


def config_from_checkpoint(
    config: type[AnyConfig], checkpoint: Mapping[str, Any], path: Path
) -> AnyConfig:
    """The options stored in a checkpoint. A missing one takes its former value, or its default."""
    known = {field.name for field in dataclasses.fields(config)}  # a copy of a task may have more
    stored = FORMERLY | config.FORMERLY | checkpoint["config"]
    stored = {name: value for name, value in stored.items() if name in known}
    return config(**typed_values(stored, config, path))


def _named_recipe(args: Sequence[str]) -> Path | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cfg", type=Path, nargs="?")
    return parser.parse_known_args(args)[0].cfg


def _recipe_values(
    config: type[CommonConfig], recipe: Path, for_demo: Path | None = None
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for layer in read_recipe(recipe, config):
        if for_demo and layer.get("demo"):
            layer = _recipe_values(config, for_demo)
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


def read_recipe(path: Path, config: type) -> list[dict[str, Any]]:
    """The typed values that a recipe and its bases set: a dictionary each, the deepest first."""
    return [typed_values(_public(names), config, file) for file, names in _run_layers(path)]


def _run_layers(path: Path, _above: tuple[Path, ...] = ()) -> list[tuple[Path, dict[str, Any]]]:
    named_by = f" (the base of {_above[-1]})" if _above else ""
    require(
        path.is_file(),
        f"No recipe {path}{named_by}. Name a Python file, such as those in the task's configs/.",
    )
    require(
        path.resolve() not in [above.resolve() for above in _above],
        f"{path}{named_by} builds on itself. Remove one of the `base` lines.",
    )
    assignments = _run(path)
    base = assignments.pop("base", None)
    require(isinstance(base, str | Path | None), f"{path}: `base` must be a file's name.")
    layers = _run_layers(path.parent / base, (*_above, path)) if base else []
    return [*layers, (path, assignments)]


def _run(path: Path) -> dict[str, Any]:
    try:
        return runpy.run_path(str(path))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        raise UserError(
            f"{path}, line {line}: {getattr(error, 'msg', error)}. A recipe is Python "
            'assignments, such as batch_size = 512 or data = "faces/train", saved as UTF-8.'
        ) from None


def _public(names: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in names.items()
        if not (name.startswith("_") or callable(value) or isinstance(value, types.ModuleType))
    }


def parse_flags(options: type[Options], args: Sequence[str] | None = None) -> Options:
    given = given_flags(options, args := _arguments(args))
    check_options(parsed := _parse(options, args, default=None))
    for complaint in _unused_flags(parsed, given):
        log.warning(complaint)
    anyway.set(getattr(parsed, "anyway", False))
    return parsed


def print_demo_folder(demo_folder: Callable[[], Path]) -> None:
    """A demo.py as a script."""
    about = "Write the demo's data into the cache, unless it is there, and print its folder."
    argparse.ArgumentParser(description=about).parse_args()
    print(demo_folder())


def _arguments(args: Sequence[str] | None) -> list[str]:
    """A shell leaves the ~ in `--out=~/x`, and in quotes. A notebook's command line is not ours."""
    if args is None and Path(sys.argv[0]).stem in ("ipykernel_launcher", "colab_kernel_launcher"):
        return []
    return [
        re.sub(r"^(--[\w-]+=)?~(?=/|$)", lambda m: (m[1] or "") + str(Path.home()), each)
        for each in (sys.argv[1:] if args is None else args)
    ]


def _unused_flags(options: Any, given: set[str]) -> list[str]:
    unused = options.unused() if hasattr(options, "unused") else {}
    return [f"{flag(n)} has no effect without {need}." for n, need in unused.items() if n in given]


def _parse(options: type[Options], args: list[str], default: Options | None) -> Options:
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.cli(options, args=args, default=default or tyro.MISSING_NONPROP)
    except SystemExit as stop:
        if not stop.code:  # after --help
            raise
        raise UserError(_unbox(complaint.getvalue())) from None


def given_flags(options: Any, args: Sequence[str]) -> set[str]:
    """The fields that `args` sets. An unknown flag is an error that suggests the nearest."""
    known = {flag(field.name): field.name for field in dataclasses.fields(options)}
    given = set()
    for argument in args:
        spelling = argument.partition("=")[0].replace("_", "-")
        if not spelling.startswith("--") or spelling in ("--", "--help"):
            continue
        name = known.get(spelling) or known.get(spelling.replace("--no-", "--", 1))
        if name is None:
            hint = suggest(spelling, known) or " See --help."
            raise UserError(f"Unknown option {spelling}.{hint}")
        given.add(name)
    return given


def _unbox(complaint: str) -> str:
    """The text of tyro's framed error as one line, without its closing pointer to the help."""
    lines = re.findall(r"^[│|](.*)[│|]$", re.sub(r"\x1b\[[0-9;]*m", "", complaint), re.MULTILINE)
    text = " ".join(" ".join(line for line in lines if line.strip(" ─-")).split()) or complaint
    text = re.split("Argument helptext|For full helptext|Got errors", text)[0]
    return f"{text.rstrip(' .')}. See --help."
