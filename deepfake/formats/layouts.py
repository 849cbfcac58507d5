"""Where each data set keeps its videos, or DeepfakeBench its crops, and what their labels are."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from common.doubts import doubt
from common.errors import UserError, name_some, require
from common.formats.folders import (
    exists,
    find_entry,
    holds_files,
    is_folder,
    require_folder,
    subfolders,
    top_files,
    walk_files,
)
from common.formats.images import IMAGE_SUFFIXES
from common.formats.sidecars import read_sidecars
from common.formats.splits import SPLIT_NAMES, split_folders
from common.formats.videos import VIDEO_SUFFIXES
from common.logs import log, warn_once

from . import labels
from .catalogue import FAKE, REAL, SPLITS, Catalogue, Entry
from .sources import original_of

Kind = Literal["videos", "crops"]

FFPP, CELEB_DF, DFDC, DEEPER = "FaceForensics++", "Celeb-DF", "DFDC", "DeeperForensics"
_PREVIEW, _DFD = "DFDC Preview", "DeepFakeDetection"
_CELEB_FOLDERS = {"Celeb-real": REAL, "YouTube-real": REAL, "Celeb-synthesis": FAKE}


def scan(
    root: Path, kind: Kind, compression: str | None = None, real_label: int | None = None
) -> Catalogue:
    """All of a folder's videos. FaceForensics++'s ids are not yet put into splits."""
    require_folder(root)
    found = _scan(root, kind, compression, real_label)
    if not found.entries:
        return found
    # Name the folders and files at the top that hold such files, and gave no video.
    paths = (path for entry in found.entries for path in (entry.path, entry.mask) if path)
    used = {path.relative_to(found.root).parts[0] for path in paths} | {"masks"}
    suffixes = VIDEO_SUFFIXES if kind == "videos" else IMAGE_SUFFIXES
    others = [name for name in subfolders(found.root) if name not in used]
    ignored = [f"{name}/" for name in others if holds_files(found.root / name, suffixes)]
    loose = [name for name in top_files(found.root, suffixes) if name not in used]
    problem = f"{found.root} is read as {found.layout}, which ignores {name_some(ignored + loose)}."
    if ignored and found.layout == Catalogue.layout:
        doubt(f"{problem} Move that into a split, or out of the data.")
    elif ignored or loose:  # they are no part of a published set, or have no label
        warn_once(problem)
    return found


def refuse_what_was_not_understood(found: Catalogue, kind: Kind, wants_fakes: bool) -> None:
    """A class is lacking, although there are samples that may belong to it."""
    if not any(entry.method == REAL for entry in found.entries):
        names = (entry.name.removeprefix(f"{entry.split}/") for entry in found.entries)
        tops = sorted({name.partition("/")[0] for name in names})
        require(
            found.layout != Catalogue.layout or {top.lower() for top in tops} <= {FAKE},
            f"There is no real video in {found.root}: {name_some(tops)} would all be methods of "
            f"faking. Call the folder of the real ones {REAL}. Fakes alone go into {FAKE}/METHOD/.",
        )
    elif wants_fakes and not any(entry.is_fake for entry in found.entries):
        used = {entry.path for entry in found.entries}
        for name in walk_files(found.root, VIDEO_SUFFIXES if kind == "videos" else IMAGE_SUFFIXES):
            is_known = used & {path := found.root / name, path.parent}
            require(
                is_known
                or "/" not in name
                or re.search("original|real|masks", name, re.IGNORECASE),
                f"{found.root} is read as {found.layout}, which has no place for {name}, so no "
                f"video counts as fake. Move the videos into {REAL}/ and {FAKE}/METHOD/.",
            )


def refuse_unknown_folders(found: Catalogue) -> None:
    """A folder beside real/ is a method of faking only if its name says so."""
    fakes = (e for e in found.entries if e.is_fake and found.layout == Catalogue.layout)
    tops = ((e.path.relative_to(found.root).parts[bool(e.split)], e.method) for e in fakes)
    unknown = {f"{top}/" for top, method in tops if top == method and not labels.says_fake(top)}
    if unknown:
        doubt(
            f"In {found.root}, {name_some(sorted(unknown))} would count as fake. Move real videos "
            f"into {REAL}/ and fakes into {FAKE}/METHOD/, or name the fakes' folders as --methods."
        )


def _scan(root: Path, kind: Kind, compression: str | None, real_label: int | None) -> Catalogue:
    if (whole := root.absolute()).parts[-2:] == ("manipulated_sequences", _DFD):
        return _deepfake_detection(whole.parents[1], kind, compression)
    sources = [folder.name for folder in _folders(root / "original_sequences")]
    if "actors" in sources and "youtube" not in sources:
        return _deepfake_detection(root, kind, compression)
    if find_entry(root, "original_videos") and (
        find_entry(root, "dataset.json") or find_entry(root, "method_A")
    ):
        return Catalogue(root, list(_dfdc_preview(root, kind)), _PREVIEW)
    if find_entry(root, "manipulated_videos"):
        return _deeper_forensics(root, kind, compression)
    if find_entry(root, "original_sequences") or find_entry(root, "manipulated_sequences"):
        return _face_forensics(root, kind, compression)
    if any(find_entry(root, name) for name in _CELEB_FOLDERS):
        return Catalogue(root, list(_celeb_df(root, kind)), CELEB_DF)
    training = [part for part in _folders(root / "train") if part.name.startswith("dfdc")]
    parts = (root, *_folders(root), *training)
    found = (find_entry(part, "labels.csv") or find_entry(part, "metadata.json") for part in parts)
    files = list(filter(None, found))
    if files and not any(find_entry(part, REAL) for part in (root, *(f.parent for f in files))):
        return Catalogue(root, [e for file in files for e in _dfdc(file, kind, real_label)], DFDC)
    return Catalogue(root, _scan_folders(root, kind, real_label))


def _face_forensics(root: Path, kind: Kind, compression: str | None) -> Catalogue:
    entries, compression = _originals(root, kind, compression)
    for method in _folders(root / "manipulated_sequences"):
        if method.name == _DFD:
            warn_once(f"{method} is ignored: it is a data set of its own, read by that path.")
        else:
            masks = _videos_in(method / "masks", "videos")
            entries += [
                Entry(f"{method.name}/{name}", path, method.name, name[:3], mask=masks.get(name))
                for name, path in _videos_in(method / compression, kind).items()
            ]
    return Catalogue(root, entries, FFPP, compression)


def _deepfake_detection(root: Path, kind: Kind, compression: str | None) -> Catalogue:
    """It has no splits, and people test on all of it."""
    entries, compression = _originals(root, kind, compression, "actors")
    fakes = root / "manipulated_sequences" / _DFD
    masks = _videos_in(fakes / "masks", "videos")
    for name, path in _videos_in(fakes / compression, kind).items():
        actors, *rest = name.split("__")  # 01_02__talking__KEY is 01__talking with the face of 02
        source = "__".join([actors.partition("_")[0], *rest[:1]])
        entries.append(Entry(f"{FAKE}/{name}", path, FAKE, source, mask=masks.get(name)))
    return Catalogue(root, [replace(entry, split="test") for entry in entries], _DFD, compression)


def _originals(
    root: Path, kind: Kind, compression: str | None, source: str = "youtube"
) -> tuple[list[Entry], str]:
    """FaceForensics++'s real videos, and their compression level."""
    folder = root / "original_sequences" / source
    levels = {level.name: _videos_in(level, kind) for level in _folders(folder)}
    present = [name for name, videos in levels.items() if videos]
    require(
        present,
        f"{folder} holds no {kind}, and FaceForensics++'s real videos belong there, as "
        + ("c23/videos/000.mp4." if kind == "videos" else "c23/frames/000/. Run prepare.py."),
    )
    compression = compression or (present[0] if len(present) == 1 else "c23")
    require(
        compression in present,
        f"{folder} has no {compression} {kind}. Pass --compression {' or '.join(present)}.",
    )
    videos = levels[compression].items()
    return [Entry(f"{REAL}/{name}", path, REAL, name) for name, path in videos], compression


