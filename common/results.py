"""Writing a result, which replaces only an earlier one that nobody has changed; and knowing ours.

A hidden file in each folder of results has a line of JSON for each version of each result.
"""

import contextlib
import csv
import functools
import hashlib
import io
import itertools
import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from .errors import UserError
from .files import atomic_write, cannot_write, is_there, kind_of, sha256_of, write_text, writing
from .logs import log

FORMAT_VERSION = 1
LEDGER = ".written.jsonl"
_OF_A_RUN = {
    *("config.json", "summary.json", "hangs.json", "trace.json", "metrics.jsonl", "log.txt"),
    *("curves.png", "source.zip", "checkpoints", "tensorboard", "wandb", "wandb_id.txt"),
}


def write_result(
    path: Path, content: str | bytes, *, is_plot: bool = False, is_report: bool = False
) -> None:
    """If another file is in the way, the result is kept under a new name, and that is an error.

    For a report beside the real work it is a warning. A link or a pipe is written through.
    """
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    if is_stream(path):
        _write_stream(path, content)
        return
    digest, asked = hashlib.sha256(content).hexdigest(), path
    others = (asked.with_stem(f"{asked.stem}_new{number or ''}") for number in itertools.count())
    while not (may_replace(path) or sha256_of(path) == digest):
        path = next(others)
    real = Path(os.path.realpath(path))
    with atomic_write(real, sync=len(content) > 1 << 20) as file:
        file.write(content)
        _note(real, digest, len(content) if is_plot else None)  # first, in case of a kill
    if is_report:  # its folder has one writer, so its own earlier versions can go
        rows = (r for r in _rows(real.parent) if r["name"] != real.name or r["sha256"] == digest)
        write_text(real.with_name(LEDGER), "".join(sorted({_line(**r) for r in rows})), sync=False)
        _versions.cache_clear()
    if path != asked:
        message = f"{_in_the_way(asked)} The new one is {path.name}: keep the one that you want."
        if not is_report:
            raise UserError(message)
        log.warning(message)


def write_csv(
    path: Path,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    is_report: bool = False,
    **dialect: Any,
) -> None:
    """Write UTF-8 CSV. Text that a spreadsheet would run as a formula gets a leading `'`."""
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(map(_as_text, row) for row in (header, *rows))
    write_result(path, text.getvalue(), is_report=is_report)


def _as_text(value: object) -> object:
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


def may_replace(path: Path) -> bool:
    return not is_there(path) or (path.is_file() and not path.stat().st_size) or is_result(path)


def require_replaceable(paths: Iterable[Path], fix: str = "Or choose another --out.") -> None:
    """Before the work."""
    for path in itertools.filterfalse(may_replace, paths):
        raise UserError(f"{_in_the_way(path)} Move or remove it. {fix}")


def _in_the_way(path: Path) -> str:
    what = kind_of(path) or "a file"
    return f"{path} is {what} that this script did not write, or that has been changed since."


def is_result(path: Path) -> bool:
    """Whether a file is as `write_result` left it."""
    real = Path(os.path.realpath(path))
    if not (is_there(real.with_name(LEDGER)) and real.is_file()):
        return False
    version = real.name, sha256_of(real)
    if version not in _versions(real.parent):  # another process may have written it since
        _versions.cache_clear()
    return version in _versions(real.parent)


def claim(path: Path) -> None:
    """Take a file for our result, unless another version of it is on record."""
    real = Path(os.path.realpath(path))
    if all(row["name"] != real.name for row in _rows(real.parent)):
        _note(real, sha256_of(real), None)


def not_data(folder: str, names: Collection[str]) -> set[str]:
    """Those of a folder's entries that are a run's own, or plots. `names` has the hidden too."""
    ours = _OF_A_RUN.intersection(names)
    if len(ours) > 2:
        ours.update(name for name in names if re.fullmatch(r"source_until_step_\d+\.zip", name))
    else:
        ours = set()
    for row in _rows(Path(folder)) if LEDGER in names else ():
        with contextlib.suppress(OSError):
            if row["plot_size"] and row["plot_size"] == Path(folder, row["name"]).stat().st_size:
                ours.add(row["name"])
    return ours


def _rows(folder: Path) -> list[dict[str, Any]]:
    rows, ledger = [], folder / LEDGER
    for line in ledger.read_bytes().splitlines() if os.access(ledger, os.R_OK) else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a kill may have cut it
            if (row := json.loads(line))["format_version"] == FORMAT_VERSION:
                rows.append({key: row[key] for key in ("name", "sha256", "plot_size")})
    return rows


@functools.lru_cache(maxsize=16)
def _versions(folder: Path) -> set[tuple[str, str | None]]:
    return {(row["name"], row["sha256"]) for row in _rows(folder)}


def _line(name: str, sha256: str | None, plot_size: int | None) -> str:
    row = {"name": name, "sha256": sha256, "plot_size": plot_size}
    return "\n" + json.dumps({"format_version": FORMAT_VERSION, **row})


def _note(path: Path, digest: str | None, plot_size: int | None) -> None:
    if is_result(path) and sha256_of(path) == digest:
        return
    # In a shared folder it may be another user's. The result then counts as somebody else's.
    with writing(path), contextlib.suppress(PermissionError):
        with path.with_name(LEDGER).open("ab", buffering=0) as ledger:
            ledger.write(_line(path.name, digest, plot_size).encode())
        _versions(path.parent).add((path.name, digest))


def descriptor_of(path: Path) -> int | None:
    """The open file that /dev/stdout or a shell's /dev/fd/63 stands for."""
    for _ in range(8):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    is_special = path.exists() and not (path.is_file() or path.is_dir())
    return is_special or (path.exists() and descriptor_of(path) is not None)


def _write_stream(path: Path, content: bytes) -> None:
    sys.stdout.flush()
    descriptor = descriptor_of(path)
    try:
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:  # noqa: PTH123
            stream.write(content)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise cannot_write(path, error) from None
