"""Pixels in memory that go by a file's name, so that every reader and every task takes them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

HELD: dict[str, np.ndarray] = {}
"""By their paths: images, or (T, H, W, 3) frames."""
_numbers = itertools.count()


@contextlib.contextmanager
def holding() -> Iterator[Callable[[str, np.ndarray], Path]]:
    """Yield a function that gives pixels a path with this stem, for as long as the block lasts."""
    folder, paths = Path("/dev/null", str(next(_numbers))), []  # no file can lie there

    def hold(stem: str, pixels: np.ndarray) -> Path:
        paths.append(path := folder / f"{stem}{'.mkv' if pixels.ndim == 4 else '.bmp'}")
        HELD[str(path)] = pixels
        return path

    try:
        yield hold
    finally:
        for path in paths:
            HELD.pop(str(path), None)
