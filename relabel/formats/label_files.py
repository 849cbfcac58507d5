"""A folder of images with a file of labels, which is how ImageNet's validation set comes."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from common.errors import UserError, name_some, require
from common.formats.folders import find_entry, walk_files
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import LABEL_COLUMN, LIST_EACH_SPLIT, PATH_COLUMN, LabelledFiles
from common.formats.names import PackedStrings
from common.formats.sidecars import read_sidecars
from common.formats.splits import refuse_mixed_splits
from common.formats.text import (
    is_comment,
    number_labels,
    read_columns,
    refuse_alike_labels,
    require_label,
    split_fields,
    whole_number,
)
from common.logs import warn_once

NO_LABEL = -1
# Kaggle's LOC_val_solution.csv follows the class with its boxes, and others with a score.
_CLASS_WITH_MORE = re.compile(r"(n\d{8}) .*|(\d+)(?: [-+.\de]+)+")
_SEPARATOR = r"[\t,;|]"


def is_flat(folder: Path) -> bool:
    """Whether there are images, and none of them in a subfolder."""
    found = False
    for name in walk_files(folder, IMAGE_SUFFIXES):
        if "/" in name:
            return False
        found = True
    return found


def has_labels(files: LabelledFiles) -> bool:
    return bool(files.labels[0] != NO_LABEL)


def read_flat_folder(
    folder: Path, label_file: Path | None, classes: Callable[[], list[str]] | None = None
) -> LabelledFiles:
    """With `classes`, the folder may have no labels at all."""
    refuse_mixed_splits(folder, walk_files(folder, IMAGE_SUFFIXES), LIST_EACH_SPLIT)
    is_its_own = label_file is None  # another may cover several splits' folders
    label_file = label_file or find_entry(folder, "labels.txt") or find_entry(folder, "labels.csv")
    if label_file is None and (beside := read_sidecars(folder, IMAGE_SUFFIXES)):
        return LabelledFiles(folder, *beside)
    if label_file is None and classes:
        names = PackedStrings(walk_files(folder, IMAGE_SUFFIXES))
        return LabelledFiles(folder, names, np.full(len(names), NO_LABEL, np.int32), classes())
    if label_file is None:
        raise UserError(
            f"{folder} holds images, but no class folders and no labels.txt. "
            "Add one with `image label` rows, or name such a file as --label-file. To train "
            "without labels, make --label-maps with prepare.py --teacher clip --classes FILE."
        )
    images = list(walk_files(folder, IMAGE_SUFFIXES))
    rows = read_columns(label_file, PATH_COLUMN, LABEL_COLUMN, is_one_set=is_its_own)
    lines = [(number, line) for number, line in rows if not is_comment(line)]
    labels = _by_name(lines, images, label_file) or _by_position(lines, images, label_file)
    lacking = [image for image in images if image not in labels]
    require(not lacking, f"{label_file} has no label for {name_some(lacking)}. Add a row for each.")

    indices, found = number_labels([labels[image] for image in images])
    refuse_alike_labels(found, label_file)
    return LabelledFiles(folder, PackedStrings(images), indices, found)


def _by_name(lines: list[tuple[int, str]], images: list[str], path: Path) -> dict[str, str]:
    """Rows of `image label`, with or without the ending. Rows for absent images are passed over."""
    known = _spellings(images)
    labels: dict[str, str] = {}
    for number, line in lines:
        # A name may hold spaces and separators, so each of them is tried as its end.
        for gap in reversed(list(re.finditer(r'"?[\s,;|]+', line[:1000]))):
            name, rest = line[: gap.start()].lstrip('"'), line[gap.end() :]
            if (image := _image_called(name, known)) is None:
                continue
            require(image, f"{path}, line {number}: several images are {name}. Add its folder.")
            has_empty_cell = re.search(r"[,;|]\s*[,;|]", gap[0])
            label = "" if has_empty_cell else _label_in(rest, path)
            require_label(label, path, number)
            require(
                labels.setdefault(image, label) == label,
                f"{path}, line {number}: {image} has a second label. Keep one.",
            )
            break
        else:
            fields = split_fields(line)
            require(
                not any("." in field and _image_called(field, known) for field in fields[1:]),
                f"{path}, line {number}: the image is not in the first column. "
                "Add a header that calls two of the columns `image` and `label`.",
            )
            require(
                len(fields) < 3
                or re.sub("[^a-z]", "", fields[0].lower()) not in PATH_COLUMN
                or not re.search(_SEPARATOR, line),
                f"{path}, line {number}: which column holds the labels? Call it `label`.",
            )
    return labels


def _spellings(images: list[str]) -> dict[str, str]:
    """Each image by its path or its name, with or without the ending. "" where two share one."""
    known: dict[str, str] = {}
    for spell in (  # the later ones are more exact, and win
        lambda image: image.rpartition("/")[2].rpartition(".")[0],
        lambda image: image.rpartition("/")[2],
        lambda image: image.rpartition(".")[0],
        lambda image: image,
    ):
        found: dict[str, str] = {}
        for image in images:
            spelling = spell(image).lower()
            found[spelling] = "" if spelling in found else image
        known |= found
    return known


def _image_called(name: str, known: dict[str, str]) -> str | None:
    parts = name.replace("\\", "/").lower().split("/")
    tails = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((known[tail] for tail in tails if tail in known), None)


def _label_in(rest: str, path: Path) -> str:
    """The label in what follows an image's name. It may hold spaces, or lead more columns."""
    fields = split_fields(rest)
    has_columns = len(fields) > 1 and re.search(_SEPARATOR, re.sub(r'"[^"]*"', "", rest))
    label = fields[0] if has_columns else " ".join(fields)
    if match := _CLASS_WITH_MORE.fullmatch(label):
        return match[1] or match[2]
    if has_columns:
        warn_once(f"{path}: the second column is taken for the label. A header can name another.")
    return label


def _by_position(lines: list[tuple[int, str]], images: list[str], path: Path) -> dict[str, str]:
    """One label on each line, in the order of the images' names."""
    labels = [" ".join(split_fields(line)) for _, line in lines]
    require(
        len(labels) == len(images),
        f"{path} names none of the {len(images):,} images, and has {len(labels):,} lines. Write "
        "`image label` rows, or only the labels, without a header, in the order of the names.",
    )
    for (number, _), label in zip(lines, labels, strict=True):
        require_label(label, path, number)
    numbers = [whole_number(label) for label in labels]
    require(
        None in numbers or 0 in numbers,
        f"{path} holds only numbers from 1, like ImageNet's devkit, whose numbering is not the "
        "sorted folders'. Give class names, or `image label` rows that count from 0.",
    )
    return dict(zip(images, labels, strict=True))
