"""What timm's own files say about their network: its input, its shape and its classes."""

import json
from pathlib import Path
from typing import Any

from common.encoders import SOURCES, describe
from common.errors import require
from common.formats.text import read_json, read_lines

from ..options import Config
from .classes import ModelClasses

_HUB_FILES = ("model.safetensors", "pytorch_model.bin")


def folder_name(path: Path) -> str | None:
    """local-dir:FOLDER, for a folder in timm's format or for the weights in one."""
    config = (path.parent if path.name in _HUB_FILES else path) / "config.json"
    stored = read_json(config) if config.is_file() else None
    is_timms = isinstance(stored, dict) and "architecture" in stored
    return f"local-dir:{config.parent}" if is_timms else None


def is_checkpoint(stored: Any) -> bool:
    """Whether timm's train.py wrote it."""
    return isinstance(stored, dict) and "version" in stored and "arch" in stored


def input_options(name: str, known: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """As timm's validate.py --use-train-size settles them, under our options' names."""
    from timm.data import resolve_data_config

    inputs = resolve_data_config(flags, known or {"input_size": None})
    _, height, width = inputs["input_size"]
    require(height == width, f"{name} reads {width} × {height} pixels. Choose a square model.")
    options = {"model": name, "image_size": width, "crop_fraction": inputs["crop_pct"]}
    return options | {key: inputs[key] for key in ("mean", "std", "interpolation", "crop_mode")}


def options_of_checkpoint(stored: dict[str, Any]) -> Config:
    """It names its model, and holds the flags that changed that or its input."""
    flags, name = _flags(stored), str(stored["arch"]).removeprefix("timm/")
    own = describe(name := name if name.startswith(SOURCES) else f"timm/{name}")
    built: Any = {"of": name, "kind": name.removeprefix("timm/"), "arguments": {}}
    built = json.loads(own.architecture) if own.architecture else built
    shaping = {"global_pool": flags.get("gp"), "bn_eps": flags.get("bn_eps")}
    built["arguments"] |= {k: v for k, v in shaping.items() if v is not None}
    built["arguments"] |= flags.get("model_kwargs", {})
    architecture = json.dumps(built) if built["arguments"] or own.architecture else None
    return Config(**input_options(name, own.known, flags), architecture=architecture)


def classes_of_checkpoint(stored: dict[str, Any], path: Path, count: int) -> ModelClasses:
    """It holds no names, and without --num-classes it has 1,000 outputs for any data."""
    flags = _flags(stored)
    given = Path(flags.get("class_map") or "classes.txt")
    places = [path.parent / "classes.txt", path.parent / given.name]
    places += [given] if flags.get("class_map") else []
    if file := next((each for each in places if each.suffix == ".txt" and each.is_file()), None):
        names = [line.strip() for _, line in read_lines(file)]
        require(len(names) <= count, f"{file} names more classes than {path} has. Correct it.")
        return ModelClasses(names + [f"unused {n}" for n in range(len(names), count)], count)
    is_of_folders = flags.get("dataset", "") in ("", "image_folder") and not flags.get("class_map")
    fix = f"List its classes in order, one on a line, in {places[0]}."
    return ModelClasses(None, count, "natural" if is_of_folders else "unknown", fix)


def _flags(stored: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in getattr(stored.get("args"), "__dict__", {}).items() if v is not None}
