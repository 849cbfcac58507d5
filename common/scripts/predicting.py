"""What each task's `predict.py` is built on, and what its `load_predictor` returns."""

import copy
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, overload

import numpy as np
from PIL import Image, ImageOps

from ..doubts import Doubt, going_on
from ..errors import HOW_TO_SKIP, OutOfReach, UnreadableSample, UserError, require
from ..formats.folders import is_folder
from ..formats.held import holding
from ..formats.images import to_8_bits
from ..logs import quietly
from ..options import typed_values
from .options import InferenceOptions
from .outputs import require_finite_results

Input = str | os.PathLike[str] | Image.Image | np.ndarray
"""A file, a Pillow image, or uint8 pixels: (H, W) grey, (H, W, 3) RGB, or (T, H, W, 3) frames."""
Row = dict[str, Any]
Options = TypeVar("Options", bound=InferenceOptions)
Hold = Callable[[str, np.ndarray], Path]
_ALONE = "The input"


class Predictor(ABC):
    """Call it with an input to get its row of `predict.py --json`, or with a list to get a list."""

    TAKES_IMAGES: ClassVar[bool] = True
    TAKES_VIDEOS: ClassVar[bool] = False
    skips_unreadable = False
    """Whether a bad input gets a row with its `error`, in place of raising it."""
    anyway = False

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
        with quietly(), going_on(anyway := bool(given.get("anyway"))):
            predictor = cls(predictor_options(options, checkpoint, device, given))  # type: ignore[call-arg]
        predictor.skips_unreadable, predictor.anyway = skips, anyway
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
        names = [_ALONE] if many is None else [f"inputs[{n}]" for n in range(len(items))]
        with quietly(), going_on(self.anyway), holding() as hold:
            results = self._of_items(list(zip(names, items, strict=True)), hold)
        require_finite_results(results)
        return results[0] if many is None else results

    def _of_items(self, items: list[tuple[str, Any]], hold: Hold) -> list[Row]:
        """A list that fails is halved, until the item at fault stands alone."""
        try:
            files = [self._as_file(item, name, hold) for name, item in items]
            results = self._results(files) if files else []
        except OutOfReach:
            raise
        except (UnreadableSample, Doubt) as error:
            if (half := len(items) // 2) == 0:
                return [self._refuse(*items[0], error)]
            return self._of_items(items[:half], hold) + self._of_items(items[half:], hold)
        for row, (_, item) in zip(results, items, strict=True):
            row["file"] = _path_of(item)
        return results

    def _refuse(self, name: str, item: object, error: UserError) -> Row:
        message = str(error).removesuffix(f" {HOW_TO_SKIP}")
        # The user knows no path of the pixels, but their place in the list.
        message, uses = re.subn(rf"/dev/null/\d+/{re.escape(name)}\.\w+", name, message)
        if not (uses or (name == _ALONE and _path_of(item))):
            message = f"{name}: {message}"
        if not self.skips_unreadable:
            raise UnreadableSample(message) from None
        return {"file": _path_of(item), "error": message}

    def _results(self, files: list[Path]) -> list[Row]:
        rows_of: dict[Path, list[Row]] = {file: [] for file in files}
        for row in self.rows(list(rows_of)):
            rows_of[Path(row["file"])].append(row)
        joined, seen = {file: self.join(file, rows) for file, rows in rows_of.items()}, set()
        results = []
        for file in files:  # a file that is given twice gets two rows
            results.append(copy.deepcopy(joined[file]) if file in seen else joined[file])
            seen.add(file)
        return results

    def _as_file(self, given: object, name: str, hold: Hold) -> Path:
        try:
            if isinstance(given, str | os.PathLike):
                path = Path(given).expanduser()
                require(not is_folder(path), f"{path} is a folder. Give a list of its files.")
                return path
            if (pixels := _pixels(given)).ndim == 4:
                require(self.TAKES_VIDEOS, "This model takes images. Give a batch as list(array).")
            else:
                require(
                    self.TAKES_IMAGES, "This model takes videos. Give frames as np.stack(frames)."
                )
        except (ValueError, OSError, UserError) as error:  # Pillow decodes an image only now
            raise UnreadableSample(str(error)) from None
        return hold(name, pixels)


def _path_of(item: object) -> str | None:
    return str(Path(item).expanduser()) if isinstance(item, str | os.PathLike) else None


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
    return options(**typed_values(values, options, "load_predictor"))
