"""Aligning a face, and numbered collections of aligned ones, wherever they are stored."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from common.doubts import doubt
from common.errors import UnreadableSample
from common.formats.images import StoredImage, open_image, read_square
from common.formats.names import PackedStrings
from common.logs import log

from ..model import SIZE


class Faces(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """What to call this image in a message: its file, and its place there if it has one."""

    @abstractmethod
    def source(self, index: int) -> Path | bytes:
        """The image's file, or its encoded bytes."""

    def __getitem__(self, index: int) -> np.ndarray:
        """RGB pixels, 112 × 112 × 3."""
        return read_square(self.source(index), SIZE, self.name(index))

    def open(self, index: int) -> Image.Image:
        return open_image(self.source(index), name=self.name(index))

    def files(self) -> Iterator[str]:
        """The files that hold the images."""
        return iter(())

    def sources(self) -> Iterator[Path | bytes]:
        for index in range(len(self)):
            with contextlib.suppress(UnreadableSample):
                yield self.source(index)

    def check_aligned(self) -> None:
        """Aligned crops are small, and have one size."""
        sizes = {}
        for index in sorted({len(self) * number // 4 for number in range(4)}):
            with contextlib.suppress(UnreadableSample):
                sizes[StoredImage(self.source(index), self.name(index)).size] = self.name(index)
        for (width, height), name in sorted(sizes.items())[-1:]:
            problem = f"{name} is {width} × {height}"
            if max(width, height) > 2 * SIZE or len(sizes) > 1:
                doubt(f"{problem}, so these are no aligned crops. Run prepare.py on them first.")
            elif (width, height) != (SIZE, SIZE):
                log.warning(
                    f"{problem}, so it is resized to {SIZE} × {SIZE}. If the photos are not "
                    "aligned crops, run prepare.py on them first."
                )


class FaceFiles(Faces):
    def __init__(self, root: Path, paths: PackedStrings | Sequence[str]) -> None:
        self.root, self.paths = root, paths

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, index: int) -> str:
        return str(self.source(index))

    def source(self, index: int) -> Path:
        return self.root / self.paths[index]

    def files(self) -> Iterator[str]:
        return (path if path.startswith("/") else f"{self.root}/{path}" for path in self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        # A Path and a name for each face would take a third as long as decoding it.
        path = self.paths[index]
        return read_square(path if path.startswith("/") else f"{self.root}/{path}", SIZE)


class EncodedFaces(Faces):
    def __init__(self, path: Path, images: list[bytes]) -> None:
        self.path, self.images = path, images

    def __len__(self) -> int:
        return len(self.images)

    def name(self, index: int) -> str:
        return f"{self.path} (image {index})"

    def source(self, index: int) -> bytes:
        return self.images[index]


class SomeFaces(Faces):
    def __init__(self, faces: Faces, indices: np.ndarray) -> None:
        self.faces, self.indices = faces, indices

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.faces.name(int(self.indices[index]))

    def source(self, index: int) -> Path | bytes:
        return self.faces.source(int(self.indices[index]))

    def files(self) -> Iterator[str]:
        return self.faces.files()

    def __getitem__(self, index: int) -> np.ndarray:
        return self.faces[int(self.indices[index])]


# The eyes, the nose's tip and the mouth's corners, left to right in the picture, as (x, y).
TEMPLATE = np.array(
    [
        (38.2946, 51.6963),
        (73.5318, 51.5014),
        (56.0252, 71.7366),
        (41.5493, 92.3655),
        (70.7299, 92.2041),
    ]
)


def similarity_transform(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The 2 × 3 rotation, scale and shift that takes points (N, 2) closest to others."""
    # With points as complex numbers, that is the least-squares line: target = a·source + b.
    points = source[:, 0] + 1j * source[:, 1]
    design = np.stack([points, np.ones_like(points)], 1)
    a, b = np.linalg.lstsq(design, target[:, 0] + 1j * target[:, 1], rcond=None)[0]
    return np.array([[a.real, -a.imag, b.real], [a.imag, a.real, b.imag]])


def align(
    pixels: np.ndarray, landmarks: np.ndarray, antialias: bool = False, border: int = 0
) -> np.ndarray:
    """The 112 × 112 crop, with `border` more on each side. It is black outside the photo.

    `antialias` first shrinks a photo whose face is far larger than the crop. The IJB protocol does
    not, so its figures are made without.
    """
    matrix, side = similarity_transform(landmarks, TEMPLATE + border), SIZE + 2 * border
    shrink = 1.5 * np.hypot(*matrix[0, :2])
    if antialias and shrink < 0.75:
        # Only the face's part, or each face of a group would cost the whole photo.
        ends = np.array([(x, y) for x in (-2, side + 2) for y in (-2, side + 2)])
        corners = back_to_photo(ends, landmarks, border).clip(0, pixels.shape[1::-1]).astype(int)
        (left, top), (right, bottom) = corners.min(0), corners.max(0)
        if shrink * min(right - left, bottom - top) >= 1:
            near, marks = pixels[top:bottom, left:right], landmarks - (left, top)
            pixels = cv2.resize(near, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
            matrix = similarity_transform((marks + 0.5) * shrink - 0.5, TEMPLATE + border)
    return cv2.warpAffine(pixels, matrix, (side, side))


def back_to_photo(points: np.ndarray, landmarks: np.ndarray, border: int = 0) -> np.ndarray:
    """Where points (N, 2) of the crop that `align` made from these landmarks lie in the photo."""
    matrix = similarity_transform(landmarks, TEMPLATE + border)
    return np.linalg.solve(matrix[:, :2], (points - matrix[:, 2]).T).T
