"""A flat folder of images with a file of labels, which is how ImageNet's validation set comes."""

import re
from pathlib import Path

from common.errors import UserError, name_some, require
from common.formats.folders import find_entry, walk_files
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import LABEL_COLUMN, PATH_COLUMN, LabelledFiles
from common.formats.sidecars import read_sidecars
from common.formats.strings import PackedStrings
from common.formats.text import (
    is_comment,
    number_labels,
    read_columns,
    require_label,
    split_fields,
    warn_of_alike_labels,
    whole_number,
)

# Kaggle's LOC_val_solution.csv follows the class with its boxes.
_CLASS_WITH_BOXES = re.compile(r"(n\d{8})( \d+){4}.*")


def is_flat(folder: Path) -> bool:
    """Whether there are images, and none of them in a subfolder."""
    found = False
    for name in walk_files(folder, IMAGE_SUFFIXES):
        if "/" in name:
            return False
        found = True
    return found


def read_flat_folder(folder: Path, label_file: Path | None) -> LabelledFiles:
    label_file = label_file or find_entry(folder, "labels.txt") or find_entry(folder, "labels.csv")
    if label_file is None and (beside := read_sidecars(folder, IMAGE_SUFFIXES)):
        return LabelledFiles(folder, *beside)
    if label_file is None:
        raise UserError(
            f"{folder} holds images, but no class folders and no labels.txt. "
            "Add one with `image label` rows; for a validation set, --label-file may name it."
        )
    images = list(walk_files(folder, IMAGE_SUFFIXES))
    rows = read_columns(label_file, PATH_COLUMN, LABEL_COLUMN)
    lines = [(number, line) for number, line in rows if not is_comment(line)]
    labels = _by_name(lines, images, label_file) or _by_position(lines, images, label_file)
    lacking = [image for image in images if image not in labels]
    require(not lacking, f"{label_file} has no label for {name_some(lacking)}. Add a row for each.")

    indices, classes = number_labels([labels[image] for image in images])
    warn_of_alike_labels(classes, label_file)
    return LabelledFiles(folder, PackedStrings(images), indices, classes)


def _by_name(lines: list[tuple[int, str]], images: list[str], path: Path) -> dict[str, str]:
    """Rows of `image label`, with or without the ending. Rows for absent images are passed over."""
    known = {image.rpartition(".")[0].lower(): image for image in images}
    known |= {image.lower(): image for image in images}
    labels: dict[str, str] = {}
    for number, line in lines:
        # A name may hold spaces and separators, so each of them is tried as its end.
        for gap in reversed(list(re.finditer(r'"?[\s,;|]+', line[:1000]))):
            name = line[: gap.start()].lstrip('"').replace("\\", "/").rpartition("/")[2]
            fields = split_fields(line[gap.end() :])
            if not fields and name.lower() in known:
                require_label("", path, number)
            if fields and (image := known.get(name.lower())):
                require(
                    len(fields) == 1 or not re.search(r"[\t,;|]", line[gap.end() :].rstrip(",;|")),
                    f"{path}, line {number}: {image} has several columns. Keep only its label.",
                )
                label = " ".join(fields)
                require_label(label, path, number)
                label = match[1] if (match := _CLASS_WITH_BOXES.fullmatch(label)) else label
                require(
                    labels.setdefault(image, label) == label,
                    f"{path}, line {number}: {image} has a second label. Keep one.",
                )
                break
    return labels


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
