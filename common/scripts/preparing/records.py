"""A prepared folder's record of which sources made which of its files."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import UserError
from ...files import atomic_write, is_there, refuse_newer_format, writing
from ...formats.names import WORK

FORMAT_VERSION = 1


class Record(NamedTuple):
    origin: str
    """The --data that the sources belong to."""
    stamp: str
    """Of their sizes, times and inodes. While it stays, they need not be read."""
    digest: str
    """Of their contents, and of the settings."""
    files: dict[str, int | None]
    """The checksum of each file that they made; None for one that was there already."""
    facts: Any = None


class SourceRecords:
    """A line of JSON for each source. New lines go into a journal for each rank, until `write`."""

    def __init__(self, out: Path, name: str) -> None:
        self.path, self._name = out / f".sources-{name}.jsonl", name
        self._work = out / WORK

    def read(self) -> dict[str, Record]:
        records = {}
        try:
            if is_there(self.path):
                with self.path.open("rb") as lines:
                    version = json.loads(next(lines))["format_version"]
                    refuse_newer_format(self.path, version, FORMAT_VERSION)
                    records = dict(map(_parse, lines))
        except (ValueError, TypeError, KeyError, StopIteration):
            raise UserError(
                f"{self.path} is damaged. Choose another --out; or remove that file, and what is "
                "there is kept unchecked."
            ) from None
        for journal in self._journals():
            with journal.open("rb") as lines, contextlib.suppress(ValueError):  # cut by a kill
                records.update(map(_parse, lines))
        return records

    def append(self, rank: int, name: str, record: Record) -> None:
        with writing(self._work), (self._work / f"{self._name}.{rank}.jsonl").open("ab") as journal:
            journal.write(_line([name, *record]))

    def write(self, records: Mapping[str, Record]) -> None:
        if records:
            with atomic_write(self.path) as file:
                file.write(_line({"format_version": FORMAT_VERSION}))
                file.writelines(_line([name, *records[name]]) for name in sorted(records))
        else:
            self.path.unlink(missing_ok=True)
        for journal in self._journals():
            journal.unlink()

    def _journals(self) -> Iterator[Path]:
        files = self._work.iterdir() if is_there(self._work) else ()  # glob would hide an error
        return iter(sorted(file for file in files if file.match(f"{self._name}.*.jsonl")))


def _parse(line: bytes) -> tuple[str, Record]:
    name, *fields = json.loads(line)
    return name, Record(*fields)


def _line(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"
