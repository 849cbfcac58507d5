"""Writing packed label maps: in parts that ranks share and a restart keeps, joined at the end.

Each map has a key, the digest of its source and the settings. A map whose key is known is reused.
The preparing engine finds those digests, keeps their records, and shares the work.
"""

import functools
import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.distributed import gather_objects, is_main, object_from_main
from common.errors import HOW_TO_SKIP, UserError, name_some, require
from common.files import atomic_write, write_json, write_text
from common.formats.folders import exists
from common.formats.lists import LabelledFiles
from common.formats.text import read_json
from common.logs import log
from common.scripts.preparing import Job, Preparing
from common.scripts.preparing.plan import advice_if_gone, require_few_lost
from common.scripts.preparing.records import Record, SourceRecords
from common.workers import load_in_workers

from .. import migrations
from .label_files import has_labels
from .label_maps import FORMAT_VERSION, IMAGES, KEYS, MANIFEST, MAPS, PARTS, PLAN, thumbnail

_BATCHES_IN_A_PART = 8
_PROBES = 8
_ROWS_AT_ONCE = 4096
_CERTAIN = 20.0  # a logit that leaves the other classes nothing


def write_packed_maps(
    out: Path,
    files: LabelledFiles,
    settings: dict[str, Any],
    load: Callable[[Any], Any],
    make: Callable[[Any], Tensor],
    device: torch.device,
    batch_size: int,
    workers: int | None,
    source_of: Callable[[str], Path],
    skip_unreadable: bool,
    remove_missing: bool,
) -> None:
    """Pack `make(load(samples))` for all samples. `load` runs in loader workers.

    `settings` say how the maps are made: a folder that was begun with others is refused.
    `source_of` gives the file that an image's map is made from.
    """
    wanted = {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "image_names": hashlib.sha256(_image_lines(files)).hexdigest(),
        "classes": files.classes,
    }
    if not object_from_main(is_main() and _may_update(out, files, wanted)):
        log.info(f"{out} is already complete.")
        return
    # Published maps are copied one by one, so a checksum of several decides nothing.
    recipe = json.dumps([files.classes, settings | {"published": None}])
    recipe = hashlib.sha256(recipe.encode()).hexdigest()
    jobs = [Job(name, (str(source_of(name)),), recipe) for name in files.paths]

    with Preparing(out, files.root) as preparing:
        stored, origin = SourceRecords(out, "image"), preparing.origin
        before = stored.read() if is_main() else {}
        identities = preparing.identify(jobs, before)
        keys, todo = [], None
        if is_main():
            keys = [identities[i][1] or _key_by_name(job) for i, job in enumerate(jobs)]
            _refuse_other_data(out, origin, before, keys, remove_missing)
            if not remove_missing:
                present = {job.name for i, job in enumerate(jobs) if identities[i][1]}
                _refuse_losing(out, before, present, keys)
            records = {job.name: Record(origin, *identities[i], {}) for i, job in enumerate(jobs)}
            stored.write(records)
            todo = _begin(out, wanted, keys)
        if (todo := object_from_main(todo)) is None:
            log.info(f"{out} is already complete.")
            return
        problems = _write_parts(
            preparing, todo, load, make, len(files.classes), device, batch_size, workers
        )
        if problems and not skip_unreadable:
            hint = "" if "published" in settings else f" {HOW_TO_SKIP}"
            more = f" {len(problems) - 1:,} more cannot be read." if problems[1:] else ""
            raise UserError(f"{problems[0]}{hint}{more} The other maps are done, and are kept.")
        stand_in = "is its folder's label" if has_labels(files) else "prefers no class"
        for why in problems:
            log.warning(f"{why} Its map {stand_in}.")
        if is_main():
            _join(preparing, keys, files, wanted)


def stored_settings(out: Path) -> dict[str, Any]:
    """What a folder was begun with, if it was."""
    stored = _read_description(out)[1]
    return stored["settings"] if isinstance(stored.get("settings"), dict) else {}


def stored_classes(out: Path) -> list[str]:
    return _read_description(out)[1].get("classes", [])


def _read_description(out: Path) -> tuple[Path | None, dict[str, Any]]:
    path = next(filter(Path.exists, (out / MANIFEST, out / PLAN)), None)
    stored = read_json(path) if path else {}
    require(isinstance(stored, dict), f"{path} is damaged. Choose another --out.")
    return path, stored


