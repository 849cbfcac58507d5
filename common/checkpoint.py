"""Checkpoint files: one file that `torch.load(weights_only=True)` opens."""

import contextlib
import json
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .errors import UserError, require
from .files import atomic_write, copy_file

FORMAT_VERSION = 1


class DamagedFile(UserError):
    """A file of weights was cut short or overwritten."""


def save_checkpoint(path: Path, state: Mapping[str, Any], previous: Path | None = None) -> None:
    """Write `state` atomically. The file that it replaces becomes `previous`, if one is named."""
    with atomic_write(path) as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **state}, file)
        except RuntimeError as error:
            # torch hides a failed write behind its own failure to close the archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        if previous and path.exists():
            _keep_as(path, previous)


def _keep_as(path: Path, other: Path) -> None:
    """Give a file a second name. A rename would leave a moment without the first."""
    other.unlink(missing_ok=True)
    try:
        other.hardlink_to(path)
    except OSError:  # a file system without hard links
        copy_file(path, other)


def read_torch_file(path: Path) -> Any:
    """What `torch.save` wrote, memory-mapped if possible, or safetensors. It runs no code."""
    hint = "A run's checkpoints are in its checkpoints/ folder, as last.pt and best.pt."
    require(not path.is_dir(), f"{path} is a folder, not a checkpoint. {hint}")
    require(path.exists(), f"No file {path}. {hint}")
    if path.suffix.lower() == ".safetensors":
        return _read_safetensors(path)
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"  # torch before 1.6 wrote bare pickles
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except Exception as error:  # a damaged pickle raises nearly anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{path} holds Python objects, and opening it could run code. "
                "Save only tensors and plain values, such as model.state_dict()."
            ) from None
        raise _damaged(path) from None


def _read_safetensors(path: Path) -> dict[str, Any]:
    """A foreign file's state dict, or one of our exports as a checkpoint that cannot be resumed."""
    import safetensors

    try:
        with safetensors.safe_open(path, "pt") as file:
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
        if not {"task", "config", "format_version"} <= set(metadata):
            return state
        facts = {k: json.loads(v) for k, v in metadata.items() if k not in ("task", "format")}
    except (safetensors.SafetensorError, ValueError):
        raise _damaged(path) from None
    return {**facts, "task": metadata["task"], "step": 0, "model": state}


def verify_archive(path: Path) -> None:
    """Check every byte against the archive's checksums, which loading does not."""
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            return
    raise _damaged(path)


def _damaged(path: Path) -> DamagedFile:
    return DamagedFile(
        f"{path} is truncated, damaged or not a PyTorch file. "
        "Copy or download it again, or use another checkpoint."
    )


def is_ours(stored: Any) -> bool:
    return isinstance(stored, dict) and "format_version" in stored


def check_checkpoint(stored: Any, task: str, path: Path) -> dict[str, Any]:
    """Return `stored` if it is one of our checkpoints for `task`, in a format that we know."""
    require(
        is_ours(stored),
        f"{path} is not a vision-recipes checkpoint. To start from bare weights, use --init.",
    )
    version = stored["format_version"]
    require(
        isinstance(version, int) and version <= FORMAT_VERSION,
        f"{path} has format version {version}, and this code reads up to {FORMAT_VERSION}. "
        "Update vision-recipes.",
    )
    require(
        stored.get("task") == task,
        f"{path} is a checkpoint of the task {stored.get('task')}, not of {task}. "
        f"Use that task's scripts, or a {task} checkpoint.",
    )
    missing = [key for key in ("config", "step", "model") if key not in stored]
    require(not missing, f"{path} lacks {', '.join(missing)}. Use a file that training wrote.")
    return stored


def load_checkpoint(path: Path, task: str) -> dict[str, Any]:
    return check_checkpoint(read_torch_file(path), task, path)
