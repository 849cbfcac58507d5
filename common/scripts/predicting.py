"""What each task's `predict.py` is built on, and what its `load_predictor` returns."""

import copy
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar, overload

import numpy as np
from PIL import Image, ImageOps

from ..config import typed_values
from ..errors import HOW_TO_SKIP, UserError, require
from ..formats.folders import is_folder
from ..formats.images import to_8_bits, write_image
from ..formats.videos import write_video
from ..logs import quietly
from .options import InferenceOptions
from .outputs import require_finite_results

Input = str | os.PathLike[str] | Image.Image | np.ndarray
"""A file, a Pillow image, or uint8 pixels: (H, W) grey, (H, W, 3) RGB, or (T, H, W, 3) frames."""
Row = dict[str, Any]
Options = TypeVar("Options", bound=InferenceOptions)


class Predictor(ABC):
    """Call it with an input to get its row of `predict.py --json`, or with a list to get a list."""

    TAKES_IMAGES: ClassVar[bool] = True
    TAKES_VIDEOS: ClassVar[bool] = False

    @abstractmethod
    def rows(self, files: Sequence[Path]) -> list[Row]:
        """What `predict.py --json` writes for these files. Each row names its `file`."""

    def join(self, file: Path, rows: list[Row]) -> Row:
        """All of one file's rows, as one. Tasks that give a file several rows override it."""
        (row,) = rows
        return row

    @overload
    def __call__(self, inputs: Input) -> Row: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, inputs: Sequence[Input]) -> list[Row]: ...
    def __call__(self, inputs: Input | Sequence[Input]) -> Row | list[Row]:
        many = list(inputs) if isinstance(inputs, list | tuple) else None
        with quietly(), tempfile.TemporaryDirectory() as scratch:
            # Pixels pass through a lossless file, so that they take the very path that files do.
            given = enumerate([inputs] if many is None else many)
            files = [self._as_file(each, Path(scratch, f"input {n}")) for n, each in given]
            try:
                results = self._results(files) if files else []
            except UserError as error:
                message = str(error).replace(f"{scratch}/", "").removesuffix(f" {HOW_TO_SKIP}")
                raise type(error)(message) from None
        for result, file in zip(results, files, strict=True):
            result["file"] = None if file.is_relative_to(scratch) else str(file)
        return results[0] if many is None else results

    def _results(self, files: list[Path]) -> list[Row]:
        rows_of: dict[Path, list[Row]] = {file: [] for file in files}
        for row in self.rows(list(rows_of)):
            rows_of[Path(row["file"])].append(row)
        require_finite_results(list(rows_of.values()))
        return [copy.deepcopy(self.join(file, rows_of[file])) for file in files]

    def _as_file(self, given: object, stem: Path) -> Path:
        if isinstance(given, str | os.PathLike):
            path = Path(given).expanduser()
            require(not is_folder(path), f"{path} is a folder. Give a list of its files.")
            return path
        pixels = _pixels(given)
        if pixels.ndim == 4:
            require(self.TAKES_VIDEOS, "This model takes images. Give a batch as list(array).")
            write_video(path := stem.with_suffix(".mkv"), pixels, 25, "ffv1", "bgr0")
        else:
            require(self.TAKES_IMAGES, "This model takes videos. Give frames as np.stack(frames).")
            write_image(path := stem.with_suffix(".bmp"), pixels)
        return path


def _pixels(given: object) -> np.ndarray:
    if isinstance(given, Image.Image):
        return np.asarray(to_8_bits(ImageOps.exif_transpose(given), "RGB"))
    if not isinstance(given, np.ndarray):
        raise UserError(
            f"Give a path, a Pillow image or a NumPy array, not {type(given).__name__}."
        )
    is_rgb = given.ndim in (3, 4) and given.shape[-1] == 3
    require(
        given.dtype == np.uint8 and given.size and (given.ndim == 2 or is_rgb),
        f"The array is {given.dtype} {given.shape}. Give uint8 from 0 to 255, as (H, W) for grey, "
        "(H, W, 3) for RGB, or (T, H, W, 3) for a video.",
    )
    return np.ascontiguousarray(given)


def predictor_options(
    options: type[Options], checkpoint: Path | str, device: str, given: dict[str, Any]
) -> Options:
    """A `predict.py`'s options, from the keywords of its `load_predictor`."""
    of_the_script = {*options.OUTPUTS, "paths", "skip_unreadable", "compare", "format"}
    if refused := sorted(of_the_script & set(given)):
        raise UserError(f"A predictor only returns results. For {refused[0]}, run predict.py.")
    values = {"checkpoint": checkpoint, "device": device, "paths": (), "workers": 0, **given}
    return options(**typed_values(values, options, Path("load_predictor")))
