"""Brings what earlier releases stored up to date. No other file of this task asks for its age."""

from collections.abc import Mapping
from typing import Any, Final

UNRECORDED_CUT: Final = "outline"
"""Of lines and models with no record of theirs. It was the only cut before there was a record."""

FORMERLY: dict[str, Any] = {"cut": UNRECORDED_CUT}
"""For the options that a stored run lacks: the values that it behaved by."""

_FIRST_INIT = "runs/htr/small/checkpoints/last.pt"
CORRECTED_RECIPES: dict[str, dict[str, Any]] = {
    "finetune.py": {"steps": 600, "network_of_init": False, "init": _FIRST_INIT},
    "finetune_pages.py": {"init": "french"},
    "iam_pages.py": {"precision": "auto"},
    "icdar2017.py": {"normalization": "NFC", "delete_characters": ""},
}
"""What the recipes in configs/ said before. A run that began with these values keeps them."""


def cut_of_folder(settings: Mapping[str, Any]) -> Any:
    """From its prepared.json."""
    return settings.get("cut", UNRECORDED_CUT)


def cut_as_settings(cut: str) -> dict[str, str]:
    """For prepared.json, which must stay equal to that of a folder with no such entry."""
    return {} if cut == UNRECORDED_CUT else {"cut": cut}


def is_right_to_left(checkpoint: Mapping[str, Any]) -> bool:
    """Those that do not say were trained from left to right."""
    return checkpoint.get("right_to_left", False)
