"""What each task's `predict.py` is built on, and what its `load_predictor` returns."""

import copy
import os
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, overload

import numpy as np
from PIL import Image, ImageOps

from ..errors import HOW_TO_SKIP, UnreadableSample, UserError, require
from ..formats.folders import is_folder
from ..formats.images import to_8_bits, write_image
from ..formats.videos import write_video
from ..logs import quietly
from ..options import typed_values
from .options import InferenceOptions
from .outputs import require_finite_results

Input = str | os.PathLike[str] | Image.Image | np.ndarray
"""A file, a Pillow image, or uint8 pixels: (H, W) grey, (H, W, 3) RGB, or (T, H, W, 3) frames."""
Row = dict[str, Any]
Options = TypeVar("Options", bound=InferenceOptions)
_TURNS: dict[int, Any] = {}
"""A lock for each predictor, whose detector has state. Here it does not hinder copying one."""


class _BadItem(UnreadableSample):
    """One input is at fault, and the others may be fine."""


class Predictor(ABC):
    """Call it with an input to get its row of `predict.py --json`, or with a list to get a list."""

    TAKES_IMAGES: ClassVar[bool] = True
    TAKES_VIDEOS: ClassVar[bool] = False
    skips_unreadable = False
    """Whether a bad input gets a row with its `error`, in place of raising it."""

    @classmethod
    def load(
        cls,
        options: type[InferenceOptions],
        checkpoint: Path | str,
        device: str,
        given: dict[str, Any],
    ) -> Self:
        """For a `load_predictor`. The subclass is made from its script's options."""
        skips = bool(given.pop("skip_unreadable", False))
        with quietly():
            predictor = cls(predictor_options(options, checkpoint, device, given))  # type: ignore[call-arg]
        predictor.skips_unreadable = skips
        return predictor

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
        items = [inputs] if many is None else many
        names = ["The input"] if many is None else [f"inputs[{n}]" for n in range(len(items))]
        with (
            _TURNS.setdefault(id(self), threading.RLock()),
            quietly(),
            tempfile.TemporaryDirectory() as scratch,
        ):
            try:
                results = self._of_items(dict(zip(names, items, strict=True)), Path(scratch))
            except _BadItem:
                if not self.skips_unreadable:
                    raise
                pairs = zip(names, items, strict=True)
                results = [self._or_error(name, item, Path(scratch)) for name, item in pairs]
        return results[0] if many is None else results

    def _or_error(self, name: str, item: object, scratch: Path) -> Row:
        try:
            return self._of_items({name: item}, scratch)[0]
        except _BadItem as error:
            return {
                "file": str(item) if isinstance(item, str | os.PathLike) else None,
                "error": str(error),
            }

    def _of_items(self, items: dict[str, Any], scratch: Path) -> list[Row]:
        files = {}
        for name, item in items.items():
            try:  # pixels pass through a lossless file, and so take the very path that files do
                files[name] = self._as_file(item, scratch / name)
            except (UserError, ValueError, OSError) as error:
                raise _BadItem(f"{name}: {error}") from None
        try:
            results = self._results(list(files.values())) if files else []
        except UserError as error:
            message = str(error).removesuffix(f" {HOW_TO_SKIP}")
            named = [name for name, file in files.items() if str(file) in message]
            if not named:
                raise type(error)(message) from None
            name = max(named, key=lambda each: len(str(files[each])))
            if files[name].is_relative_to(scratch):
                raise _BadItem(message.replace(str(files[name]), name)) from None
            raise _BadItem(f"{name}: " * (name != "The input") + message) from None
        for result, file in zip(results, files.values(), strict=True):
            result["file"] = None if file.is_relative_to(scratch) else str(file)
        return results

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
        require(all(given.size), "The image is empty.")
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
