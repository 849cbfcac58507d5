"""Comparing a folder with its jobs: what to keep, to remove and to make."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from ...errors import name_some, require
from ...formats.folders import exists, walk_files
from ...formats.source_records import WORK, Record
from ...logs import log
from .jobs import Job, Work, checksum_of


class Plan:
    """Rank 0's part of an update."""

    def __init__(
        self,
        out: Path,
        origin: str,
        work: Work,
        records: dict[str, Record],
        identities: Mapping[int, tuple[str, str]],
        packed: set[tuple[str, int | None]] | None = None,
    ) -> None:
        """It removes what is stale, from the folder and from `records`.

        `packed` are the files in the folder's packs, with their checksums, if it has packs.
        """
        self._out, self._work, self._is_packed = out, work, packed is not None
        self._origin = "" if work.is_derived else origin
        self._names = {job.name for job in work.jobs}
        self._counts, self._older = Counter[str](), dict[int, list[str]]()
        self._has_moved: set[str] = set()
        self.todo: list[tuple[int, dict[str, int | None]]] = []

        present, stale = self._present(), []
        has_older = bool(present.difference(*(record.files for record in records.values())))
        for index, job in enumerate(work.jobs):
            own: dict[str, int | None] = {}
            if not (record := records.get(job.name)):
                if has_older and (files := work.find_older(index)):
                    self._older[index] = files
                kind = "unchanged" if index in self._older else "new"
            elif record.digest != identities[index][1] or not record.digest:
                self._refuse_other_data(job, record)
                stale.append(job.name)
                kind = "changed"
            else:
                self._has_moved.add(record.origin)
                records[job.name] = record._replace(origin=self._origin, stamp=identities[index][0])
                if packed is None:
                    is_whole = all(n in present or (self._out / n).exists() for n in record.files)
                else:
                    is_whole = packed.issuperset(record.files.items())
                kind, own = "unchanged" if is_whole else "incomplete", record.files
            self._counts[kind] += 1
            self.todo += [(index, own)] * (kind != "unchanged" and work.make is not None)

        self._has_moved = {origin for origin in self._has_moved if not exists(Path(origin))}
        for name, record in records.items():
            records[name] = (
                record._replace(origin=self._origin) if self._is_ours(record) else record
            )
        gone = [n for n, record in records.items() if self._is_unasked(n) and self._is_ours(record)]
        self._remove([*stale, *gone], records)
        self._counts["removed"] = len(gone)
        if work.make and (work.suffixes or self.todo or gone):
            kinds = ("new", "changed", "incomplete", "removed", "unchanged")
            counts = ", ".join(f"{self._counts[k]:,} {k}" for k in kinds if self._counts[k])
            log.info(f"{work.unit.capitalize()}s: {counts or 'none'}.")

    def conclude(self, records: dict[str, Record], blocked: list[str]) -> dict[str, Record]:
        """Remove what another --data has made of the same sources, and name what is left."""
        ours = {record.digest for record in records.values() if self._is_ours(record)}
        others = {name: record for name, record in records.items() if not self._is_ours(record)}
        if again := [n for n, r in others.items() if r.digest in ours and self._is_unasked(n)]:
            log.info(f"Removed {name_some(again)}, whose sources now have other names.")
            self._remove(again, records)
        for origin, count in Counter(records[n].origin for n in others if n in records).items():
            log.info(f"{count:,} {self._work.unit}(s) from {origin} stay in {self._out}.")

        claimed = (*self._older.values(), *(record.files for record in records.values()))
        stale = sorted(self._present().difference(*claimed).union(blocked))
        stale += [files[0] for index, files in self._older.items() if self._is_older(index)]
        if stale:
            log.warning(
                f"{len(stale):,} file(s) in {self._out} look stale, since their source is gone or "
                f"has changed: {name_some(stale, 20)}. prepare.py has no record of writing them, "
                "so they stay. Remove them and run this again, or choose another --out."
            )
        return records

    def _is_ours(self, record: Record) -> bool:
        return record.origin == self._origin or record.origin in self._has_moved

    def _is_unasked(self, name: str) -> bool:
        return name not in self._names and not self._work.spares(name)

    def _is_older(self, index: int) -> bool:
        made = (self._out / self._older[index][0]).stat().st_mtime_ns
        sources = map(Path, self._work.jobs[index].sources)
        return any(not path.exists() or path.stat().st_mtime_ns > made for path in sources)

    def _refuse_other_data(self, job: Job, record: Record) -> None:
        require(
            record.origin == self._origin or not exists(Path(record.origin)),
            f"{self._out} holds {job.name} as it was made from {record.origin}, and {self._origin} "
            "has another of that name. Choose another --out.",
        )

    def _present(self) -> set[str]:
        work, folder = self._work, self._out / self._work.folder
        is_listed = work.suffixes and folder.is_dir() and not self._is_packed
        names = walk_files(folder, work.suffixes) if is_listed else ()
        return {f"{work.folder}/{name}" if work.folder else name for name in names}

    def _remove(self, names: list[str], records: dict[str, Record]) -> None:
        """A file that has been changed since is no longer ours, and stays."""
        if names:
            (self._out / WORK).mkdir(exist_ok=True)
            self._work.before_removal([records[name] for name in names])
        for name in names:
            for file, checksum in records.pop(name).files.items():
                path = self._out / file
                if checksum is None or not path.resolve().is_relative_to(self._out.resolve()):
                    continue
                if path.is_file() and (
                    file.endswith(self._work.editable) or checksum_of(path) == checksum
                ):
                    path.unlink()
                with contextlib.suppress(OSError):  # up to the first folder that is not empty
                    for folder in Path(file).parents[:-1]:
                        (self._out / folder).rmdir()
