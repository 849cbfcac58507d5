"""Doing the jobs: under a lock, shared among the ranks, and until a signal comes."""

import contextlib
import filecmp
import functools
import itertools
import os
import shlex
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from tqdm import tqdm

from ... import cluster
from ...distributed import (
    barrier,
    gather_objects,
    is_main,
    object_from_main,
    rank,
    share_of,
    shared_store,
    world_size,
)
from ...errors import Interrupted, UnreadableSample, name_some, require
from ...files import locked_folder, writing
from ...formats.folders import holds_files, read_bytes
from ...formats.images import read_image
from ...formats.names import WORK
from ...logs import log, progress_bar
from ...results import write_result
from ...workers import thread_count
from .jobs import Job, Outcome, Work, checksum_of, digest_of, files_in, stamp_of
from .packs import Packs
from .plan import Plan
from .records import Record, SourceRecords

Item = TypeVar("Item")
Files = dict[str, int | None]
Made = tuple[str, str, Any]
"""The sources' stamp and digest, and the job's facts."""

LONG_WAIT = timedelta(days=2)  # the ranks meet only at the end, perhaps after hours
_READING_THREADS, _READ_AT_ONCE = 8, 256
_TRIAL = ".trial"  # not in WORK, which would mark a folder that is then left alone as unfinished
_queue_numbers = itertools.count()


class _InTheWay(Exception):
    pass


