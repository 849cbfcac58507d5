"""Labels in a file beside each sample: KEY.jpg with KEY.cls, .json or .txt, as in WebDataset."""

import functools
import re
import zlib
from pathlib import Path

import numpy as np

from ..doubts import Doubt, doubt
from ..errors import UserError, require
from ..logs import progress_bar
from .archive_index import find_member
from .cached import Arrays
from .folders import is_file, top_files, walk_files
from .names import SIDECAR_SUFFIXES, PackedStrings
from .text import number_labels, read_json, read_text, refuse_alike_labels, require_label

_Labelled = tuple[PackedStrings, np.ndarray, list[str]]
_LABEL_KEYS = ("label", "class", "cls", "identity", "class_name", "class_id")


def read_sidecars(root: Path, suffixes: tuple[str, ...], required: bool = True) -> _Labelled | None:
    """The paths, labels and classes, in the order that class folders would give.

    None if there are no such labels, or if folders hold the classes. Unless labels are
    `required`, a .txt file is taken for a caption, and so are .json files that give no classes.
    """
    if required:
        return _read(root, suffixes, SIDECAR_SUFFIXES)
    if labelled := _read(root, suffixes, (".cls",)):
        return labelled
    try:
        return _read(root, suffixes, (".json",))
    except Doubt:
        raise
    except UserError as error:
        doubt(f"{error} Until then, the .json files give no labels.")
        return None


def _read(root: Path, suffixes: tuple[str, ...], endings: tuple[str, ...]) -> _Labelled | None:
    first = next(walk_files(root, suffixes), "")
    # In class folders, a .txt or .json is more often a caption or a box.
    endings = tuple(ending for ending in endings if ending == ".cls" or "/" not in first)
    ending = next((e for e in endings if first and _gives_label(root / _beside(first, e))), None)
    if not (ending := ending or (_dotted_ending(root, first) if ".cls" in endings else None)):
        return None
    read = functools.partial(_read_all, root, suffixes, ending)
    # Reading a million small members at each start would take minutes on a cluster.
    if (found := find_member(root)) and not any(root.glob(f"*{ending.lstrip('*')}")):
        topic = zlib.crc32(ascii((found.name, suffixes, ending, first)).encode())
        arrays = found.contents.cached(f"labels-{topic:08x}", read)
    else:
        arrays = read()
    if "labels" not in arrays:
        return None
    refuse_alike_labels(classes := arrays["classes"].tolist(), root)
    names = (
        name[0].decode(errors="surrogateescape")
        for name in re.finditer(b"[^\0]+", arrays["names"].data)
    )
    return PackedStrings(names), arrays["labels"], classes


def _read_all(root: Path, suffixes: tuple[str, ...], ending: str) -> Arrays:
    paths = list(walk_files(root, suffixes))
    folders = [path[: path.find("/") + 1] for path in paths]
    if not ending.endswith(".cls") and any(folders):
        return {}
    require(
        not ending.startswith("*") or len({_beside(path, ending) for path in paths}) == len(paths),
        f"In {root}, several files share one {ending} file, and a mask or a depth map is no "
        "sample. Unpack it, and keep one picture for each key.",
    )
    stated = [_label(root, path, ending) for path in progress_bar(paths, desc="Labels", delay=2)]
    labels, classes = number_labels(stated)
    pairs = set(zip(folders, labels.tolist(), strict=True))
    if all(folders) and len(pairs) == len(classes) == len(set(folders)):
        return {}  # the folders say the same, and have names
    require(
        len(classes) < len(paths) or len(paths) <= 2 or ending.endswith(".cls"),
        f"No two {ending} files in {root} hold the same label, so they look like captions. "
        "Write each sample's class into KEY.cls.",
    )
    require(
        "-1" not in classes or classes == ["-1", "1"],
        f"In {root}, the label -1 stands for a missing one. Give a split that has labels.",
    )
    order = np.argsort(labels, kind="stable")
    names = "".join(f"{paths[index]}\0" for index in order).encode(errors="surrogateescape")
    return {
        "names": np.frombuffer(names, np.uint8),
        "labels": labels[order],
        "classes": np.array(classes),
    }


def _beside(path: str, ending: str) -> str:
    if not ending.startswith("*"):
        return path.rpartition(".")[0] + ending
    folder, slash, name = path.rpartition("/")
    return folder + slash + name.partition(".")[0] + ending[1:]


def _dotted_ending(root: Path, sample: str) -> str | None:
    """`*.output.cls` beside 07.input.jpg: in WebDataset, a key ends at the first dot."""
    folder, _, name = sample.rpartition("/")
    key = name.partition(".")[0]
    beside = top_files(root / folder, (".cls",)) if sample else []
    found = [f"*{each[len(key) :]}" for each in beside if each.startswith(f"{key}.")]
    require(len(found) < 2, f"{root / sample} has several .cls files. Keep one for each sample.")
    return next(iter(found), None)


def json_field(path: Path, keys: tuple[str, ...]) -> str | None:
    """A file's one string or number, or else its value for the first of `keys` that it has."""
    value = read_json(path)
    if isinstance(value, dict):
        fields = {key.lower(): each for key, each in value.items()}
        value = next((fields[key] for key in keys if key in fields), None)
    return str(value) if type(value) in (str, int, float) else None


def _gives_label(path: Path) -> bool:
    return is_file(path) and (path.suffix != ".json" or json_field(path, _LABEL_KEYS) is not None)


def _label(root: Path, sample: str, ending: str) -> str:
    if not is_file(path := root / _beside(sample, ending)):
        raise UserError(f"{root / sample} has no label. Add {path.name}, or remove the sample.")
    label = json_field(path, _LABEL_KEYS) if ending == ".json" else read_text(path)
    require(label is not None, f'{path} has no "label" that is a name or a number. Add one.')
    label = str(label).strip()
    require("\n" not in label, f"{path} has several lines. Keep only the sample's class.")
    require_label(label, path, 1)
    return label
