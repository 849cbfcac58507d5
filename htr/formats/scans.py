"""An XML file together with its image: opening both, and cutting out regions and lines."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal
from xml.etree.ElementTree import Element

import cv2
import numpy as np
from PIL import Image

from common.errors import UnreadableSample
from common.formats.folders import find_entry, is_file, is_folder
from common.formats.images import IMAGE_SUFFIXES, Mode, StoredImage, as_stored

from .alto import read_alto
from .documents import Document, Part
from .iam import read_form
from .page_xml import read_page
from .strips import (
    LEAST_SIDE,
    Strip,
    cut_along,
    cut_band,
    cut_box,
    cut_outlined,
    cut_rows,
    even_heights,
    is_baseline,
    length_of,
    line_spacing,
    measure_along,
    measure_writing,
    spanning,
    upright,
)
from .xml_files import name_of, read_xml

Cut = Literal["even", "outline"]
SCAN_SUFFIXES = (*IMAGE_SUFFIXES, ".jp2", ".j2k", ".jpx")
_COARSE, _CLEARLY_BETTER = 512, 0.03
_READERS = {"PcGts": read_page, "alto": read_alto, "form": read_form}


def read_document(path: Path) -> Document | None:
    """None for XML of another kind, such as the METS file in an export."""
    root = read_xml(path)
    read = _READERS.get(name_of(root))
    return read(root, path) if read else None


def find_scan(document: Document, image_root: Path | None) -> Path:
    """The image that the file names, or one of the file's own name, beside it or just above."""
    here = document.path.absolute().parent
    folders = [here, here.parent, here.parent / "forms", here.parent / "images"]
    if here.parent.name.lower() == "page":  # READ 2016 has page/page/ beside Images/
        folders += filter(None, [find_entry(here.parents[1], "images")])
    folders = [image_root] if image_root else folders
    parts = [part for part in re.split(r"[/\\]", document.image_name) if part.strip(".")]
    names = parts[-1:] if document.image_name.lower().endswith(SCAN_SUFFIXES) else []
    # Two volumes may both have a 0001.png, so as many of the name's folders count as are there.
    for start, folder in itertools.product(range(len(parts) - 1) if names else (), folders):
        if found := _find_below(folder, parts[start:]):
            return found
    names += [document.path.stem + suffix for suffix in SCAN_SUFFIXES]
    for look_up in (Path.joinpath, find_entry):  # the search in any letter case is slow
        for name, folder in itertools.product(names, folders):
            if (found := look_up(folder, name)) and is_file(found):
                return found
    raise UnreadableSample(
        f"{document.path} has no image {names[0]} in {folders[0]}. "
        "Put it there, or pass the images' folder as --image-root."
    )


def _find_below(folder: Path, parts: list[str]) -> Path | None:
    if is_file(exact := folder.joinpath(*parts)):
        return exact
    for part in parts:
        if not is_folder(folder) or not (found := find_entry(folder, part)):
            return None
        folder = found
    return folder if is_file(folder) else None


def read_as_marked(document: Document, image: Path, mode: Mode) -> np.ndarray:
    """Some tools mark lines on a photo as EXIF turns it, and others on its stored pixels."""
    stored = StoredImage(image)
    size, orientation = stored.size, stored.orientation()
    views = [stored.decode(mode)]
    views += [as_stored(views[0], orientation)] if orientation != 1 else []
    if stated := document.size:
        views = [v for v in views if abs(v.width * stated[1] / (v.height * stated[0]) - 1) <= 0.05]
        if not views:
            raise UnreadableSample(
                f"{document.path} describes a page of {stated[0]:g} × {stated[1]:g}, and {image} "
                f"is {size[0]} × {size[1]}. Use the image that was transcribed, turned as it was."
            )
    if len(views) > 1 and any(len(line.outline) for line in document.lines):
        fits = [_fit_of_lines(document, view) for view in views]
        if abs(fits[0] - fits[1]) < _CLEARLY_BETTER:
            raise UnreadableSample(
                f"{image} has the EXIF orientation {orientation}, and the lines of {document.path} "
                "fit it as well turned as not. Save it as it was transcribed, without that tag."
            )
        return np.array(views[int(np.argmax(fits))])
    return np.array(views[0])


def _fit_of_lines(document: Document, view: Image.Image) -> float:
    """The correlation of the lines' outlines with the strokes."""
    grey = cv2.resize(np.array(view.convert("L")), (_COARSE,) * 2, interpolation=cv2.INTER_AREA)
    strokes = cv2.blur(np.abs(cv2.Laplacian(grey, cv2.CV_32F)), (3, 3))
    inside, scale = np.zeros_like(strokes), _COARSE / np.array(document.size or view.size)
    for line in (line for line in document.lines if len(line.outline)):
        cv2.fillPoly(inside, [(line.outline * scale).round().astype(np.int32)], (1,))
    return float(cv2.matchTemplate(strokes, inside, cv2.TM_CCOEFF_NORMED)[0, 0])


