"""Teachers that were trained with --fold: each labels the images that it has not seen.

A teacher learns the wrong labels of its own training images, and then cannot find them.
"""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.doubts import doubt
from common.errors import name_some, require
from common.formats.lists import LabelledFiles
from common.formats.text import read_json
from common.logs import log
from common.weights import open_weights

from ..options import Config
from ..teacher import Teacher


def find_folds(folder: Path) -> list[Path]:
    """The checkpoints of the runs in a folder. Not best.pt, which the unseen labels have picked."""
    found = sorted(folder.glob("*/checkpoints/last.pt"))
    require(
        found,
        f"--teacher {folder} holds no runs. Give a checkpoint, or the folder that holds the --out "
        "of each --fold.",
    )
    for summary in folder.glob("*/summary.json"):
        if read_json(summary).get("status") != "finished":
            doubt(f"The teacher in {summary.parent} has not finished. Run its command again.")
    return found


def assign_teachers(checkpoints: Sequence[Path], files: LabelledFiles) -> np.ndarray:
    """For each image, the number of a teacher that has not seen it."""
    teacher_of, folds = dict[str, int](), []
    for number, path in enumerate(checkpoints):
        stored = open_weights(path, Config.TASK)
        cfg = stored.options(Config, None)
        require(cfg and cfg.fold, f"{path} was trained without --fold. Move its run elsewhere.")
        assert cfg is not None
        folds.append((cfg.fold, cfg.folds))
        unseen = stored.get("unseen").split("\n")
        require(
            teacher_of.keys().isdisjoint(unseen),
            f"{path} left out the same images as another teacher. "
            "Train each --fold once, on the same data.",
        )
        teacher_of |= dict.fromkeys(unseen, number)
    count = folds[0][1]
    require(
        sorted(folds) == [(fold, count) for fold in range(1, count + 1)],
        f"{checkpoints[0].parents[2]} holds --fold "
        f"{', '.join(f'{fold} of {of}' for fold, of in folds)}. Train each of the {count} once.",
    )
    if new := [name for name in files.paths if name not in teacher_of]:
        log.warning(
            f"{len(new):,} images are new or have moved since the teachers were trained: "
            f"{name_some(new, 3)}. The first teacher labels them, and may have seen them."
        )
    return np.array([teacher_of.get(name, 0) for name in files.paths])


class CrossFitted:
    """Maps squares, and the number of each one's teacher, to label maps."""

    def __init__(self, teachers: Sequence[Teacher]) -> None:
        self._teachers = teachers

    def describe(self) -> dict[str, Any]:
        first, *others = (teacher.describe() for teacher in self._teachers)
        checksum = zlib.crc32(repr(others).encode())
        return first | ({"other_teachers": f"{checksum:08x}"} if others else {})

    def __call__(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        pixels, numbers = batch
        maps = [self._teachers[n](pixels[numbers == n]) for n in numbers.unique().tolist()]
        return torch.cat(maps)[numbers.argsort(stable=True).argsort()]
