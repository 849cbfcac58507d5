"""Printing a script's results, and the files that a user names for them. It needs no torch."""

import contextlib
import dataclasses
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..cluster import launched_rank, local_rank
from ..errors import UserError, require
from ..files import cannot_write, copy_file, kind_of, write_json, writing
from ..logs import log
from ..metrics import Metrics, format_number, join_sets


class Output(NamedTuple):
    """A kind of result. Without suffixes it is a folder."""

    suffixes: tuple[str, ...] = ()
    start: bytes | None = None
    """A pattern for the first bytes of a file that we wrote, whatever it is called."""


FOLDER = Output()
JSON = Output((".json",), rb'\[\s+\{\s+"file"|\{\s+"(?!format_version")[^"]+": [-\d]')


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
        if not kind.suffixes:
            require(path.is_dir() or not path.exists(), f"{option} is a file. Name a folder.")
        elif _is_stream(path):
            continue
        else:
            other = taken.setdefault(os.path.realpath(path), option)
            require(other == option, f"{other} and {option} are one file. Give each its own.")
            _check_replacing(path, kind, option, inputs)
        if launched_rank() == local_rank():  # only the first node writes
            _check_writable(Path(os.path.realpath(path)))


def _check_replacing(path: Path, kind: Output, option: str, inputs: Iterable[Path]) -> None:
    if not path.exists():
        return
    fix = f"Name a new file, such as {path.stem}_new{kind.suffixes[0]}."
    require(not path.is_dir(), f"{option} is a folder. Name a {kind.suffixes[0]} file.")
    real, present = path.resolve(), [each for each in inputs if each.exists()]
    require(not any(map(path.samefile, present)), f"{option} is also an input. {fix}")
    with path.open("rb") as file:
        start = file.read(1000)
    if not start or (kind.start and re.match(kind.start, start)):
        return
    what = kind_of(path) or "a file of another kind"
    require(real.suffix.lower() in kind.suffixes, f"{option} would replace {what}. {fix}")
    if kind.start:  # a data set's own tables and a run's records have the same endings
        is_data = any(real.is_relative_to(each.resolve()) for each in present)
        require(
            not (is_data or b'"format_version"' in start),
            f"{option} would replace a file of a data set or of a run. {fix}",
        )


def _check_writable(path: Path) -> None:
    """By trying, since permissions do not tell of quotas, or of what a server allows."""
    with writing(path):
        if path.is_file():
            path.open("ab").close()
        folder = next(p for p in (path, *path.parents) if p.is_dir() or (p != path and p.exists()))
        tempfile.TemporaryFile(dir=folder).close()


def _descriptor(path: Path) -> int | None:
    """The open file that /dev/stdout or a shell's /dev/fd/63 stands for."""
    for _ in range(8):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _is_stream(path: Path) -> bool:
    is_special = path.exists() and not (path.is_file() or path.is_dir())
    return is_special or (path.exists() and _descriptor(path) is not None)


def is_standard_output(path: Path | None) -> bool:
    return path is not None and _descriptor(path) == 1


@contextlib.contextmanager
def written_through(path: Path) -> Iterator[Path]:
    """Yield where to write `path`. Our writers replace a file, but a link or a pipe must stay."""
    if not (path.is_symlink() or _is_stream(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield (draft := Path(scratch, path.name))
        if not _is_stream(path):
            copy_file(draft, path.resolve())
            return
        sys.stdout.flush()
        descriptor = _descriptor(path)
        try:
            with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:  # noqa: PTH123
                stream.write(draft.read_bytes())
        except BrokenPipeError:
            raise
        except OSError as error:
            raise cannot_write(path, error) from None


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
    with written_through(json_path) as target:
        write_json(target, records)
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
) -> None:
    """Print one set as JSON, or several as a table, and write the flat JSON file if asked.

    Only the file gets the sets' `details`. A `table` is printed in place of the results.
    """
    require_finite_results(joined := join_sets(results))
    if not is_standard_output(json_path):
        print(
            table or (format_table(results) if len(results) > 1 else json.dumps(joined, indent=2))
        )
    if json_path:
        whole = {name: one | (details or {}).get(name, {}) for name, one in results.items()}
        with written_through(json_path) as target:
            write_json(target, join_sets(whole))
