"""`prepared.json`: how a folder's crops were made, and what their paths do not say."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import refuse_newer_format, write_json
from common.formats.text import read_json

from .catalogue import Catalogue, Entry

FORMAT_VERSION = 1
FILE = "prepared.json"


@dataclass(frozen=True)
class CropSettings:
    scale: float = 1.3
    """The side of the square, in lengths of the face's box."""
    size: int = 380
    """The side of the stored crop, in pixels."""
    every: int = 1
    """One frame of so many was kept."""
    min_score: float = 0.7
    frames: int | None = None
    """So many evenly spaced frames of each video were kept."""
    all_faces: bool = False

    def stored(self) -> dict[str, Any]:
        """Without the later settings that are off, so that such a folder is as a release's."""
        return {k: v for k, v in asdict(self).items() if v or k not in ("frames", "all_faces")}


def write_manifest(catalogue: Catalogue, out: Path) -> None:
    videos = {
        entry.name: {"method": entry.method, "source": entry.source, "split": entry.split}
        for entry in catalogue.entries
    }
    facts = {name: getattr(catalogue, name) for name in ("layout", "compression", "crops")}
    write_json(out / FILE, {"format_version": FORMAT_VERSION, **facts, "videos": videos})


def read_manifest(folder: Path) -> Catalogue:
    """Every video that prepare.py was asked for, whether or not it gave crops."""
    path = folder / FILE
    stored = read_json(path)
    try:
        refuse_newer_format(path, stored["format_version"], FORMAT_VERSION)
        entries = [
            Entry(name, folder / name, str(row["method"]), str(row["source"]), row["split"])
            for name, row in stored["videos"].items()
        ]
        crops = CropSettings(**stored["crops"]).stored()
        return Catalogue(folder, entries, stored["layout"], stored["compression"], crops)
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            f"{path} is damaged, or another task's. Run prepare.py into a new folder."
        ) from None
