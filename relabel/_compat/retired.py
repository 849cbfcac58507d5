"""What a release offered, and nothing here uses any more."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.errors import HOW_TO_SKIP, UnreadableSample, require
from common.formats.images import open_image
from common.formats.lists import LabelledFiles

from ..teacher import Teacher, square

_CERTAIN = 20.0  # a logit that leaves the other classes nothing


class Squares(NamedTuple):
    pixels: Tensor
    unreadable: list[tuple[int, int, str]]
    """Of each image that was skipped: its row, its folder's class, and why."""


@dataclass(frozen=True)
class SquareReader:
    files: LabelledFiles
    size: int
    skip_unreadable: bool

    def __call__(self, samples: range) -> Squares:
        pixels, unreadable = [], []
        for row, sample in enumerate(samples):
            try:
                image = open_image(self.files.path(sample))
            except UnreadableSample as error:
                require(self.skip_unreadable, f"{error} {HOW_TO_SKIP}")
                image = Image.new("RGB", (1, 1))
                unreadable.append((row, int(self.files.labels[sample]), str(error)))
            pixels.append(square(image, self.size))
        return Squares(torch.from_numpy(np.stack(pixels)), unreadable)


class Labeller:
    """Labels squares. A skipped image keeps its folder's label, in case it is repaired later."""

    def __init__(self, teacher: Teacher) -> None:
        self.teacher = teacher
        self.skipped: list[str] = []

    def __call__(self, squares: Squares) -> Tensor:
        maps = self.teacher(squares.pixels)
        for row, label, why in squares.unreadable:
            maps[row] = 0
            maps[row, 0, 0], maps[row, 1, 0] = _CERTAIN, label
            self.skipped.append(why)
        return maps
