"""Which files predict.py reads, and what their results are called."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common.errors import UnreadableSample, name_some
from common.formats.folders import expand_paths, holds_files, is_folder, walk_files
from common.formats.images import StoredImage
from common.logs import log

from ..formats.paged import page_numbers
from ..formats.scans import SCAN_SUFFIXES, find_scan, read_document
from ..pages.canvas import is_surely_page


class Job(NamedTuple):
    file: Path
    name: Path
    """Its outputs' path within a folder, before their ending."""
    page: int | None = None
    """In a file of several pages, from 1."""

    @property
    def is_xml(self) -> bool:
        return self.file.suffix.lower() == ".xml"

    def output(self, folder: Path, ending: str) -> Path:
        return folder / f"{self.name}{ending}"

    def by_page(self) -> list["Job"]:
        numbers = page_numbers(self.file)
        return [Job(self.file, Path(f"{self.name}-{n:03d}"), n) for n in numbers] or [self]


def find_jobs(
    paths: Sequence[Path], reads_lines: bool, image_root: Path | None, finds_lines: bool
) -> list[Job]:
    """For a line model a folder stands for its PAGE and ALTO files, and else for its images."""
    files: list[Path] = []
    for path in paths:
        has_images = is_folder(path) and holds_files(path, SCAN_SUFFIXES)
        found = expand_paths([path], (*SCAN_SUFFIXES, ".pdf", *(() if has_images else (".xml",))))
        if has_images and reads_lines:
            pdfs = [file for file in found if file.suffix.lower() == ".pdf"]
            images = [file for file in found if file.suffix.lower() != ".pdf"]
            if marked := _of_export(path, images, image_root, finds_lines):
                found = marked + pdfs
        files += found
    absolute = {Path(os.path.normpath(file.absolute())): file for file in files}
    root = os.path.commonpath([file.parent for file in absolute])
    return [Job(file, full.relative_to(root).with_suffix("")) for full, file in absolute.items()]


def _of_export(
    folder: Path, images: list[Path], image_root: Path | None, finds_lines: bool
) -> list[Path]:
    """Its PAGE and ALTO files, and the pages that have none, if their lines can be found."""
    files, described = [], set()
    for file in (folder / name for name in walk_files(folder, (".xml",))):
        files.append(file)
        with contextlib.suppress(UnreadableSample):  # it is named when its turn comes
            if (document := read_document(file)) and document.kind != "iam":
                described.add(find_scan(document, image_root).resolve())
            else:
                files.pop()
    others = [image for image in images if files and image.resolve() not in described]
    names = {file.with_suffix("") for file in files}
    bare = [i for i in others if finds_lines and i.with_suffix("") not in names and _is_page(i)]
    if left := sorted(set(others) - set(bare)):
        log.warning(
            f"{len(left):,} image(s) in {folder} have no PAGE or ALTO file, and are not read: "
            f"{name_some(left)}. To read one, name it."
        )
    return files + bare


def _is_page(image: Path) -> bool:
    with contextlib.suppress(UnreadableSample):
        return is_surely_page(StoredImage(image).size[::-1])
    return False
