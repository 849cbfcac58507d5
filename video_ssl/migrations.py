"""Brings what earlier releases stored up to date. No other file of this task asks for its age."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.errors import UnreadableSample

FORMERLY: dict[str, Any] = {"find_lists": False, "s3d_form": "torchvision"}
"""For the options that a stored run lacks: the values that it behaved by."""

CORRECTED_RECIPES: dict[str, dict[str, Any]] = {
    "kinetics400.py": {"epochs": 500},
    "small.py": {
        **{"shared_head": True, "short_frames": 4, "short_clips": 4, "stride": 2},
        **{"short_side": [56, 72], "color_jitter": 0.8, "grey": 0.2, "blur": 0.5},
        **{"temperature": 0.1, "epsilon": 0.02, "optimizer": "larc", "lr": None},
        **{"warmup_lr": 0.3, "final_lr": 0.0006},
    },
    "ucf101.py": {
        "precision": "auto",
        "clip_gap": 0,
        "separate_crops": False,
        "loss_scale": 1.0,
        "eval_short_side": None,
    },
    "ucf101_s3d.py": {"eval_short_side": None},
    "unlabelled.py": {"clip_gap": 0},
}
"""What the recipes in configs/ said before. A run that began with these values keeps them."""


def unrecorded_files(out: Path, files_of: Callable[[int], list[str]], index: int) -> list[str]:
    """A job's files in a folder that was prepared without records, if all of them are there."""
    with contextlib.suppress(UnreadableSample):
        names = files_of(index)
        if all((out / name).exists() for name in names):
            return names
    return []
