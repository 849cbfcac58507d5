"""Brings what earlier releases stored up to date. No other file of this task asks for its age."""

from pathlib import Path

from common.migrations import are_composed
from common.results import claim


def find_unrecorded_crop(out: Path, crop: str) -> list[str]:
    """0.1.0 kept no record of its sources. A crop that it wrote is whole."""
    return [crop] if (out / crop).exists() else []


def claim_list_of_people(out: Path) -> None:
    """Beside a pack it is ours, though there was once no record of that."""
    if (out / "train.rec").exists() and (out / "people.txt").exists():
        claim(out / "people.txt")


def pack_composes_names(out: Path) -> bool:
    """False for a pack whose people.txt has decomposed accents, and so keeps their order."""
    listing = out / "people.txt"
    return not listing.exists() or are_composed([listing.read_text("utf-8")])
