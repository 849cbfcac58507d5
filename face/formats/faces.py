"""Numbered collections of aligned faces, wherever their images are stored."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from common.errors import UnreadableSample
from common.formats.images import open_image, read_square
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

    def warn_if_unaligned(self) -> None:
        with contextlib.suppress(UnreadableSample):
            width, height = self.open(0).size
            if (width, height) != (SIZE, SIZE):
                log.warning(
                    f"{self.name(0)} is {width} × {height}, so it is resized to {SIZE} × {SIZE}. "
                    "If the photos are not aligned crops, run prepare.py on them first."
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
        if type(self).source is not FaceFiles.source:
            return super().__getitem__(index)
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
