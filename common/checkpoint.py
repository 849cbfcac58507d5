"""Saving and reading checkpoints. They open with `weights_only=True`, and so run no code."""

import copy
import io
import json
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from torch import Tensor

from .errors import OutOfReach, UserError, cannot_get, name_some, require
from .files import (
    atomic_write,
    cannot_read,
    copy_file,
    is_there,
    kind_of,
    reading,
    refuse_newer_format,
    sha256_of,
    utf8_path,
)

FORMAT_VERSION = 1
_HUB_ADDRESS = re.compile(
    r"hf://(?:(model|dataset|space)s/)?+([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?+/(.+)"
)
_ARRAY = "numpy.ndarray"


class DamagedFile(UserError):
    """A file of weights was cut short or overwritten."""


class _Ignored:
    """Stands for a trainer's own objects beside the weights. It runs none of their code."""


_IGNORED: list[Any] = [
    (_Ignored, "argparse.Namespace"),
    (_Ignored, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"),
]


def save_checkpoint(path: Path, state: Mapping[str, Any], previous: Path | None = None) -> None:
    """Write `state` atomically. The file that it replaces becomes `previous`, if one is named."""
    with atomic_write(path) as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **state}, file)
        except RuntimeError as error:
            # torch hides a failed write behind its own failure to close the archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        if previous and is_there(path):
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
    path = locate_weights(path)
    hint = "A run's checkpoints are in its checkpoints/ folder, as last.pt and best.pt."
    require(not path.is_dir(), f"{path} is a folder, not a checkpoint. {hint}")
    if not is_there(path):  # unless it lies in an archive
        from .formats.folders import exists, read_bytes

        require(exists(path), f"No file {path}. {hint}")
        return _load_torch(io.BytesIO(read_bytes(path)), path)
    with reading(path), path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":  # its header's length, and then JSON
        return _read_safetensors(path)
    with utf8_path(path) as name:
        return _load_torch(name, path, mmap=start[:2] == b"PK")  # torch before 1.6 wrote no zip


def locate_weights(path: Path) -> Path:
    """The file that an hf:// address or a model's name stands for."""
    if path.parts[:1] == ("hf:",):
        return download_from_hub(path)
    is_name = len(path.parts) == 1 and not path.is_file()
    if not (is_name and (found := _named_weights().get(path.name))):
        return path
    if found.suffix == ".json":
        pointer = json.loads(found.read_bytes())
        return download_from_hub(Path(pointer["address"]), pointer["sha256"])
    return found


def _named_weights() -> dict[str, Path]:
    """TASK/trained/ has NAME.safetensors, or NAME.json with the address of another's weights.

    Among copies, the running script's wins.
    """
    root, script = Path(__file__).resolve().parents[1], Path(sys.argv[0]).resolve()
    root = installed if (installed := root / "_source").is_dir() else root
    files = sorted(f for f in root.glob("*/trained/*") if f.suffix in (".safetensors", ".json"))
    return {file.stem: file for file in sorted(files, key=lambda f: f.parents[1] == script.parent)}


def download_from_hub(
    address: Path, sha256: str | None = None, otherwise: str = "Or give a file of weights instead."
) -> Path:
    """hf://OWNER/REPO/FILE, in which REPO may end with @REVISION. The hub's cache keeps it."""
    from huggingface_hub import hf_hub_download

    name = f"hf://{'/'.join(address.parts[1:])}"
    if not (parts := _HUB_ADDRESS.fullmatch(name)):
        raise UserError(f"{name} names no file. Write hf://OWNER/REPO/FILE.")
    kind, repository, revision, file = parts.groups()
    try:
        revision = revision and unquote(revision)
        path = Path(hf_hub_download(repository, file, repo_type=kind, revision=revision))
    except Exception as error:  # the hub's client raises many kinds
        raise cannot_get(name, error, otherwise) from None
    require(
        not sha256 or sha256_of(path) == sha256,
        f"{name} is damaged or has changed: its SHA-256 is not {sha256}. Remove {path.resolve()} "
        f"and try again. {otherwise}",
    )
    return path


def _load_torch(source: Path | io.BytesIO, path: Path, mmap: bool = False) -> Any:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.serialization.safe_globals(_IGNORED),
            reading(path),
        ):
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except OutOfReach:
        raise
    except Exception as error:  # a damaged pickle raises nearly anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{path} holds Python objects, and opening it could run code. "
                "Save only tensors and plain values, such as model.state_dict()."
            ) from None
        if mmap:  # torch does not tell why a read failed
            verify_archive(path)
            require(
                not isinstance(error, pickle.UnpicklingError),
                f"{path} is in a form of pickle that cannot be opened safely. Save it again with "
                "torch.save's default protocol, or as safetensors.",
            )
            raise cannot_read(path, str(error).partition(". ")[0][:200]) from None
        raise _damaged(path) from None


