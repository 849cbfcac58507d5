"""Collages of real photos, whose true labels are known at every place."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from common.formats.images import open_image
from common.formats.lists import LabelledFiles

SIDE = 512


class Collage(NamedTuple):
    image: Image.Image
    boxes: list[tuple[float, ...]]
    """Each photo's (x1, y1, x2, y2), as fractions."""
    labels: list[int]


def collage(photos: LabelledFiles, rng: np.random.Generator) -> Collage:
    """Three or four photos of different classes. Each border lies at random, from 35% to 65%."""
    across, left, right = rng.uniform(0.35, 0.65, 3).tolist()
    boxes: list[tuple[float, ...]] = [(0, 0, across, left), (0, left, across, 1)]
    is_four = rng.random() < 0.5
    boxes += [(across, 0, 1, right), (across, right, 1, 1)] if is_four else [(across, 0, 1, 1)]
    if rng.random() < 0.5:
        boxes = [(y1, x1, y2, x2) for x1, y1, x2, y2 in boxes]
    labels = rng.choice(len(photos.classes), len(boxes), replace=False).tolist()
    image = Image.new("RGB", (SIDE, SIDE))
    for box, label in zip(boxes, labels, strict=True):
        x1, y1, x2, y2 = (round(SIDE * each) for each in box)
        photo = open_image(photos.path(int(rng.choice(np.flatnonzero(photos.labels == label)))))
        image.paste(ImageOps.fit(photo, (x2 - x1, y2 - y1)), (x1, y1))
    return Collage(image, boxes, labels)