@dataclass(frozen=True)
class Scan:
    pixels: np.ndarray
    scale: np.ndarray
    """From the file's coordinates to pixels, in x and y."""
    spacing: float = 0.0
    """Pixels from one baseline to the next."""
    resized: Mapping[Element, Strip] = field(default_factory=dict)
    """The lines that are cut at the size of their writing, and not by their outlines."""

    @classmethod
    def open(cls, document: Document, image: Path, mode: Mode, cut: Cut) -> "Scan":
        return cls.of(document, read_as_marked(document, image, mode), cut)

    @classmethod
    def of(cls, document: Document, pixels: np.ndarray, cut: Cut) -> "Scan":
        size = np.array(pixels.shape[1::-1])
        scan = cls(pixels, size / np.array(document.size or size))
        baselines = [line for line in map(scan._baseline, document.lines) if is_baseline(line)]
        scan = replace(scan, spacing=line_spacing(baselines, max(pixels.shape)))
        # IAM's lines have no baseline at all: each is a box around its own ink already.
        lines = [each for each in document.lines if each.baseline is not None]
        lines = [line for line in lines if not scan.flaw(line)]
        chosen = lines if cut == "even" else [line for line in lines if scan.is_sliver(line)]
        return replace(scan, resized=scan._cut_evenly(lines, chosen)) if chosen else scan

    def is_sliver(self, line: Part) -> bool:
        """Whether its outline only hugs the baseline, and leaves out most of the letters."""
        if self._outline_flaw(line) or not is_baseline(baseline := self._baseline(line)):
            return False
        thickness = cv2.contourArea(self._points(line)) / length_of(baseline)
        if thickness > 0.45 * self.spacing:
            return False
        (writing,) = measure_along(self.pixels, [self._course(line)], self.spacing)
        return bool(writing and thickness < 1.3 * writing.size)

    def oddity(self, line: Part, pixels: np.ndarray, text: str) -> str | None:
        """What is strange about a line's crop."""
        if self.is_sliver(line):
            return "has a sliver for an outline, so it is cut along its baseline"
        letters = pixels.shape[1] / len(pixels) / len(text)
        if len(text) >= 10 and not 0.1 < letters < 1.5:
            return f"is very {'short' if letters < 1 else 'long'} for its text. Check its crop"
        return None

    def _course(self, line: Part) -> np.ndarray:
        """Its baseline in the direction of the writing, over the line's whole length."""
        course = upright(self._baseline(line), outline := self._points(line))
        return spanning(course, outline) if len(course) else course

    def _cut_evenly(self, lines: Sequence[Part], chosen: Sequence[Part]) -> dict[Element, Strip]:
        """All `lines` tell the page's size. One without a baseline is looked for in its outline."""
        courses = {line.element: c for line in lines if len(c := self._course(line))}
        boxed = {line.element: self.strip(line) for line in lines if line.element not in courses}
        along = measure_along(self.pixels, list(courses.values()), self.spacing)
        writings = dict(zip(courses, along, strict=True))
        writings |= {key: measure_writing(strip) for key, strip in boxed.items()}
        heights = dict(zip(writings, even_heights(list(writings.values())), strict=True))
        strips = {}
        for key in (line.element for line in chosen):
            if (writing := writings[key]) and (height := heights[key]):
                top, bottom = writing.rows(height)
                if key in boxed:
                    strips[key] = cut_rows(boxed[key], top, bottom)
                else:
                    strips[key] = cut_band(self.pixels, courses[key], top, bottom)
        return strips

    def flaw(self, part: Part) -> str | None:
        """Why a part cannot be cut out."""
        has_baseline = self.spacing and is_baseline(self._baseline(part))
        return None if has_baseline else self._outline_flaw(part)

    def _outline_flaw(self, part: Part) -> str | None:
        if not len(part.outline):
            return "has no outline"
        width, height = np.ptp(self._points(part), axis=0)
        if min(width, height) < LEAST_SIDE:
            return f"covers only {width} × {height} pixels of the image"
        if cv2.contourArea(cv2.convexHull(self._points(part))) < max(width, height):
            return "has a line for an outline"
        return None

    def strip(self, part: Part) -> Strip:
        """A line, levelled, or the box around a region. Outside its outline is plain paper."""
        if part.element in self.resized:
            return self.resized[part.element]
        if self._outline_flaw(part):
            return cut_along(self.pixels, self._baseline(part), self.spacing)
        if part.baseline is None:
            return cut_box(self.pixels, self._points(part))
        return cut_outlined(self.pixels, self._points(part), self._baseline(part))

    def without(self, blanked: Sequence[Part], kept: Sequence[Part]) -> "Scan":
        """Some parts become plain paper, except where they overlap others."""
        covered = np.zeros(self.pixels.shape[:2], np.uint8)
        for parts, value in ((blanked, 1), (kept, 0)):
            for part in (part for part in parts if not self.flaw(part)):
                cv2.fillPoly(covered, [self._extent(part)], (value,))
        pixels = self.pixels.copy()
        if covered.any():
            pixels[covered == 1] = np.median(pixels[covered == 1], axis=0)
        return replace(self, pixels=pixels)

    def _extent(self, part: Part) -> np.ndarray:
        if not (self._outline_flaw(part) or part.element in self.resized):
            return self._points(part)
        _, inside, origins, steps = self.strip(part)
        return np.concatenate([origins, (origins + len(inside) * steps)[::-1]]).astype("int32")

    def _points(self, part: Part) -> np.ndarray:
        return (part.outline * self.scale).clip(0, self.pixels.shape[1::-1]).round().astype("int32")

    def _baseline(self, part: Part) -> np.ndarray:
        points = np.empty((0, 2)) if part.baseline is None else part.baseline
        return (points * self.scale).clip(0, self.pixels.shape[1::-1])


def strips_along(
    pixels: np.ndarray, baselines: Sequence[np.ndarray], cut: Cut = "even"
) -> list[Strip]:
    """The lines of a page that has no XML."""
    nothing = np.empty((0, 2))
    parts = [Part("", nothing, "", Element("line"), [], each) for each in baselines]
    region = Part("", nothing, "", root := Element("page"), parts)
    scan = Scan.of(Document(Path(), "page", root, "", None, [region]), pixels, cut)
    return list(map(scan.strip, parts))