def _may_update(out: Path, files: LabelledFiles, wanted: dict[str, Any]) -> bool:
    """Refuse a folder with other settings. False for a finished one that must stay as it is."""
    path, stored = _read_description(out)
    if path is None:
        foreign = [name for name in (MAPS, IMAGES, f"{PARTS}/[!.]*") if any(out.glob(name))]
        require(not foreign, f"{out} holds {name_some(foreign)} of its own. Choose another --out.")
        return True
    changed = [key for key, value in wanted.items() if stored.get(key) != value]
    if not (is_fixed := migrations.lacks_keys(out, stored)):
        free = {"image_names", "classes"}
        is_published = "published" in wanted["settings"] and "published" in stored["settings"]
        if is_published or "classes" in changed:  # the teacher's checksum covers the classes
            free.add("settings")
        changed = [key for key in changed if key not in free]
    require(
        not changed,
        f"{out} was made with other {' and '.join(changed).replace('_', ' ')} "
        f"(see {path.name}). Choose another --out.",
    )
    if is_fixed and path.name == MANIFEST:
        migrations.refuse_older_maps(out, files)
        return False
    return True


def _refuse_losing(
    out: Path, before: dict[str, Record], present: set[str], keys: list[str]
) -> None:
    """An image that has only moved is not lost."""
    had = {name: record.digest for name, record in before.items() if record.digest}
    moved = set(keys).intersection(had.values())
    known = {name for name in had if name in present or had[name] not in moved}
    require_few_lost(out, "image", known - present, known)


def _refuse_other_data(
    out: Path, origin: str, before: dict[str, Record], keys: list[str], replaces: bool
) -> None:
    theirs = next((record.origin for record in before.values()), origin)
    shared = {record.digest for record in before.values()}.intersection(keys)
    is_copy = 2 * len(shared) > len({record.digest for record in before.values()})
    require(
        theirs == origin or is_copy or (replaces and (shared or not exists(Path(theirs)))),
        f"{out} holds the maps of {theirs}, which has other images. Choose another --out."
        + advice_if_gone(theirs),
    )


def _begin(out: Path, wanted: dict[str, Any], keys: list[str]) -> dict[int, str] | None:
    """The images that have no map yet, with their keys. None if the folder is complete."""
    earlier = out / PARTS / "earlier.npy"
    if (out / MANIFEST).exists():
        stored = _read_keys(out / KEYS)
        is_whole = (out / MAPS).exists() and (out / IMAGES).exists()
        names = read_json(out / MANIFEST)["image_names"]
        if is_whole and (stored, names) == (keys, wanted["image_names"]):
            shutil.rmtree(out / PARTS, ignore_errors=True)
            return None
        if (out / MAPS).exists():  # they become a part, and each step of that may be repeated
            write_json(out / PLAN, wanted)
            _write_keys(earlier.with_suffix(".keys"), stored)
            (out / MAPS).replace(earlier)
    else:
        for part, its_keys in migrations.keys_of_numbered_parts(out, keys).items():
            _write_keys(part.with_suffix(".keys"), its_keys)
    write_json(out / PLAN, wanted)
    (out / MANIFEST).unlink(missing_ok=True)

    known = _find_maps(out)
    todo = {index: key for index, key in enumerate(keys) if key not in known}
    gone = len(known.keys() - set(keys))
    log.info(
        f"Images: {len(todo):,} new or changed, {len(keys) - len(todo):,} unchanged"
        + (f"; {gone:,} earlier maps are removed." if gone else ".")
    )
    return todo


def _load_readable(load: Callable[[Any], Any], batch: tuple[list[int], bool]) -> tuple[Any, ...]:
    """Load a batch without its bad samples."""
    samples, ends_part = batch
    problems: dict[int, str] = {}
    try:
        return load(samples), samples, problems, ends_part
    except UserError:
        for sample in samples:
            try:
                load([sample])
            except UserError as error:
                problems[sample] = str(error)
    good = [sample for sample in samples if sample not in problems]
    return load(good) if good else None, good, problems, ends_part


