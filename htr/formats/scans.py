"""An XML file together with its image: opening both, and cutting out regions and lines."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from common.errors import UnreadableSample
from common.formats.folders import find_entry, is_file
from common.formats.images import IMAGE_SUFFIXES, Mode, read_image

from .alto import read_alto
from .documents import Document, Part
from .iam import read_form
from .page_xml import read_page
from .xml_files import name_of, read_xml

LEAST_SIDE = 8
_READERS = {"PcGts": read_page, "alto": read_alto, "form": read_form}


def read_document(path: Path) -> Document | None:
    """None for XML of another kind, such as the METS file in an export."""
    root = read_xml(path)
    read = _READERS.get(name_of(root))
    return read(root, path) if read else None


def find_scan(document: Document, image_root: Path | None = None) -> Path:
    """The image that the file names, or one of the file's own name, beside it or just above."""
    here = document.path.absolute().parent
    folders = [here, here.parent, here.parent / "forms", here.parent / "images"]
    folders = [image_root] if image_root else folders
    named = document.image_name.replace("\\", "/").rpartition("/")[2]
    names = [named] * named.lower().endswith(IMAGE_SUFFIXES)
    names += [document.path.stem + suffix for suffix in IMAGE_SUFFIXES]
    for look_up in (Path.joinpath, find_entry):  # the search in any letter case is slow
        for name, folder in itertools.product(names, folders):
            if (found := look_up(folder, name)) and is_file(found):
                return found
    raise UnreadableSample(
        f"{document.path} has no image {names[0]} in {folders[0]}. "
        "Put it there, or pass the images' folder as --image-root."
    )


@dataclass(frozen=True)
class Scan:
    pixels: np.ndarray
    scale: np.ndarray
    """From the file's coordinates to pixels, in x and y."""

    @classmethod
    def open(cls, document: Document, image: Path, mode: Mode) -> "Scan":
        pixels = read_image(image, mode)
        size = np.array(pixels.shape[1::-1])
        stated = np.array(document.size or size)
        scale = size / stated
        if abs(scale[0] / scale[1] - 1) > 0.05:
            raise UnreadableSample(
                f"{document.path} describes a page of {stated[0]:g} × {stated[1]:g}, and {image} "
                f"is {size[0]} × {size[1]}. Use the image that was transcribed, turned as it was."
            )
        return cls(pixels, scale)

    def flaw(self, part: Part) -> str | None:
        """Why a part cannot be cut out."""
        if not len(part.outline):
            return "has no outline"
        width, height = np.ptp(self._points(part), axis=0)
        if min(width, height) < LEAST_SIDE:
            return f"covers only {width} × {height} pixels of the image"
        if cv2.contourArea(cv2.convexHull(self._points(part))) < max(width, height):
            return "has a line for an outline"
        return None

    def cut(self, part: Part) -> np.ndarray:
        """The box around a part's outline. What lies outside the outline becomes plain paper."""
        points = self._points(part)
        (left, top), (right, bottom) = points.min(0), points.max(0)
        pixels = self.pixels[top:bottom, left:right].copy()
        inside = np.zeros(pixels.shape[:2], np.uint8)
        cv2.fillPoly(inside, [points - points.min(0)], (1,))
        if inside.any() and not inside.all():
            pixels[inside == 0] = np.median(pixels[inside == 1], axis=0)
        return pixels

    def _points(self, part: Part) -> np.ndarray:
        return (part.outline * self.scale).clip(0, self.pixels.shape[1::-1]).round().astype("int32")