def _deeper_forensics(root: Path, kind: Kind, compression: str | None) -> Catalogue:
    entries, compression = _originals(root, kind, compression)
    for method in _folders(root / "manipulated_videos"):
        entries += [
            Entry(f"{method.name}/{name}", path, method.name, name.partition("_")[0])
            for name, path in _videos_in(method, kind).items()
        ]
    return Catalogue(root, entries, DEEPER, compression)


def _celeb_df(root: Path, kind: Kind) -> Iterator[Entry]:
    name_of_list = "List_of_testing_videos.txt"
    path_of_list = find_entry(root, name_of_list) or root / name_of_list
    count = len(listed := labels.read_celeb_test_list(path_of_list))
    for folder, method in _CELEB_FOLDERS.items():
        for inner, path in _celeb_videos(find_entry(root, folder) or root / folder, kind).items():
            *above, name = inner.split("/")
            is_fake = listed.pop("/".join([folder, *above, name][-2:]).lower(), None)
            require(
                is_fake in (None, method == FAKE),
                f"{path_of_list} gives {folder}/{inner} the other class's label. "
                "In this file 1 means real, and 0 fake.",
            )
            words = name.split("_")  # id0_id16_0003 is id0_0003 with the face of id16
            source = f"{words[0]}_{words[-1]}" if method == FAKE else name
            split = "train" if is_fake is None else "test"
            its_method = above[-1] if above and method == FAKE else method
            yield Entry(f"{its_method}/{name}", path, its_method, source, split)
    _check_missing(list(listed), count, path_of_list, kind)


