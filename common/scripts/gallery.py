"""The embeddings of a folder's files, saved beside them and kept up to date."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError, require
from ..files import refuse_empty, refuse_newer_format
from ..formats.cached import Arrays, first_saved, in_users_cache, load_arrays, save_arrays
from ..formats.folders import is_folder, stamp_of_files
from ..logs import log

FORMAT_VERSION = 1
_NOT_ROWS = ("format_version", "model", "names", "stamps", "unfinished")
Embed = Callable[[list[str]], Iterable[tuple[str, Arrays]]]
"""Yields each usable file with its `directions`, and any more arrays that have as many rows."""


def names_in(saved: Arrays) -> list[str]:
    """Each row's file, as its path within the folder."""
    return _split(saved["names"])


def read_gallery(path: Path, model: str, noun: str) -> Arrays:
    """A copy of a saved gallery. `noun` is what its files are called."""
    require(path.is_file(), f"No file {path}. Check the path.")
    refuse_empty(path)
    saved = load_arrays(path) or {}
    refuse_newer_format(path, int(saved.get("format_version", 0)), FORMAT_VERSION)
    if not {"model", "names", "directions"} <= saved.keys():
        raise UserError(f"{path} is damaged, or no saved gallery. Give the folder of {noun}s.")
    require(
        "unfinished" not in saved,
        f"{path} lacks {noun}s, since its build failed midway. Give the folder of {noun}s, which "
        "finishes its .gallery.npz, and copy that again.",
    )
    require(
        saved["model"] == model,
        f"{path} was embedded by another model. Give that one, or the folder of {noun}s.",
    )
    return saved


def update_gallery(
    source: Path, names: Sequence[str], model: str, settings: str, embed: Embed, noun: str
) -> Arrays:
    """Embed the files that are new or changed. `source` is their folder, or the only one."""
    folder = source if is_folder(source) else source.parent
    files = [f"{folder}/{name}" for name in names]
    stamps = [stamp_of_files([file], settings + n) for file, n in zip(files, names, strict=True)]
    own = source / ".gallery.npz" if source.is_dir() else Path(f"{source}.gallery.npz")
    cached = in_users_cache(own, "galleries")
    places = [own, cached] if source.is_dir() else [cached]
    header: dict[str, Any] = {"format_version": FORMAT_VERSION, "model": model}
    saved = first_saved(places, **header) or {}
    runs = (
        [(s, len(list(run))) for s, run in itertools.groupby(_split(saved["stamps"]))]
        if saved
        else []
    )
    if [stamp for stamp, _ in runs] == stamps and "unfinished" not in saved:
        return saved

    known, columns, end = dict[str, Arrays](), saved.keys() - set(_NOT_ROWS), 0
    for stamp, count in runs:
        rows = slice(end, end := end + count)
        known[stamp] = {name: saved[name][rows] for name in columns}
    todo = {file: stamp for file, stamp in zip(files, stamps, strict=True) if stamp not in known}
    log.info(f"Embedding {len(todo):,} of the gallery's {len(files):,} {noun}s.")
    state: dict[str, Any] = {"unfinished": True}
    try:
        for file, embedded in embed(list(todo)):
            known[todo[file]] = embedded
        state = {}
    finally:  # an error keeps what is done
        if done := [(n, s) for n, s in zip(names, stamps, strict=True) if s in known]:
            of_rows = [each for each in done for _ in known[each[1]]["directions"]]
            arrays = header | state
            arrays["names"], arrays["stamps"] = map(_join, zip(*of_rows, strict=True))
            for name in known[done[0][1]]:
                arrays[name] = np.concatenate([known[stamp][name] for _, stamp in done])
            is_same = [s for _, s in done] == [s for s, _ in runs]
            if not is_same or ("unfinished" in saved) != bool(state):
                save_arrays(places, arrays)
    require(done, f"No {noun} in {source} could be used. Check the files that the log names.")
    return arrays


def _join(texts: Iterable[str]) -> np.ndarray:
    return np.frombuffer(os.fsencode("\0".join(texts)), np.uint8)


def _split(joined: np.ndarray) -> list[str]:
    return os.fsdecode(joined.tobytes()).split("\0")