class Preparing:
    """Holds `out` for one prepare.py, and stops it on a signal. Every rank makes the same calls."""

    def __init__(self, out: Path, data: Path, remove_missing: bool = True) -> None:
        """Without `remove_missing`, it stops rather than remove what it cannot make again."""
        self.out, self.origin, self.remove_missing = out, str(data.resolve()), remove_missing
        self.bytes_written = 0
        """By this rank. The space that is still needed follows from it."""
        self._looked_at, self._moved = 0.0, set[str]()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._request = stack.enter_context(cluster.catch_stop_signals())
            if is_main():
                stack.enter_context(locked_folder(self.out, "prepare.py"))
            barrier()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._stack:
            if error and not isinstance(error, Interrupted):
                return
            stopped, warned = zip(*gather_objects((error, self._request.is_warning)), strict=True)
            if not any(stopped):
                for scratch in (WORK, _TRIAL) if is_main() else ():  # a kill may have left them
                    shutil.rmtree(self.out / scratch, ignore_errors=True)
                return
            if is_main():
                log.info(f"Interrupted. The same command continues the work in {self.out}.")
                cluster.send_status("interrupted")
                cluster.requeue(any(warned))
            barrier()
            raise Interrupted from None

    def update(self, work: Work) -> Outcome:
        on_disk = SourceRecords(self.out, work.unit.replace(" ", "-"))
        records = on_disk.read() if is_main() else {}
        # A source that has gone may be among the new ones, under another name.
        names = {job.name for job in work.jobs}
        has_gone = any(name not in names and not work.spares(name) for name in records)
        identities = self.identify(work.jobs, records, only_recorded=not has_gone)
        packs, plan = self._packs_for(work), None
        with self.until_all_are_done():
            if is_main():
                stored = packs.files() if packs else None
                can_make = None if self.remove_missing else functools.partial(self._can_make, work)
                plan = Plan(
                    self.out, self.origin, work, records, identities, stored, can_make, self._moved
                )
                self._moved |= plan.moved
                on_disk.write(records)
        todo = object_from_main(plan.todo if plan else [])

        problems, blocked = dict[int, str](), list[str]()
        with self.until_all_are_done():
            taken = (todo[position] for position in self.share(len(todo), work.unit))
            for index, own, draft, made in self._drafts(work, taken):
                try:
                    self._keep(work, index, own, draft, made(), on_disk, packs)
                except UnreadableSample as error:
                    problems[index] = str(error)
                except _InTheWay as file:
                    blocked.append(str(file))
        problems = dict(sorted(item for each in gather_objects(problems) for item in each.items()))
        blocked = [file for theirs in gather_objects(blocked) for file in theirs]
        with self.until_all_are_done():
            if plan:
                records = plan.conclude(on_disk.read())
                on_disk.write(records)
            if plan and packs:
                files = {file for record in records.values() for file in record.files.items()}
                packs.write(files, self.until_stopped)
            if plan:
                plan.refuse_stale(records, blocked)
        return Outcome(records, problems, blocked)

    def _can_make(self, work: Work, index: int) -> bool:
        """By trying, in a folder that is then thrown away."""
        assert work.make
        draft = self.out / _TRIAL
        try:
            with writing(draft):
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                work.make(index, draft)
        except UnreadableSample:
            return False
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return True

    def _packs_for(self, work: Work) -> Packs | None:
        packs = Packs(self.out, work.folder, work.unit.replace(" ", "-"))
        if work.pack is None:
            return None
        is_packed = object_from_main(is_main() and packs.exist())
        if work.pack and not is_packed and is_main() and packs.folder.is_dir():
            require(
                not holds_files(packs.folder, work.suffixes),
                f"--pack: {self.out} already holds single files. Choose another --out; or drop "
                f"--pack, and train from a tar: tar -cf data.tar {shlex.quote(str(self.out))}",
            )
        barrier()
        return packs if work.pack or is_packed else None

    def copy(self, unit: str, files: Mapping[str, Path]) -> None:
        """Keep copies of small files, each under its path in --out."""
        jobs = [Job(name, (source,)) for name, source in files.items()]

        def make(index: int, draft: Path) -> None:
            (target := draft / jobs[index].name).parent.mkdir(exist_ok=True)
            target.write_bytes(read_bytes(jobs[index].sources[0]))

        self.update(Work(unit, jobs, make))

    def identify(
        self, jobs: Sequence[Job], records: Mapping[str, Record], only_recorded: bool = False
    ) -> dict[int, tuple[str, str]]:
        """The stamp and digest of each job, given rank 0's records. Only rank 0 gets them."""
        stamps = self._map(stamp_of, jobs, range(len(jobs)), "Looking at the sources")
        found, unsure = {}, []
        for index, job in enumerate(jobs) if is_main() else ():
            if (record := records.get(job.name)) and record.stamp == stamps[index]:
                found[index] = record.stamp, record.digest
            elif record or not only_recorded:
                unsure.append(index)
        unsure = object_from_main(unsure)
        for index, digest in zip(
            unsure, self._map(digest_of, jobs, unsure, "Reading"), strict=True
        ):
            record = records.get(jobs[index].name)
            # A source that cannot be read just now must not cost its finished files.
            found[index] = (
                record[1:3] if record and digest is None else (stamps[index], digest or "")
            )
        return found

    def _map(
        self,
        function: Callable[[Job], Item],
        jobs: Sequence[Job],
        chosen: Sequence[int],
        doing: str,
    ) -> list[Item]:
        """Shared among the ranks, and among threads, which hide a network's latency."""
        mine, results = share_of(len(chosen)), list[Item]()
        bar = progress_bar(total=len(mine), desc=doing)
        with self.until_all_are_done(), ThreadPoolExecutor(_READING_THREADS) as threads, bar:
            size = max(1, min(_READ_AT_ONCE, len(mine) // 1000))

            def some(start: int) -> list[Item]:
                positions = self.until_stopped(range(start, min(start + size, mine.stop)))
                return [function(jobs[chosen[position]]) for position in positions]

            for part in threads.map(some, mine[::size]):
                results += part
                bar.update(len(part))
        return [result for theirs in gather_objects(results) for result in theirs]

    # Sharing and stopping

    def share(self, count: int, unit: str) -> Iterator[int]:
        """Positions in `range(count)`. Each goes to the first rank that is free, until a signal."""
        queue, numbers = f"preparing/{next(_queue_numbers)}", itertools.count(1)
        if count:
            (self.out / WORK).mkdir(exist_ok=True)
        estimate = _Estimate(self, count, unit)
        with progress_bar(total=count, unit=unit) as bar:
            while True:
                taken = shared_store().add(queue, 1) if world_size() > 1 else next(numbers)
                if taken > count:
                    return
                self.stop_if_asked()
                bar.update(taken - 1 - bar.n)
                estimate.tell(taken - 1)
                yield taken - 1

    def stop_if_asked(self) -> None:
        if time.monotonic() - self._looked_at > 0.2:
            self._looked_at = time.monotonic()
            heard = world_size() > 1 and shared_store().check(["preparing/stop"])
            if heard or cluster.launcher_asks_to_stop():
                self._request.received = True
        if self._request.received:
            if world_size() > 1:  # one rank's signal stops all
                shared_store().set("preparing/stop", "yes")
            raise Interrupted

    def until_stopped(self, items: Iterable[Item]) -> Iterator[Item]:
        """For a loop within a job that may take longer than a scheduler waits."""
        for item in items:
            self.stop_if_asked()
            yield item

    @contextlib.contextmanager
    def until_all_are_done(self) -> Iterator[None]:
        """The ranks leave the block together, and all are interrupted if one was."""
        is_done = False
        with contextlib.suppress(Interrupted):
            yield
            is_done = True
        if not all(gather_objects(is_done)):
            raise Interrupted

    # One job

    def _drafts(
        self, work: Work, taken: Iterator[tuple[int, Files]]
    ) -> Iterator[tuple[int, Files, Path, Callable[[], Made]]]:
        """Each job in turn, with its folder, and a call that returns once that is filled."""
        count = thread_count() if work.in_threads else 1
        folders = (self.out / WORK / f"draft{rank()}.{slot}" for slot in range(count + 1))
        jobs = ((*job, draft) for job, draft in zip(taken, itertools.cycle(folders)))
        if count == 1:
            yield from ((i, own, at, functools.partial(_make, work, i, at)) for i, own, at in jobs)
            return
        begun: deque[Any] = deque()
        with ThreadPoolExecutor(count) as threads:
            with contextlib.suppress(Interrupted):  # those that were begun are still kept
                for index, own, draft in jobs:
                    made = threads.submit(copy_context().run, _make, work, index, draft)
                    begun.append((index, own, draft, made.result))
                    if len(begun) > count:
                        yield begun.popleft()
            yield from begun
        self.stop_if_asked()

    def _keep(
        self,
        work: Work,
        index: int,
        own: Files,
        draft: Path,
        made: Made,
        on_disk: SourceRecords,
        packs: Packs | None,
    ) -> None:
        """`own` are the files of its earlier record, if that is current and some have gone."""
        job, (stamp, digest, facts), files = work.jobs[index], made, Files()
        origin = "" if work.is_derived else self.origin
        if packs:
            files, size = packs.add(draft)
            self.bytes_written += size
            on_disk.append(rank(), job.name, Record(origin, stamp, digest, files, facts))
            return
        for path in files_in(draft):
            name = path.relative_to(draft).as_posix()
            if not os.path.lexists(target := self.out / name):
                files[name] = checksum_of(path)
                self.bytes_written += path.stat().st_size
                continue
            if not (name in own or name.endswith(work.editable) or _are_alike(path, target)):
                raise _InTheWay(name)
            files[name] = own.get(name)
            path.unlink()
        # The record comes first: after a kill it has files missing, and no file lacks a record.
        on_disk.append(rank(), job.name, Record(origin, stamp, digest, files, facts))
        with writing(self.out):
            _move_into(draft, self.out)


def _make(work: Work, index: int, draft: Path) -> Made:
    assert work.make
    job = work.jobs[index]
    stamp, digest = stamp_of(job), digest_of(job) or ""  # first, so a later change is noticed
    with writing(draft):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
    return stamp, digest, work.make(index, draft)


def _are_alike(first: Path, second: Path) -> bool:
    """A PNG's bytes depend on the library that packed it."""
    if first.suffix == ".png":
        with contextlib.suppress(UnreadableSample):
            return np.array_equal(read_image(first), read_image(second))
    return filecmp.cmp(first, second, shallow=False)


def report_skipped(listing: Path, reasons: Sequence[str], unit: str, is_all: bool) -> None:
    """List why sources gave nothing, and fail if that `is_all` of them. Every rank must call it."""
    if is_main():
        write_result(listing, "".join(f"{why}\n" for why in reasons), is_report=True)
    some = name_some([why.rstrip(".") for why in reasons])
    require(not is_all, f"No {unit} could be used: {some}. {listing} names them all.")
    if reasons:
        log.warning(f"Skipped {len(reasons):,}, as {listing} lists: {some}.")


class _Estimate:
    """Logs the time and the space that are still needed, ever more rarely."""

    def __init__(self, preparing: Preparing, count: int, unit: str) -> None:
        self._preparing, self._count, self._unit = preparing, count, unit
        self._began, self._bytes_before = time.monotonic(), preparing.bytes_written
        self._mine, self._due = 0, 0.0

    def tell(self, done: int) -> None:
        """Before each of this rank's jobs."""
        seconds, mine, left = time.monotonic() - self._began, self._mine, self._count - done
        written = self._preparing.bytes_written - self._bytes_before
        self._mine += 1
        if not (written and seconds >= self._due and is_main()):
            return
        self._due = seconds + min(600, max(10, seconds))
        needed, free = written / mine * left, shutil.disk_usage(self._preparing.out).free
        space = [tqdm.format_sizeof(each, "B") for each in (needed, free)]
        log.info(
            f"{done:,} of {self._count:,} {self._unit}s. The rest needs about "
            f"{tqdm.format_interval(seconds / done * left)} and {space[0]}; {space[1]} are free."
        )
        if needed > free:
            log.warning(f"{self._preparing.out} will run out of space. Free some, or move it.")


def _move_into(draft: Path, folder: Path) -> None:
    """A new subfolder moves as one, so that a video's crops appear together."""
    for entry in list(draft.iterdir()):
        target = folder / entry.name
        if not entry.is_dir():
            shutil.move(entry, target)
            continue
        if not target.exists():
            with contextlib.suppress(OSError):  # another rank has just made it
                entry.rename(target)
                continue
        target.mkdir(exist_ok=True)
        _move_into(entry, target)
