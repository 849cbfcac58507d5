"""A script's options: the defaults, then the recipe, then the flags, which tyro parses."""

import argparse
import contextlib
import dataclasses
import enum
import io
import json
import re
import runpy
import sys
import traceback
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import tyro

from . import cluster
from .errors import UserError, require, suggest
from .files import is_there, reading
from .logs import log, log_later
from .options import CommonConfig, flag, require_finite
from .runtime.run_folder import RunFolder
from .script import run_script
from .start import ROOT, place_of

AnyConfig = TypeVar("AnyConfig", bound=CommonConfig)
COMMON = Path(__file__).resolve().parent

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
    values: dict[str, Any] = _recipe_values(config, recipe) | {"cfg": recipe} if recipe else {}
    parsed = _parse(config, args, default=config(**values))
    values = _overlay(values, {name: getattr(parsed, name) for name in given}, "the flags")
    values["cfg"] = recipe
    values = parsed.implied_defaults() | values

    if parsed.data is None and recipe:
        if not (parsed.demo and demo_data):
            raise UserError(f"{recipe} names no training data. Pass --data PATH.")
        stated = {name: value for name, value in values.items() if name != "data"}
        values = {**demo_data(), **({"val_data": ()} if parsed.val_fraction else {}), **stated}
    if parsed.out is None:
        name = "-".join(filter(None, (recipe.stem if recipe else "run", cluster.job_name())))
        values["out"] = Path("runs", task_name(config), name)
    cfg = config(**values)
    cfg.check_best_metric_set()
    for complaint in _unused_flags(cfg, given):
        log_later(f"warning: {complaint}")
    former = {name: value for name, value in config.FORMERLY.items() if name not in values}
    former |= {k: v for k, v in (former_values(recipe) if recipe else {}).items() if k not in given}
    cfg = _as_it_started(cfg, former) if former else cfg
    object.__setattr__(cfg, "from_flags", given)
    return cfg


def options_at_start(cfg: CommonConfig) -> dict[str, Any]:
    """The plain options of the run that `cfg` continues. Empty for a new run."""
    if cfg.out is None:
        return {}
    folder = RunFolder(cfg.out)
    with contextlib.suppress(ValueError, KeyError), reading(folder.config):  # resuming names it
        if folder.holds_run() and is_there(folder.config):
            return json.loads(folder.config.read_bytes())["config"]
        if folder.holds_run() or cfg.resume not in ("auto", "never"):
            from .checkpoint import DamagedFile, load_checkpoint

            path = folder.last if folder.holds_run() else Path(cfg.resume)
            with contextlib.suppress(DamagedFile):
                return load_checkpoint(path, cfg.TASK)["config"] if is_there(path) else {}
    return {}


def _as_it_started(cfg: AnyConfig, former: dict[str, Any]) -> AnyConfig:
    """A run that began before its recipe was corrected continues with the former values."""
    assert cfg.out
    started_with = options_at_start(cfg)
    kept = {}
    for name, before in former.items() if started_with else ():
        values = list(before) if isinstance(before, set) else [before]  # corrected more than once
        # An option that did not exist then had its former value too.
        if (value := started_with.get(name, values[0])) in values:
            kept[name] = value
    for name, value in kept.items():
        log_later(
            f"This run keeps the {flag(name)} {value} that it started with. "
            f"New runs get {getattr(cfg, name)}."
        )
    return dataclasses.replace(cfg, **typed_values(kept, type(cfg), cfg.cfg or cfg.out))


def answer_help(config: type) -> None:
    """Print the help and exit, if it was asked for. Scripts call it before importing torch."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        parse: Any = load_config if issubclass(config, CommonConfig) else parse_flags
        run_script(lambda: parse(config))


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
    # A copied task folder may have options that this one lacks.
    known = {field.name for field in dataclasses.fields(config)}
    stored = {name: value for name, value in checkpoint["config"].items() if name in known}
    return config(**typed_values(config.FORMERLY | stored, config, path))


def task_folder(config: type) -> Path:
    """Where the options are written. A notebook's have their base's folder, or else this one."""
    return source_folder(config) or Path.cwd()


def task_name(config: type[CommonConfig]) -> str:
    """As launch.sh takes it, such as exp/mine."""
    return str(place_of(folder)) if (folder := source_folder(config)) else config.TASK


def source_folder(config: type) -> Path | None:
    for kind in config.__mro__:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if file and Path(file).is_file() and Path(file).resolve().parent != COMMON:
            return Path(file).resolve().parent
    return None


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


def read_recipe(path: Path, config: type, _above: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """The typed values that a recipe and its bases set: a dictionary each, the deepest first."""
    return [typed_values(_public(names), config, file) for file, names in _run_layers(path, _above)]


def former_values(path: Path) -> dict[str, Any]:
    """What a corrected recipe said before, less the options that are set above it."""
    former: dict[str, Any] = {}
    for file, names in _run_layers(path):
        former = {name: value for name, value in former.items() if name not in names}
        former |= names.get("_formerly", {})  # where 0.2.0's recipes have it
        table = file.resolve().parent.parent / "_compat/__init__.py"
        if file.resolve().parent.name == "configs" and table.is_file():
            former |= _run(table).get("FORMER_RECIPES", {}).get(file.name, {})
    return former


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


def typed_values(values: Mapping[str, Any], config: type, source: Path) -> dict[str, Any]:
    """Check plain values against a dataclass's fields, and convert them to its types."""
    hints = typing.get_type_hints(config)
    known = [field.name for field in dataclasses.fields(config)]
    typed = {}
    for name, value in values.items():
        if name not in known:
            hint = suggest(name, known) or " Start a helper variable's name with _."
            raise UserError(f"{source}: unknown option {name}.{hint}")
        try:
            typed[name] = _typed(name, value, config, hints[name])
        except (TypeError, ValueError):
            raise UserError(
                f"{source}: {name} cannot be {value!r}. Give {_describe(hints[name])}."
            ) from None
    return typed


