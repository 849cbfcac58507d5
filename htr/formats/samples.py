"""Finding images with the transcripts beside them, where each comes from, and splitting them."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from common.doubts import doubt
from common.errors import UserError, name_some, require
from common.files import is_record, refuse_newer_format, write_json
from common.formats.folders import exists, find_entry, is_file, is_folder, walk_files
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import PATH_COLUMN, missing_files
from common.formats.names import composed
from common.formats.splits import files_to_leave_out, refuse_mixed_splits, refuse_unread_split_files
from common.formats.text import is_comment, read_columns, read_lines, read_text
from common.inference import skip_or_refuse
from common.logs import log
from common.results import is_result, require_replaceable
from common.seeds import held_out

from .. import migrations
from .transcripts import Spelling, read_transcript

_ENDINGS = "|".join(map(re.escape, IMAGE_SUFFIXES))
_NAMES_IMAGE = re.compile(rf"(?:{_ENDINGS})\b", re.IGNORECASE)
_MOST_TITLE_LINES = 3
_ORIGINS_VERSION = 1
_ORIGINS = "origins.json"
Item = TypeVar("Item")


class Sample(NamedTuple):
    image: Path
    text: str


def open_samples(
    path: Path,
    image_root: Path | None = None,
    keep_line_breaks: bool = False,
    skip_unreadable: bool = False,
    spelling: Spelling | None = None,
) -> list[Sample]:
    samples, spell = [], spelling or Spelling()
    for image in find_images(path, image_root):
        try:
            transcript = find_transcript(image)
            samples.append(Sample(image, spell(read_transcript(transcript, keep_line_breaks))))
        except UserError as error:
            skip_or_refuse(error, skip_unreadable)
    require(samples, f"No image of {path} has a usable transcript. The log says why.")
    if all(is_result(find_transcript(sample.image)) for sample in samples):
        doubt(f"The transcripts of {path} are predict.py's own, all unchanged. Correct them first.")
    return samples


def without_validated(items: Sequence[Any], sets: Mapping[str, Sequence[Any]]) -> list[Any]:
    """The items whose `image` is in no validation set."""
    validated = (one.image for some in sets.values() for one in some)
    shared = set(files_to_leave_out((one.image for one in items), validated))
    return [one for place, one in enumerate(items) if place not in shared]


def find_images(path: Path, image_root: Path | None = None) -> list[Path]:
    require(exists(path), f"No file or folder {path}. Check the path.")
    if is_folder(path):
        names = list(walk_files(path, IMAGE_SUFFIXES))
        require(names, f"{path} holds no images. Give a folder of images and their .txt files.")
        refuse_mixed_splits(path, names, fix := "Give a list of each split's images.")
        refuse_unread_split_files(path, fix)
        return [path / name for name in names]
    require(path.suffix.lower() != ".xml", f"{path} is XML. Run prepare.py on it first.")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return [path]
    images = [(image_root or path.parent) / name for name in _listed_names(path)]
    require(images, f"{path} lists no images. Write a path such as lines/0001.png on each line.")
    if not any(exists(image) for image in images):
        raise missing_files(path, image_root or path.parent, next(_listed_names(path)))
    return images


def names_images(path: Path) -> bool:
    return is_folder(path) or any(_NAMES_IMAGE.search(line) for _, line in read_lines(path))


def _listed_names(path: Path) -> Iterator[str]:
    titles: list[str] | None = []
    for number, line in read_columns(path, PATH_COLUMN, is_one_set=True):
        name = line.strip(' \t,;|"')
        if is_comment(line):
            continue
        if titles is not None and len(titles) < _MOST_TITLE_LINES and not _NAMES_IMAGE.search(name):
            titles.append(name)
            continue
        require(
            name.lower().endswith(IMAGE_SUFFIXES),
            f"{path}, line {number}: `{line[:120]}` is not an image's path. Write one path, such "
            "as lines/0001.png, on each line; its text belongs in lines/0001.txt.",
        )
        if titles:
            log.warning(f"{path}: `{' '.join(titles)[:120]}` names no image; taken as a title.")
        titles = None
        yield name.replace("\\", "/")


def find_transcript(image: Path) -> Path:
    names = [f"{image.stem}.gt.txt", f"{image.stem}.txt"]
    for name in [*names, f"{image.stem}.TXT"]:
        if is_file(image.with_name(name)):
            return image.with_name(name)
    require(exists(image), f"{image} does not exist. Restore it, or remove its entry.")
    for name in names:  # the slow search for another letter case
        if found := find_entry(image.parent, name):
            return found
    if is_file(image.with_suffix(".json")):  # as WebDataset may have it
        return image.with_suffix(".json")
    raise UserError(f"{image} has no transcript. Write {names[1]} beside it.")


def split_by_page(samples: Sequence[Sample], fraction: float) -> tuple[list[Sample], list[Sample]]:
    """Those to train on, and those of a share of the pages."""
    pages = [page_in(str(sample.image.with_suffix(""))) for sample in samples]
    if len(set(pages)) * fraction < 0.5:  # the names do not tell enough pages apart
        pages = [str(sample.image) for sample in samples]
        log.info("The files' names show too few pages, so single images are kept back.")
    names = sorted(set(pages))
    held = dict(zip(names, held_out(len(names), fraction), strict=True))
    return split_off(samples, [held[page] for page in pages], f"--val-fraction {fraction}")


def split_by_folder(
    samples: Sequence[Sample], folders: Sequence[str], data: Path
) -> tuple[list[Sample], list[Sample]]:
    """Those to train on, and those from the named folders, at any depth."""
    own = [origin.folder for origin in find_origins([sample.image for sample in samples], data)]
    held: set[str] = set()
    for name in folders:
        found = {each for each in own if composed(f"/{name.strip('/')}/") in composed(f"/{each}/")}
        require(
            found,
            f"--val-folders: no line of {data} comes from a folder {name}. "
            f"Its folders are {name_some(sorted(set(own)), 20)}.",
        )
        held |= found
    return split_off(samples, [folder in held for folder in own], "--val-folders")


def split_off(items: Sequence[Item], held: Any, option: str) -> tuple[list[Item], list[Item]]:
    """Those to train on, and those for which the mask `held` is true."""
    require(not all(held), f"{option} leaves nothing to train on. Hold back less.")
    kept = [not is_held for is_held in held]
    return list(compress(items, kept)), list(compress(items, held))


class Origin(NamedTuple):
    page: str
    folder: str
    """Within the export, or within --data. It often tells the writer."""

    @classmethod
    def of(cls, file: str) -> "Origin":
        """From a page's relative path. Tools put their XML into a page/ or an alto/ of its own."""
        path = PurePosixPath(file)
        is_tools = path.parent.name.lower() in ("page", "alto", "xml")
        folder = path.parent.parent if is_tools else path.parent
        return cls(str(folder / path.stem), str(folder))