def _celeb_videos(folder: Path, kind: Kind) -> dict[str, Path]:
    """Celeb-DF++ keeps its fakes in SCENARIO/METHOD/."""
    if folder.name.lower() != "celeb-synthesis":
        return _videos_in(folder, kind)
    methods = [method for scenario in _folders(folder) for method in _folders(scenario)]
    methods = [each for each in methods if each.parent.name not in ("frames", "landmarks", "masks")]
    deep = {f"{m.name}/{name}": path for m in methods for name, path in _videos_in(m, kind).items()}
    top = top_files(folder, VIDEO_SUFFIXES) or find_entry(folder, "frames") or not deep
    return (_videos_in(folder, kind) if top else {}) | deep


def _dfdc(file: Path, kind: Kind, real_label: int | None) -> Iterator[Entry]:
    videos = _videos_in(file.parent, kind)
    if file.suffix.lower() == ".json":
        listed, split = labels.read_dfdc_metadata(file), "train"
    else:
        listed = labels.read_dfdc_labels(file, real_label)
        split = "val" if file.parent.name.lower().startswith("val") else "test"
    if unlabelled := [name for name in videos if name not in listed]:
        log.warning(f"{file} has no label for {name_some(unlabelled)}, so they are left out.")
    _check_missing([name for name in listed if name not in videos], len(listed), file, kind)
    for name, (method, source) in listed.items():
        if name in videos:
            yield Entry(f"{method}/{name}", videos[name], method, source, split)


def _dfdc_preview(root: Path, kind: Kind) -> Iterator[Entry]:
    file = find_entry(root, "dataset.json") or root / "dataset.json"
    missing, rows = [], labels.read_dfdc_preview(file)
    for listed, (method, split, source) in rows.items():
        top, name = listed.partition("/")[0], Path(listed).stem
        path = root / top / "frames" / name if kind == "crops" else root / listed
        if exists(path):
            yield Entry(f"{method}/{top}/{name}", path, method, source, split)
        else:
            missing.append(listed)
    _check_missing(missing, len(rows), file, kind)


