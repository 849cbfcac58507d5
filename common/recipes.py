"""Recipe files, and the plain values that stand for options in recipes and checkpoints."""

import dataclasses
import runpy
import traceback
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from .errors import UserError, require, suggest


def read_recipe(path: Path, config: type, _above: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """The typed values that a recipe and its bases set: a dictionary each, the deepest first."""
    return [typed_values(_public(names), config, file) for file, names in _run_layers(path, _above)]


def former_values(path: Path) -> dict[str, Any]:
    """What a corrected recipe said before: its `_formerly`, less the options that are set above."""
    former: dict[str, Any] = {}
    for _, names in _run_layers(path):
        former = {name: value for name, value in former.items() if name not in names}
        former |= names.get("_formerly", {})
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
        hint = suggest(name, known) or " Start a helper variable's name with _."
        require(name in known, f"{source}: unknown option {name}.{hint}")
        try:
            typed[name] = _convert(value, hints[name])
        except (TypeError, ValueError):
            raise UserError(
                f"{source}: {name} cannot be {value!r}. Give {_describe(hints[name])}."
            ) from None
    return typed


def plain_values(options: Any) -> dict[str, Any]:
    """A dataclass as strings, numbers and lists, which JSON and `weights_only` both take."""
    return {f.name: _plain(getattr(options, f.name)) for f in dataclasses.fields(options)}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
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
    if origin is tuple:
        length = "" if parts[-1] is ... else f" of {len(parts)}"
        return f"a list{length}, each {_describe(parts[0])}"
    if parts:
        return " or ".join(map(_describe, parts))
    words = {int: "a whole number", float: "a number", bool: "True or False", Path: "a path"}
    return "None" if kind is type(None) else words.get(kind, "text in quotes")
