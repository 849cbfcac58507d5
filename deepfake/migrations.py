"""Brings what earlier releases stored up to date. No other file of this task asks for its age."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common.formats.folders import walk_files
from common.formats.images import IMAGE_SUFFIXES

FORMERLY: dict[str, Any] = {"real_label": 0, "texture_window": 0}

CORRECTED_RECIPES: dict[str, dict[str, Any]] = {
    "dfdc_efficientnet_b4.py": {"frames_per_video": 50},
    "ffpp_efficientnet_b4.py": {"epochs": 50, "backbone_bn_momentum": None},
    "ffpp_efficientnet_b4_backbone.py": {"dropout": 0.5},
    "ffpp_efficientnet_b4_trunk.py": {
        "batch_size": {64, 160},
        "trunk_dropout": 0.0,
        "augmentation": "flip",
    },
    "finetune.py": {
        **{"backbone": "timm/vit_small_patch14_dinov2.lvd142m", "steps": None},
        **{"augmented_weight": 1.0, "tune": "none"},
        **{"zoom": 0.0, "degrade": 0.0, "batch_size": 12, "lr": 3e-3, "warmup_epochs": 0.2},
    },
    "small.py": {
        **{"steps": 400, "dropout": 0.5, "map_dropout": 0.25, "augmented_weight": 1.0},
        **{"independence_weight": 0.5},
    },
}
"""What the recipes in configs/ said before. A run that began with these values keeps them."""


def without_later_settings(crops: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are off are left out, so the crops compare equal to those made before them."""
    return {k: v for k, v in crops.items() if v or k not in ("frames", "all_faces")}


def splits_by_names(options: Any) -> bool:
    """A run from before `takes_every_file` held out by `Entry.source` alone, and keeps that."""
    return not options.takes_every_file


def methods_in_options(options: Mapping[str, Any]) -> list[str] | None:
    """For a checkpoint that does not list the methods it learnt from: its --methods, if any."""
    return options.get("methods") or None


def unrecorded_crops(out: Path, videos: Sequence[str], index: int) -> list[str]:
    """A video's crops in a folder that was prepared without records."""
    folder = out / videos[index]
    files = walk_files(folder, IMAGE_SUFFIXES) if folder.is_dir() else ()
    return [f"{videos[index]}/{file}" for file in files]