def _write_parts(
    preparing: Preparing,
    todo: dict[int, str],
    load: Callable[[Any], Any],
    make: Callable[[Any], Tensor],
    classes: int,
    device: torch.device,
    batch_size: int,
    workers: int | None,
) -> list[str]:
    """Returns why some images gave no map."""
    size, order = _BATCHES_IN_A_PART * batch_size, list(todo)

    def batches() -> Iterator[tuple[list[int], bool]]:
        for number in preparing.share(-(-len(todo) // size), "part"):
            part = order[number * size : (number + 1) * size]
            for start in range(0, len(part), batch_size):
                yield part[start : start + batch_size], start + batch_size >= len(part)

    problems, maps, keys = dict[int, str](), [], list[str]()
    loader = load_in_workers(functools.partial(_load_readable, load), batches(), device, workers)
    with preparing.until_all_are_done(), closing(loader):
        for loaded, samples, failures, ends_part in loader:
            problems |= failures
            if samples:
                maps.append(make(loaded).cpu())
                keys += [todo[sample] for sample in samples]
            if ends_part and maps:
                name = hashlib.sha256("".join(keys).encode()).hexdigest()[:16]
                path = preparing.out / PARTS / f"part-{name}.npy"
                _write_keys(path.with_suffix(".keys"), keys)
                with atomic_write(path) as file:
                    np.save(file, _records(torch.cat(maps), classes))
                preparing.bytes_written += 2 * path.stat().st_size  # it is copied when joined
                maps, keys = [], []
    return [why for _, why in sorted(x for each in gather_objects(problems) for x in each.items())]


def _key_by_name(job: Job) -> str:
    """For a source that cannot be read, so that loading it is tried, and says why."""
    return hashlib.sha256(ascii((job.name, job.recipe)).encode()).hexdigest()[:20]


def _read_keys(path: Path) -> list[str]:
    return path.read_text(encoding="ascii").splitlines()


def _write_keys(path: Path, keys: Sequence[str]) -> None:
    write_text(path, "".join(f"{key}\n" for key in keys))


def _find_maps(out: Path) -> dict[str, tuple[Path, int]]:
    """The part and the row of each key."""
    parts = sorted((out / PARTS).glob("*.npy"))
    keyed = ((part, _read_keys(part.with_suffix(".keys"))) for part in parts)
    return {key: (part, row) for part, keys in keyed for row, key in enumerate(keys) if key}


def _image_lines(files: LabelledFiles) -> bytes:
    odd = next((name for name in files.paths if "\n" in name or "\r" in name), None)
    require(odd is None, f"The name {odd!r} in {files.root} holds a line break. Rename the file.")
    return "".join(f"{name}\n" for name in files.paths).encode(errors="surrogateescape")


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


def _join(preparing: Preparing, keys: list[str], files: LabelledFiles, wanted: dict) -> None:
    out, known = preparing.out, _find_maps(preparing.out)
    places = [known.get(key, (None, 0)) for key in keys]
    first = next((part for part, _ in places if part), None)
    require(first, f"No image in {files.root} can be read. The log says why.")
    open_part = functools.lru_cache(16)(lambda part: np.load(part, mmap_mode="r"))
    layout = open_part(first).dtype

    with atomic_write(out / MAPS) as file:
        header = {"descr": layout.descr, "fortran_order": False, "shape": (len(files),)}
        np.lib.format.write_array_header_1_0(file, header)
        runs = itertools.groupby(range(len(keys)), lambda i: (places[i][0], i // _ROWS_AT_ONCE))
        for (part, _), run in preparing.until_stopped(runs):
            samples = list(run)
            if part:
                records = open_part(part)[[places[sample][1] for sample in samples]]
                require(
                    records.dtype == layout, f"The maps in {part} differ in shape or precision."
                )
            else:  # a skipped image keeps its folder's label, in case it is repaired later
                records = np.zeros(len(samples), layout)
                if has_labels(files):
                    records["logits"][:, 0] = _CERTAIN
                    records["classes"][:, 0] = files.labels[samples][:, None, None]
            file.write(records.tobytes())
    with atomic_write(out / IMAGES) as file:
        file.write(_image_lines(files))
    _write_keys(out / KEYS, [key if key in known else "" for key in keys])
    probed = [files.paths[index] for index in np.linspace(0, len(files) - 1, _PROBES).astype(int)]
    probes = {name: colors for name in probed if (colors := thumbnail(files.root / name))}
    # The manifest comes last: it says that the folder is whole.
    write_json(out / MANIFEST, wanted | {"probes": probes})
    open_part.cache_clear()  # NFS cannot remove a folder with open files
    shutil.rmtree(out / PARTS)
