"""What prepare.py records of a folder of lines: how they were cut, and where each comes from."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from common.errors import UserError
from common.files import refuse_newer_format, write_json
from common.formats.folders import is_file, is_folder
from common.formats.text import read_text

FORMAT_VERSION = 1
_NAME = "origins.json"


class Origin(NamedTuple):
    page: str
    folder: str
    """Within the export, or within --data. It often tells the writer."""

    @classmethod
    def of(cls, file: str) -> "Origin":
        """From a page's relative path. Tools put their XML into a page/ or an alto/ of its own."""
        path = PurePosixPath(file)
        is_tools = path.parent.name.lower() in ("page", "alto", "xml")
        folder = path.parent.parent if is_tools else path.parent
        return cls(str(folder / path.stem), str(folder))


def write_origins(out: Path, pages: Mapping[str, Sequence[str]]) -> None:
    """`pages` gives the names of each XML file's samples."""
    rows = [
        {"file": file, "folder": Origin.of(file).folder, "samples": names}
        for file, names in pages.items()
    ]
    write_json(out / _NAME, {"format_version": FORMAT_VERSION, "pages": rows})


def page_in(stem: str) -> str:
    """The line `NAME-07` is on the page NAME."""
    return re.sub(r"[-_]\d+$", "", stem)


def find_origins(images: Sequence[Path], data: Path) -> list[Origin]:
    """As recorded. Without a record, the images' own names and folders tell."""
    recorded = {folder: _read_origins(folder) for folder in {image.parent for image in images}}
    root = data if is_folder(data) else Path(os.path.commonpath([f.absolute() for f in recorded]))
    origins = []
    for image in images:
        folder = PurePosixPath(Path(os.path.relpath(image.parent, root)).as_posix())
        own = recorded[image.parent].get(image.stem)
        page, inner = own or (page_in(image.stem), ".")
        origins.append(Origin(str(folder / page), str(folder / inner)))
    return origins


def _read_origins(folder: Path) -> dict[str, Origin]:
    if (stored := _read_record(folder / _NAME)) is None:
        return {}
    try:
        refuse_newer_format(folder / _NAME, stored["format_version"], FORMAT_VERSION)
        return {name: Origin.of(row["file"]) for row in stored["pages"] for name in row["samples"]}
    except (KeyError, TypeError):
        raise UserError(f"{folder / _NAME} is not prepare.py's. Move it elsewhere.") from None


def recorded_cut(folder: Path) -> Any:
    """How prepare.py cut the lines in a folder. None if it did not make the folder."""
    stored = _read_record(folder / "prepared.json")
    return stored.get("cut", "outline") if isinstance(stored, dict) else None


def _read_record(path: Path) -> Any:
    try:
        return json.loads(read_text(path)) if is_file(path) else None
    except ValueError:
        raise UserError(f"{path} is damaged. Run prepare.py into another folder.") from None