def _read_safetensors(path: Path) -> dict[str, Any]:
    """A foreign file's state dict, or one of our exports as a checkpoint that cannot be resumed."""
    import safetensors

    try:
        with reading(path), utf8_path(path) as name, safetensors.safe_open(name, "pt") as file:
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
        if not {"task", "config", "format_version"} <= set(metadata):
            return state
        facts = {k: json.loads(v) for k, v in metadata.items() if k not in ("task", "format")}
    except (safetensors.SafetensorError, ValueError):
        raise _damaged(path) from None
    except OSError as error:
        raise cannot_read(path, error) from None
    return {**facts, "task": metadata["task"], "step": 0, "model": state}


def verify_archive(path: Path) -> None:
    """Check every byte against the archive's checksums, which loading does not."""
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            is_torchs = any(name.endswith("data.pkl") for name in archive.namelist())
            if is_torchs and archive.testzip() is None:
                return
    except OutOfReach:
        raise
    except Exception:  # damage raises nearly anything
        pass
    raise _damaged(path)


def _damaged(path: Path) -> DamagedFile:
    if (kind := kind_of(path)) not in (None, "a PyTorch file"):
        return DamagedFile(
            f"{path} is {kind}, not a file of weights for PyTorch. "
            "Give a checkpoint, such as a run's checkpoints/best.pt."
        )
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
    require(isinstance(version, int), f"{path} has no whole format version. Update vision-recipes.")
    refuse_newer_format(path, version, FORMAT_VERSION)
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


def validated_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """The network's weights as training validated them: their average, if it kept one."""
    model, name = checkpoint["model"], checkpoint.get("run", {}).get("validated", "average")
    other = checkpoint[name] if isinstance(checkpoint.get(name), Mapping) else {}
    for prefix in ("", "module."):  # torch's AveragedModel and timm's ModelEma wrap their copy
        found = {key: other[prefix + key] for key in model if prefix + key in other}
        if len(found) == len(model) and all(
            np.shape(found[k]) == np.shape(model[k]) for k in model
        ):
            return found
    return model


def not_finite(state: Mapping[str, Any]) -> list[str]:
    """The names of the tensors that hold NaN or infinity."""
    return [
        name
        for name, value in state.items()
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel()
        if not (value.is_meta or value.is_sparse)
        if not torch.stack(value.detach().aminmax()).isfinite().all()  # it needs no memory
    ]


def require_finite_weights(state: Mapping[str, Any], path: Path, meant: Collection[str]) -> None:
    """`meant` are those that are infinite in a new network too, as a mask may be."""
    spoilt = [name for name in not_finite(state) if name not in meant]
    require(
        not spoilt,
        f"{path} holds NaN or infinity in {name_some(spoilt, 3)}: its training had diverged. "
        "Use an earlier checkpoint, or train again with a lower --lr.",
    )


def storable_constant(value: Any) -> Any:
    """Arrays become tensors, or lists if they hold no numbers."""
    return map_leaves(value, lambda leaf: _plain(leaf, _as_tensor))


def storable_state(state: Any) -> Any:
    """Arrays are marked, so that `restored_state` can give them back as arrays."""
    return map_leaves(state, lambda leaf: _plain(leaf, lambda array: {_ARRAY: _as_tensor(array)}))


def restored_state(stored: Any) -> Any:
    def restore(leaf: Any) -> Any:
        if not isinstance(leaf, dict):
            return leaf
        values = leaf[_ARRAY]
        return values.numpy().copy() if isinstance(values, Tensor) else np.array(values)

    return map_leaves(stored, restore)


def require_storable(name: str, value: Any) -> None:
    """Try it, without the tensors' data."""
    file = io.BytesIO()
    try:
        torch.save(map_leaves(value, lambda leaf: 0 if isinstance(leaf, Tensor) else leaf), file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:  # pickling raises nearly anything
        raise UserError(
            f"{name} holds Python objects, which a checkpoint cannot, since opening it must run no "
            "code. Give tensors, arrays, numbers and strings, in lists, tuples and dictionaries."
        ) from None


def _plain(leaf: Any, convert_array: Callable[[np.ndarray], Any]) -> Any:
    if isinstance(leaf, np.ndarray):
        return convert_array(leaf)
    if isinstance(leaf, np.generic):
        return leaf.item()
    return str(leaf) if isinstance(leaf, PurePath) else leaf


def _as_tensor(array: np.ndarray) -> Any:
    return torch.from_numpy(array.copy()) if array.dtype.kind in "biufc" else array.tolist()


def map_leaves(nested: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(nested, dict) and _ARRAY not in nested:
        changed = copy.copy(nested)  # a state dict has attributes
        changed.clear()
        for key, value in nested.items():
            changed[key.item() if isinstance(key, np.generic) else key] = map_leaves(value, change)
        return changed
    if type(nested) in (list, tuple):
        return type(nested)(map_leaves(item, change) for item in nested)
    return change(nested)


def tensors_in(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, Mapping | list | tuple):
        for item in nested.values() if isinstance(nested, Mapping) else nested:
            yield from tensors_in(item)
