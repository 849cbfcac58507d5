"""Brings what earlier releases stored up to date. No other file of this task asks for its age."""

from typing import Any

FORMERLY: dict[str, Any] = {"cut": "outline"}
"""For the options that a stored run lacks: the values that it behaved by."""

CORRECTED_RECIPES: dict[str, dict[str, Any]] = {
    "finetune.py": {"steps": 600, "network_of_init": False},
    "iam_pages.py": {"precision": "auto"},
    "icdar2017.py": {"normalization": "NFC", "delete_characters": ""},
}
"""What the recipes in configs/ said before. A run that began with these values keeps them."""
