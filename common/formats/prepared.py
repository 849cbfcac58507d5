"""The output folder of a prepare.py, which remembers the settings that filled it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..distributed import barrier, is_main
from ..errors import require
from ..files import refuse_newer_format, write_json
from .folders import holds_files
from .names import IMAGE_SUFFIXES
from .text import read_text

FORMAT_VERSION = 1


def refuse_out_in_data(out: Path, data: Path) -> None:
    require(
        not (data.is_dir() and out.resolve().is_relative_to(data.resolve())),
        f"--out {out} lies in --data {data}, where it would be taken for input. Put it beside.",
    )


def record_settings(
    out: Path,
    data: Path,
    settings: Mapping[str, Any],
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
    record_name: str = "prepared.json",
) -> None:
    """Record plain `settings` in `out`, and refuse to mix its files with any made otherwise.

    `suffixes` are the endings of the files to be written. Every rank must call it.
    """
    refuse_out_in_data(out, data)
    record, wanted = out / record_name, {"format_version": FORMAT_VERSION, **settings}
    if is_main():
        if record.exists():
            try:
                before = json.loads(read_text(record))
            except ValueError:
                before = f"a damaged {record_name}"
            if isinstance(before, dict) and isinstance(before.get("format_version"), int):
                refuse_newer_format(record, before["format_version"], FORMAT_VERSION)
            require(
                before == wanted,
                f"{out} was prepared with {before}, not {wanted}. Choose another --out.",
            )
        else:
            require(
                not (out.is_dir() and holds_files(out, suffixes)),
                f"{out} already holds files that prepare.py did not make. Choose another --out.",
            )
            write_json(record, wanted)
    barrier()
