"""Comparing a folder with its jobs: what to keep, to remove and to make."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from ...doubts import doubt
from ...errors import name_some, require
from ...formats.folders import all_files, exists
from ...formats.names import WORK
from ...logs import log
from .jobs import Job, Work, checksum_of
from .records import Record


def require_few_lost(out: Path, unit: str, lost: Collection[str], known: Collection[str]) -> None:
    """A disk that is not mounted looks like sources that were deleted."""
    require(
        not _is_much(lost, known),
        f"The sources of {len(lost):,} of the {len(known):,} {unit}s in {out} are missing or "
        f"unreadable: {name_some(sorted(lost), 3)}. Nothing was removed. Check --data and its "
        "disk; or if they are gone for good, pass --remove-missing.",
    )


def _is_much(lost: Collection[str], known: Collection[str]) -> bool:
    """Over a fifth, or all of a folder. One is never much, and two only if they are most."""
    gone, whole = (Counter(up for name in each for up in _above(name)) for each in (lost, known))
    is_folder = any(count == whole[folder] > 1 for folder, count in gone.items())
    return is_folder or len(lost) > max(1, min(2, len(known) / 2), len(known) / 5)


def _above(name: str) -> Iterator[str]:
    return itertools.accumulate(f"{part}/" for part in name.split("/")[:-1])


def advice_if_gone(origin: str) -> str:
    return "" if exists(Path(origin)) else " To replace that data set, pass --remove-missing."


def _holding(records: Mapping[str, Record], digests: Collection[str]) -> set[str]:
    """The origins of which most sources are among these."""
    votes = Counter[str]()
    for record in records.values():
        votes[record.origin] += 1 if record.digest in digests else -1
    return {origin for origin, lead in votes.items() if lead > 0}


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
        can_make: Callable[[int], bool] | None = None,
        moved: Collection[str] = (),
    ) -> None:
        """It removes what is stale, from the folder and from `records`.

        `packed` are the files in the folder's packs, with their checksums, if it has packs. With
        `can_make`, which tries a job, it refuses to remove much that it could not make again.
        `moved` are the earlier places of this data that other work has recognised.
        """
        self._out, self._work, self._is_packed = out, work, packed is not None
        self._origin = "" if work.is_derived else origin
        self._names = {job.name for job in work.jobs}
        self._counts, self._older = Counter[str](), dict[int, list[str]]()
        digests = {digest for _, digest in identities.values()} - {""}
        # One shared source does not make two data sets one.
        same = (
            _holding(records, digests)
            if can_make
            else {r.origin for r in records.values() if r.digest in digests}
        )
        same.update(moved)
        self.moved = {origin for origin in same if not exists(Path(origin))}
        self._is_careful = can_make is not None
        self.todo: list[tuple[int, dict[str, int | None]]] = []

        present, stale = self._present(), dict[str, int]()
        has_older = bool(present.difference(*(record.files for record in records.values())))
        for index, job in enumerate(work.jobs):
            own: dict[str, int | None] = {}
            if not (record := records.get(job.name)):
                if has_older and (files := work.find_older(index)):
                    self._older[index] = files
                kind = "unchanged" if index in self._older else "new"
            elif record.digest != identities[index][1] or not record.digest:
                self._refuse_other_data(job, record)
                stale[job.name] = index
                kind = "changed"
            else:
                origin = self._origin if record.origin in same else record.origin
                records[job.name] = record._replace(origin=origin, stamp=identities[index][0])
                if packed is None:
                    is_whole = all(n in present or (self._out / n).exists() for n in record.files)
                else:
                    is_whole = packed.issuperset(record.files.items())
                kind, own = "unchanged" if is_whole else "incomplete", record.files
            self._counts[kind] += 1
            if kind != "unchanged" and work.make:
                self.todo.append((index, own))

        for name, record in records.items():
            records[name] = (
                record._replace(origin=self._origin) if self._is_ours(record) else record
            )
        gone = [n for n, record in records.items() if self._is_unasked(n) and self._is_ours(record)]
        is_made_of_files = not work.jobs or any(job.sources for job in work.jobs)
        if can_make and work.make and is_made_of_files and not work.is_derived:
            lost = [name for name in gone if records[name].digest not in digests]
            absent = [name for name, index in stale.items() if not identities[index][1]]
            renamed = set(gone).difference(lost)
            known = {name: record for name, record in records.items() if name not in renamed}
            self._refuse_losing(known, lost, absent, stale, can_make)
        self._remove([*stale, *gone], records)
        self._counts["removed"] = len(gone)
        if work.make and (work.suffixes or self.todo or gone):
            kinds = ("new", "changed", "incomplete", "removed", "unchanged")
            counts = ", ".join(f"{self._counts[k]:,} {k}" for k in kinds if self._counts[k])
            log.info(f"{work.unit.capitalize()}s: {counts or 'none'}.")

    def conclude(self, records: dict[str, Record]) -> dict[str, Record]:
        """Remove what another --data has made of the same sources."""
        ours = {record.digest for record in records.values() if self._is_ours(record)}
        others = {name: record for name, record in records.items() if not self._is_ours(record)}
        same = _holding(others, ours) if self._is_careful else {r.origin for r in others.values()}
        twice = (name for name, r in others.items() if r.digest in ours and r.origin in same)
        if again := list(filter(self._is_unasked, twice)):
            log.info(f"Removed {name_some(again)}, whose sources now have other names.")
            self._remove(again, records)
        for origin, count in Counter(records[n].origin for n in others if n in records).items():
            log.info(f"{count:,} {self._work.unit}(s) from {origin} stay in {self._out}.")
        return records

    def refuse_stale(self, records: dict[str, Record], blocked: list[str]) -> None:
        claimed = (*self._older.values(), *(record.files for record in records.values()))
        stale = sorted(self._present().difference(*claimed).union(blocked))
        stale += [files[0] for index, files in self._older.items() if self._is_older(index)]
        if stale:
            (self._out / WORK).mkdir(exist_ok=True)  # so that training refuses the folder too
            doubt(
                f"{len(stale):,} file(s) in {self._out} look stale, since their source is gone or "
                f"has changed: {name_some(stale, 20)}. prepare.py has no record of writing them, "
                "so they stay. Remove them and run this again, or choose another --out."
            )

    def _refuse_losing(
        self,
        records: Mapping[str, Record],
        gone: list[str],
        absent: list[str],
        changed: Mapping[str, int],
        can_make: Callable[[int], bool],
    ) -> None:
        """Changed sources count if they cannot be read, which trying a few of them shows."""

        def places(names: Iterable[str]) -> list[str]:
            source_of = self._work.source_of
            return [source_of(records[name]) if source_of else name for name in names]

        known = places(name for name, record in records.items() if self._is_ours(record))
        if _is_much(places([*gone, *changed]), known):
            tried = list(changed.values())[:: max(1, len(changed) // 3)]
            are_unreadable = 2 * sum(map(can_make, tried)) < len(tried)
            lost = places([*gone, *(changed if are_unreadable else absent)])
            require_few_lost(self._out, self._work.unit, lost, known)

    def _is_ours(self, record: Record) -> bool:
        return record.origin == self._origin or record.origin in self.moved

    def _is_unasked(self, name: str) -> bool:
        return name not in self._names and not self._work.spares(name)

    def _is_older(self, index: int) -> bool:
        made = (self._out / self._older[index][0]).stat().st_mtime_ns
        sources = map(Path, self._work.jobs[index].sources)
        return any(not path.exists() or path.stat().st_mtime_ns > made for path in sources)

    def _refuse_other_data(self, job: Job, record: Record) -> None:
        require(
            self._is_ours(record) or not (self._is_careful or exists(Path(record.origin))),
            f"{self._out} holds {job.name} as it was made from {record.origin}, and {self._origin} "
            "has another of that name. Choose another --out." + advice_if_gone(record.origin),
        )

    def _present(self) -> set[str]:
        work, folder = self._work, self._out / self._work.folder
        is_listed = work.suffixes and folder.is_dir() and not self._is_packed
        names = (
            (n for n in all_files(folder) if n.lower().endswith(work.suffixes)) if is_listed else ()
        )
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