def _scan_folders(root: Path, kind: Kind, real_label: int | None) -> list[Entry]:
    """`real/`, and `fake/` or a folder for each method; or those in `train/`, `val/`, `test/`."""
    named = [(SPLIT_NAMES.get(folder.name.lower()), folder) for folder in _folders(root)]
    parts = {split: part for split in SPLITS for its_split, part in named if its_split == split}
    if parts and not find_entry(root, REAL):
        return [
            e for split, at in parts.items() for e in _class_folders(at, kind, split, real_label)
        ]
    return _class_folders(root, kind, None, real_label)


def _class_folders(
    root: Path, kind: Kind, split: str | None, real_label: int | None
) -> list[Entry]:
    prefix = f"{split}/" if split else ""
    if beside := read_sidecars(root, IMAGE_SUFFIXES if kind == "crops" else VIDEO_SUFFIXES):
        paths, numbers, classes = beside
        methods = [labels.class_folder(label, real_label, root) for label in classes]
        stems = (path if kind == "crops" else path.rpartition(".")[0] for path in paths)
        names = [f"{prefix}{methods[n]}/{stem}" for n, stem in zip(numbers, stems, strict=True)]
        rows = zip(names, paths, numbers, strict=True)
        return [Entry(name, root / path, methods[n], name, split) for name, path, n in rows]
    found, folders = {}, _folders(root)
    if splits := split_folders(folder.name for folder in folders):
        raise UserError(
            f"{root} holds the splits {name_some(sorted(splits))}, which would be taken for "
            "methods of faking. Give one of them, or move real/ into them."
        )
    for folder in folders:
        top = folder.name.lower()
        for name, path in _nested_videos(folder, kind, root).items() if top != "masks" else ():
            method = REAL if top in labels.REAL_NAMES else folder.name
            if top == FAKE:
                method = name.partition("/")[0] if "/" in name else FAKE
            found[f"{folder.name}/{name}"] = path, method

    masks = _nested_videos(root / "masks", "videos") if is_folder(root / "masks") else {}
    real = {name.rpartition("/")[2] for name, (_, method) in found.items() if method == REAL}
    entries = []
    for name, (path, method) in found.items():
        source = original_of(name.rpartition("/")[2], real) or name
        mask = masks.get(name.partition("/")[2]) if method != REAL else None
        entries.append(Entry(prefix + name, path, method, source, split, mask))
    return entries


def _nested_videos(folder: Path, kind: Kind, data: Path | None = None) -> dict[str, Path]:
    """Video files, or folders of crops, at any depth. A crop at the top is a video of one frame."""
    if kind == "crops":
        files = walk_files(folder, IMAGE_SUFFIXES, data=data)
        names = dict.fromkeys(file.rpartition("/")[0] or file for file in files)
        return {name: folder / name for name in names}
    videos: dict[str, Path] = {}
    for file in walk_files(folder, VIDEO_SUFFIXES, data=data):
        if (other := videos.setdefault(file.rpartition(".")[0], folder / file)) != folder / file:
            raise UserError(f"{other} and {folder / file} would share their crops. Rename one.")
    return videos


def _videos_in(folder: Path, kind: Kind) -> dict[str, Path]:
    """By name: the videos in `folder` or its `videos/`, or the folders of crops in `frames/`."""
    if kind == "crops":
        return {video.name: video for video in _folders(folder / "frames")}
    folder = find_entry(folder, "videos") or folder
    found = _nested_videos(folder, kind) if is_folder(folder) else {}
    if nested := [name for name in found if "/" in name]:
        doubt(f"The subfolders of {folder} are not read: {name_some(nested, 3)}. Move those up.")
    return {name: path for name, path in found.items() if "/" not in name}


def _folders(root: Path) -> list[Path]:
    return [root / name for name in subfolders(root)] if is_folder(root) else []


def _check_missing(names: list[str], listed: int, file: Path, kind: Kind) -> None:
    """A few videos of any set show no face, and so have no crops."""
    problem = f"{len(names):,} videos that {file} lists are missing: {name_some(names)}."
    if len(names) > (0.05 * listed if kind == "crops" else 0):
        doubt(f"{problem} Download or unpack the rest.")
    elif names:
        log.warning(problem)
