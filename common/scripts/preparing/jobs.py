"""What a task asks of the engine, and how a change in a job's sources is noticed."""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import UnreadableSample
from ...formats.folders import is_file, open_file, stamp_of_files
from .records import Record


class Job(NamedTuple):
    name: str
    """Unique, and the same from run to run."""
    sources: tuple[Path | str, ...]
    recipe: str = ""
    """Whatever else decides its files."""


@dataclass(frozen=True)
class Work:
    unit: str
    """What a job stands for, such as "video". It also names their record in the folder."""
    jobs: Sequence[Job]
    make: Callable[[int, Path], Any] | None
    """Writes a job's files into an empty folder that stands for --out, and may return plain facts.
    It raises `UnreadableSample` for a bad source. With None, stale files are only removed."""
    suffixes: tuple[str, ...] = ()
    """Files with these endings are named if they have no source."""
    folder: str = ""
    """Where in --out to look for those."""
    find_older: Callable[[int], list[str]] = lambda index: []
    """A job's files, if they are whole although they have no record, as a release left them."""
    spares: Callable[[str], bool] = lambda name: False
    """Whether a recorded job that is not among `jobs` was merely not asked for."""
    is_derived: bool = False
    """Whether the jobs follow from other files in --out, and so from no --data in particular."""
    editable: tuple[str, ...] = ()
    """The endings of files that people edit, and that `before_removal` takes care of."""
    before_removal: Callable[[list[Record]], None] = lambda records: None
    pack: bool | None = None
    """Whether the files go into a few tars in `folder`. A folder that has them continues so."""
    in_threads: bool = False
    """Whether several jobs may be made at once. A network already uses every core."""
    source_of: Callable[[Record], str] | None = None
    """A record's path within --data, if its name does not show the folder."""


class Outcome(NamedTuple):
    records: dict[str, Record]
    """Only rank 0 has them."""
    problems: dict[int, str]
    """Why a job gave nothing, in their order. The next run tries it again."""
    blocked: list[str]
    """Files without a record that stand where a job would write others. They are named."""


def stamp_of(job: Job) -> str:
    return stamp_of_files(job.sources, job.recipe)


def digest_of(job: Job) -> str | None:
    """Empty if a source is missing, and None if it is there but cannot be read."""
    digest = hashlib.sha256(ascii(job.recipe).encode())
    try:
        for source in map(Path, job.sources):
            if not is_file(source):
                return ""
            with open_file(source) as file:
                while block := file.read(1 << 18):
                    digest.update(block)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except (OSError, UnreadableSample):
        return None
    return digest.hexdigest()[:20]


def files_in(draft: Path) -> list[Path]:
    """At any depth, sorted. `rglob` would take a folder that cannot be listed for an empty one."""
    entries = sorted(draft.iterdir())
    return [file for each in entries for file in (files_in(each) if each.is_dir() else [each])]


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 18):
            checksum = zlib.crc32(block, checksum)
    return checksum
