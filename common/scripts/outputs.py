"""Printing a script's results, and the files that a user names for them. It needs no torch."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ..cluster import launched_rank, local_rank
from ..errors import UserError, require
from ..files import as_json, writing
from ..logs import log
from ..metrics import Metrics, format_number, join_sets
from ..results import descriptor_of, is_stream, require_replaceable, write_result

Output = Literal["file", "folder"]
TRAINED_ON = "trained_on"


def check_outputs(options: Any, outputs: Mapping[str, Output]) -> None:
    """Refuse, before any work, an output that cannot be written or would destroy something.

    `outputs` names fields of the dataclass `options`. All its other paths are inputs.
    """
    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    inputs = [
        path
        for name, value in values.items()
        for path in (value if isinstance(value, tuple) else [value])
        if name not in outputs and isinstance(path, Path)
    ]
    taken: dict[str, str] = {}
    for name, kind in outputs.items():
        if values.get(name) is None:
            continue
        path = Path(values[name])
        option = f"--{name.replace('_', '-')} {path}"
        if kind == "folder":
            require(path.is_dir() or not path.exists(), f"{option} is a file. Name a folder.")
        elif is_stream(path):
            continue
        else:
            other = taken.setdefault(os.path.realpath(path), option)
            require(other == option, f"{other} and {option} are one file. Give each its own.")
            _check_replacing(path, option, inputs)
        if launched_rank() == local_rank():  # only the first node writes
            _check_writable(Path(os.path.realpath(path)))


def _check_replacing(path: Path, option: str, inputs: Iterable[Path]) -> None:
    if path.exists():
        fix = f"a new file, such as {path.stem}_new{path.suffix}."
        require(not path.is_dir(), f"{option} is a folder. Name a file.")
        present = filter(Path.exists, inputs)
        require(not any(map(path.samefile, present)), f"{option} is also an input. Name {fix}")
        require_replaceable([path], f"Or for {option.split()[0]} name {fix}")


def _check_writable(path: Path) -> None:
    """By trying, since permissions do not tell of quotas, or of what a server allows."""
    with writing(path):
        if path.is_file():
            path.open("ab").close()
        folder = next(p for p in (path, *path.parents) if p.is_dir() or (p != path and p.exists()))
        tempfile.TemporaryFile(dir=folder).close()


def require_finite_results(results: Any) -> None:
    try:
        json.dumps(results, allow_nan=False)
    except ValueError:
        raise UserError(
            "The network in --checkpoint gives NaN or infinity, so there is no result. Its "
            "training has diverged: use an earlier checkpoint, or train with a lower --lr."
        ) from None


def publish_predictions(
    records: Sequence[Mapping[str, Any]], lines: Iterable[str], json_path: Path | None
) -> None:
    """Write the records if a file is named, and else print the lines."""
    require_finite_results(records)
    if not json_path:
        for line in lines:
            print(line)
        return
    write_result(json_path, as_json(records))
    log.info(f"Wrote {len(records):,} result(s) to {json_path}.")


def format_table(results: Mapping[str, Metrics]) -> str:
    """A row for each metric and a column for each set."""
    keys = dict.fromkeys(key for one in results.values() for key in one)
    rows = [["", *results]] + [
        [key, *(format_number(one[key]) if key in one else "-" for one in results.values())]
        for key in keys
    ]
    return format_columns(rows)


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def publish(
    results: Mapping[str, Metrics],
    json_path: Path | None,
    details: Mapping[str, Metrics] | None = None,
    table: str | None = None,
    trained_on: Collection[str] = (),
) -> None:
    """Print one set as JSON, or several as a table, and write the flat JSON file if asked.

    Only the file gets the sets' `details`. A `table` is printed in place of the results.
    `trained_on` names the sets that hold samples which the model was trained on.
    """
    results = {
        n: {TRAINED_ON: True, **one} if n in trained_on else one for n, one in results.items()
    }
    require_finite_results(joined := join_sets(results))
    caveat = (
        f"The model was trained on samples of {', '.join(trained_on)}, so these figures do not "
        "tell how it does on new data."
    )
    if trained_on:
        log.warning(caveat)
    if not (json_path and descriptor_of(json_path) == 1):
        print(
            table or (format_table(results) if len(results) > 1 else json.dumps(joined, indent=2))
        )
        if table and trained_on:
            print(f"\n{caveat}")
    if json_path:
        whole = {name: one | (details or {}).get(name, {}) for name, one in results.items()}
        write_result(json_path, as_json(join_sets(whole)))
