"""Writing packed label maps: in parts that ranks share and a restart keeps, joined at the end."""

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.distributed import barrier, is_main, object_from_main, rank, world_size
from common.errors import UserError, require
from common.files import atomic_write, write_json
from common.formats.lists import LabelledFiles
from common.formats.text import read_text
from common.logs import log
from common.progress import progress_bar
from common.workers import load_in_workers

from .label_maps import FORMAT_VERSION, IMAGES, MANIFEST, MAPS, PARTS, thumbnail

_BATCHES_IN_A_PART = 8
_PROBES = 8


def write_packed_maps(
    out: Path,
    files: LabelledFiles,
    settings: dict[str, Any],
    load: Callable[[range], Any],
    make: Callable[[Any], Tensor],
    device: torch.device,
    batch_size: int = 32,
    workers: int | None = None,
) -> None:
    """Pack `make(load(samples))` for all samples. `load` runs in loader workers.

    `settings` say how the maps are made: a folder that was begun with others is refused.
    """
    part_size = object_from_main(_begin(out, files, settings, batch_size) if is_main() else 0)
    if not part_size:
        log.info(f"{out} is already complete.")
        return
    everything = range(len(files))
    parts = {
        out / PARTS / f"{start:010d}.npy": everything[start : start + part_size]
        for start in everything[::part_size]
    }
    pending = object_from_main([path for path in parts if not path.exists()])
    if len(pending) < len(parts):
        log.info(f"Continuing: {len(parts) - len(pending):,} of {len(parts):,} parts are done.")

    mine = {path: _batches(parts[path], batch_size) for path in pending[rank() :: world_size()]}
    keys = [batch for batches in mine.values() for batch in batches]
    with closing(load_in_workers(load, keys, device, workers)) as loaded:
        for path, batches in progress_bar(mine.items(), unit="part"):
            maps = torch.cat([make(next(loaded)).cpu() for _ in batches])
            with atomic_write(path) as file:
                np.save(file, _records(maps, len(files.classes)))
    barrier()
    if is_main():
        _join(out, list(parts), files, settings)
    barrier()


def _begin(out: Path, files: LabelledFiles, settings: dict[str, Any], batch_size: int) -> int:
    """Check or write the folder's plan. Returns the size of a part, or 0 if all is done."""
    plan_path, wanted = out / PARTS / "plan.json", _describe(files, settings)
    for path in (out / MANIFEST, plan_path):
        if path.exists():
            try:
                stored = dict(json.loads(read_text(path)))
            except (ValueError, TypeError):
                raise UserError(f"{path} is damaged. Choose another --out.") from None
            changed = [key for key, value in wanted.items() if stored.get(key) != value]
            require(
                not changed,
                f"{out} was made with other {' and '.join(changed).replace('_', ' ')} "
                f"(see {path.name}). Choose another --out.",
            )
            return stored.get("part_size", 0)
    write_json(plan_path, wanted | {"part_size": _BATCHES_IN_A_PART * batch_size})
    return _BATCHES_IN_A_PART * batch_size


def _describe(files: LabelledFiles, settings: dict[str, Any]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "image_names": hashlib.sha256(_image_lines(files)).hexdigest(),
        "classes": files.classes,
    }


def _image_lines(files: LabelledFiles) -> bytes:
    odd = next((name for name in files.paths if "\n" in name or "\r" in name), None)
    require(odd is None, f"The name {odd!r} in {files.root} holds a line break. Rename the file.")
    return "".join(f"{name}\n" for name in files.paths).encode(errors="surrogateescape")


def _batches(samples: range, size: int) -> list[range]:
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def _records(maps: Tensor, classes: int) -> np.ndarray:
    """Half-precision logits stay so, and others become float32: packing changes no value."""
    logits = maps[:, 0] if maps.dtype == torch.float16 else maps[:, 0].float()
    layout = [
        ("logits", logits.numpy().dtype, logits.shape[1:]),
        ("classes", np.uint16 if classes <= 2**16 else np.uint32, logits.shape[1:]),
    ]
    records = np.empty(len(maps), layout)
    records["logits"], records["classes"] = logits.numpy(), maps[:, 1].long().numpy()
    return records


def _join(out: Path, parts: list[Path], files: LabelledFiles, settings: dict[str, Any]) -> None:
    layout = np.load(parts[0]).dtype
    header = {"descr": layout.descr, "fortran_order": False, "shape": (len(files),)}
    with atomic_write(out / MAPS) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for part in parts:
            records = np.load(part)
            require(records.dtype == layout, f"The maps in {part} differ in shape or precision.")
            file.write(records.tobytes())
    with atomic_write(out / IMAGES) as file:
        file.write(_image_lines(files))
    probed = [files.paths[index] for index in np.linspace(0, len(files) - 1, _PROBES).astype(int)]
    probes = {name: colors for name in probed if (colors := thumbnail(files.root / name))}
    # The manifest comes last: it says that the folder is whole.
    write_json(out / MANIFEST, _describe(files, settings) | {"probes": probes})
    shutil.rmtree(out / PARTS)
