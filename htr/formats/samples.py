"""Finding images and the transcripts beside them, in a folder or a list."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from common.errors import UserError, name_some, require
from common.formats.folders import exists, find_entry, is_file, is_folder, walk_files
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import PATH_COLUMN, missing_files
from common.formats.names import composed
from common.formats.splits import warn_of_unread_splits
from common.formats.text import is_comment, read_columns, read_lines
from common.inference import skip_or_refuse
from common.logs import log
from common.seeds import held_out

from .origins import find_origins, page_in
from .transcripts import Spelling, read_transcript

_ENDINGS = "|".join(map(re.escape, IMAGE_SUFFIXES))
_NAMES_IMAGE = re.compile(rf"(?:{_ENDINGS})\b", re.IGNORECASE)
_MOST_TITLE_LINES = 3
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
    return samples


def find_images(path: Path, image_root: Path | None = None) -> list[Path]:
    require(exists(path), f"No file or folder {path}. Check the path.")
    if is_folder(path):
        names = list(walk_files(path, IMAGE_SUFFIXES))
        require(names, f"{path} holds no images. Give a folder of images and their .txt files.")
        warn_of_unread_splits(
            path, map(os.path.dirname, names), "Give a list of each split's images."
        )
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
    for number, line in read_columns(path, PATH_COLUMN):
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
    return [x for x, is_held in zip(items, held, strict=True) if not is_held], [
        *compress(items, held)
    ]