def _typed(name: str, value: Any, config: type, kind: Any) -> Any:
    try:
        return _convert(value, kind)
    except (TypeError, ValueError):
        if repr(value) == repr(getattr(config, name, ...)):
            return value  # a default may stray from its type, as in `size: int = None`
        raise


def plain_values(options: Any) -> dict[str, Any]:
    """A dataclass as strings, numbers and lists, which JSON and `weights_only` both take."""
    return {f.name: _plain(getattr(options, f.name)) for f in dataclasses.fields(options)}


def require_resumable_options(cfg: CommonConfig) -> None:
    """Every option must come back from a checkpoint as it went in."""
    hints = typing.get_type_hints(type(cfg))
    for name, value in plain_values(cfg).items():
        try:
            json.dumps(value)
            comes_back = _plain(_typed(name, value, type(cfg), hints[name])) == value
        except (TypeError, ValueError):
            comes_back = False
        require(
            comes_back,
            f"A checkpoint cannot hold {flag(name)} {getattr(cfg, name)!r}. Annotate the option "
            "with its type: a number, string, path or enum, or a tuple, list or dict of them.",
        )


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "tolist"):  # NumPy's numbers
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def _convert(value: Any, kind: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        for part in parts:
            try:
                return _convert(value, part)
            except (TypeError, ValueError):
                continue
    elif origin is Literal:
        return parts[parts.index(value)]
    elif kind is Any:
        return value
    elif kind in (tuple, list, dict) or origin in (list, Sequence, dict, Mapping):
        if (origin or kind) not in (dict, Mapping):
            items = value if isinstance(value, tuple | list) else [value]
            converted = [_convert(item, parts[0] if parts else Any) for item in items]
            return converted if (origin or kind) is list else tuple(converted)
        keys, values = parts or (Any, Any)
        return {_convert(k, keys): _convert(v, values) for k, v in dict(value).items()}
    elif isinstance(kind, enum.EnumType):
        return kind.__members__.get(value) or kind(value)
    elif origin is tuple:
        items = value if isinstance(value, tuple | list) else [value]
        kinds = [parts[0]] * len(items) if parts[-1] is ... else parts
        return tuple(_convert(item, part) for item, part in zip(items, kinds, strict=True))
    elif kind is Path:
        return Path(value).expanduser()
    elif type(value) is kind:
        return value
    elif (kind, type(value)) in ((float, int), (str, type(Path()))):
        return kind(value)
    elif kind is int and isinstance(value, float) and value.is_integer():  # steps = 1e5
        return int(value)
    raise TypeError(value)


def _describe(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return "one of " + ", ".join(map(repr, parts))
    if origin in (list, Sequence, dict, Mapping):
        return f"a {'list' if len(parts) == 1 else 'dictionary'}, each {_describe(parts[-1])}"
    if origin is tuple:
        length = "" if parts[-1] is ... else f" of {len(parts)}"
        return f"a list{length}, each {_describe(parts[0])}"
    if parts:
        return " or ".join(map(_describe, parts))
    words = {int: "a whole number", float: "a number", bool: "True or False", Path: "a path"}
    return "None" if kind is type(None) else words.get(kind, "text in quotes")


Options = TypeVar("Options")


def parse_flags(
    options: type[Options], args: Sequence[str] | None = None, default: Options | None = None
) -> Options:
    given = given_flags(options, args := _arguments(args))
    require_finite(parsed := _parse(options, args, default))
    for complaint in _unused_flags(parsed, given):
        log.warning(complaint)
    return parsed


def _arguments(args: Sequence[str] | None) -> list[str]:
    """A shell leaves the ~ in `--out=~/x`, and in quotes. A notebook's command line is not ours."""
    if args is None and Path(sys.argv[0]).stem in ("ipykernel_launcher", "colab_kernel_launcher"):
        return []
    return [
        re.sub(r"^(--[\w-]+=)?~(?=/|$)", lambda m: (m[1] or "") + str(Path.home()), each)
        for each in (sys.argv[1:] if args is None else args)
    ]


def _unused_flags(options: Any, given: set[str]) -> list[str]:
    unused = options.unused() if callable(getattr(options, "unused", None)) else {}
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