def write_origins(out: Path, pages: Mapping[str, Sequence[str]]) -> None:
    """`pages` gives the names of each XML file's samples."""
    rows = [
        {"file": file, "folder": Origin.of(file).folder, "samples": names}
        for file, names in pages.items()
    ]
    if not is_record(out / _ORIGINS):
        require_replaceable([out / _ORIGINS])
    write_json(out / _ORIGINS, {"format_version": _ORIGINS_VERSION, "pages": rows})


def page_in(stem: str) -> str:
    """The line `NAME-07` is on the page NAME."""
    return re.sub(r"[-_]\d+$", "", stem)


def find_origins(images: Sequence[Path], data: Path) -> list[Origin]:
    """As recorded. Without a record, the images' own names and folders tell."""
    recorded = {folder: _read_origins(folder) for folder in {image.parent for image in images}}
    root = data if is_folder(data) else Path(os.path.commonpath([f.absolute() for f in recorded]))
    origins = []
    for image in images:
        folder = PurePosixPath(Path(os.path.relpath(image.parent, root)).as_posix())
        own = recorded[image.parent].get(image.stem)
        page, inner = own or (page_in(image.stem), ".")
        origins.append(Origin(str(folder / page), str(folder / inner)))
    return origins


def _read_origins(folder: Path) -> dict[str, Origin]:
    if (stored := _read_record(folder / _ORIGINS)) is None:
        return {}
    try:
        refuse_newer_format(folder / _ORIGINS, stored["format_version"], _ORIGINS_VERSION)
        return {name: Origin.of(row["file"]) for row in stored["pages"] for name in row["samples"]}
    except (KeyError, TypeError):
        raise UserError(f"{folder / _ORIGINS} is not prepare.py's. Move it elsewhere.") from None


def recorded_cut(folder: Path) -> Any:
    """How prepare.py cut the lines in a folder. None if it did not make the folder."""
    stored = _read_record(folder / "prepared.json")
    return migrations.cut_of_folder(stored) if isinstance(stored, dict) else None


def is_source_of(export: Path, prepared: Path | None) -> bool:
    """Whether prepare.py has cut all of an export's pages, and maybe more, into that folder."""
    stored: Any = prepared and _read_record(prepared / "prepared.json")
    is_whole = isinstance(stored, dict) and "data" in stored and not stored.get("only")
    return is_whole and export.resolve().is_relative_to(stored["data"])


def _read_record(path: Path) -> Any:
    try:
        return json.loads(read_text(path)) if is_file(path) else None
    except ValueError:
        raise UserError(f"{path} is damaged. Run prepare.py into another folder.") from None
