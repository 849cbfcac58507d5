"""Noticing that a run hangs, and which rank or worker is the cause.

Each rank has a thread that tells the others, through their shared store, where its main thread is.
A rank that stops telling is frozen. If none advances, the one furthest behind is stuck.
A call that holds Python's lock silences that thread too, so it reports to sentinel.py in turn.
"""

import contextlib
import faulthandler
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from .. import cluster
from ..cluster import is_frozen, launched_world_size
from ..distributed import rank, shared_store, world_size
from ..errors import name_some
from ..workers import WorkerPool
from .reporter import Reporter

# A thread in these is compiling, or waits for a person in the debugger.
_UNTIMED_FILES = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py", "/bdb.py")
_SECONDS_TO_SAVE = 300
_LEAST_FOR_FIRST_STEP = 45
_LONGEST_C_CALL = 60
"""Seconds for which untimed work may hold Python's lock, and so silence a rank."""
_GRACE_OF_FIRST_STEP = 15
"""Seconds after a signal. Ending it loses no work, so it gets less than a scheduler allows."""
_LEAST_SILENCE = 75
"""Seconds. Other ranks can name a silent one sooner, and save."""


class _Status(NamedTuple):
    tick: int
    position: list[int]
    doing: str
    is_timed: bool
    awaits_worker: bool
    stack: str
    host: str
    process: tuple[str, int]
    """Its id, and the namespace in which that counts."""
    is_first_step: bool


class Watchdog:
    def __init__(
        self,
        minutes: float,
        reporter: Reporter,
        rescue: Callable[[], None],
        is_asked_to_stop: Callable[[], bool],
    ) -> None:
        """At a hang, one rank logs the stacks, calls `rescue`, and reports the cause."""
        self._usual_limit, self._period = 60 * minutes, min(5.0, 6 * minutes)
        """Seconds. The ranks hear from each other twice in a period."""
        self._tick_seconds = min(1.0, self._period) or 1.0
        self._reporter, self._rescue, self._is_asked_to_stop = reporter, rescue, is_asked_to_stop
        self._rank, self._ranks, self._main = rank(), world_size(), threading.get_ident()
        self.is_first_step = False
        """It starts the workers and searches for kernels, so it gets longer."""
        self._position, self.doing, self._is_timed = [0, 0], "starting", False
        self._closed, self._is_ending = threading.Event(), False
        self._mine = self._status(0, is_idle=False)
        self._seen: dict[int, _Status] = {}
        self._unchanged: dict[Any, tuple[Any, float]] = {}
        silence = max(3 * self._usual_limit, _LEAST_SILENCE)
        self._sentinel = _start_sentinel(silence, reporter.folder.log) if minutes else None
        self._threads = []
        if minutes and self._ranks > 1 and launched_world_size() > 1:
            self._store: Any = shared_store().clone()  # the main thread may be blocked in its own
            self._threads.append(_start(self._exchange))
        else:
            self._rank, self._ranks = 0, 1
        self._threads.append(_start(self._watch))

    def advance(self, step: int, doing: str, is_timed: bool = True) -> None:
        """Note progress. What is not timed, such as validating, may take any time."""
        self._position = [step, self._position[1] + 1 if step == self._position[0] else 0]
        self.doing, self._is_timed = doing, is_timed
        if self._is_ending:  # a late awakening must not change the weights that are being saved
            threading.Event().wait()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(10)
        if self._sentinel is not None:
            self._tell_sentinel("")
            os.close(self._sentinel)
            faulthandler.unregister(signal.SIGURG)

    def _tell_sentinel(self, doing: str) -> None:
        """A sign of life. An empty one sends it home."""
        if self._sentinel is not None:
            with contextlib.suppress(OSError):
                os.write(self._sentinel, f"{doing}\n".encode())

    def _status(self, tick: int, is_idle: bool) -> _Status:
        stack, is_timed = "", self._is_timed
        if is_idle:
            frames = sys._current_frames()
            del frames[threading.get_ident()]  # a cycle through this frame would keep their tensors
            stack = "".join(traceback.format_stack(frames.get(self._main)))
            running = [f for frame in frames.values() for f, _ in traceback.walk_stack(frame)]
            is_timed &= not any(f.f_code.co_filename.endswith(_UNTIMED_FILES) for f in running)
        return _Status(
            tick=tick,
            position=self._position,
            doing=self.doing,
            is_timed=is_timed,
            is_first_step=self.is_first_step,
            awaits_worker=bool(WorkerPool.awaited),
            stack=stack,
            host=socket.gethostname(),
            process=(_namespace(), os.getpid()),
        )

    @property
    def _limit(self) -> float:
        # A frozen rank's last word is old. If we are two steps on, its first step is over.
        recent = (each for each in self._seen.values() if each.position[0] + 2 > self._position[0])
        is_first = self.is_first_step or any(each.is_first_step for each in recent)
        return max(3 * self._usual_limit, _LEAST_FOR_FIRST_STEP) if is_first else self._usual_limit

    @property
    def _for(self) -> str:
        return f"for {self._limit / 60:g} minute(s)"

    def _exchange(self) -> None:
        """In a thread of its own, since the store's host may be what is frozen."""
        keys = [f"watchdog/{each}" for each in range(self._ranks)]
        with contextlib.suppress(RuntimeError):  # a lost store ends the main thread too
            while True:
                self._store.set(keys[self._rank], json.dumps(self._mine))
                if self._store.check(keys):
                    statuses = map(json.loads, self._store.multi_get(keys))
                    self._seen = {each: _Status(*status) for each, status in enumerate(statuses)}
                if self._closed.wait(self._period / 2):
                    break
            self._store.set(keys[self._rank], json.dumps(self._mine._replace(tick=-1)))

    def _watch(self) -> None:
        """Time is counted in ticks, so that a job that SLURM suspends does not hang."""
        tick = 0
        while not self._closed.wait(self._tick_seconds):
            tick += 1
            self._tell_sentinel(f"{self.doing}, after {self._position[0]:,} step(s)")
            is_asked = self.is_first_step and self._is_asked_to_stop()
            if self._seconds_as_is("signal", "asked" if is_asked else tick) >= _GRACE_OF_FIRST_STEP:
                self._abandon_first_step()
            if self._usual_limit:
                self._look_for_a_hang(tick)

    def _seconds_as_is(self, name: Any, value: Any) -> float:
        before, seconds = self._unchanged.get(name, (None, 0.0))
        self._unchanged[name] = value, seconds + self._tick_seconds if value == before else 0.0
        return self._unchanged[name][1]

    def _abandon_first_step(self) -> NoReturn:
        try:
            self._reporter.abandon_first_step()
            if pool := WorkerPool.awaited:  # they ignore the signal
                pool.kill("The run is ending.")
        finally:
            os._exit(0 if cluster.has_launcher() else 75)

    def _look_for_a_hang(self, tick: int) -> None:
        is_idle = self._seconds_as_is("me", self._position) >= self._period
        self._mine, pool = self._status(tick, is_idle), WorkerPool.awaited
        awaited = pool and (self._mine.is_timed or pool.frozen()) and (pool, pool.delivered)
        if self._seconds_as_is("pool", awaited or tick) >= self._limit and pool:
            self._end_workers(pool)

        ranks = {r: s for r, s in self._seen.items() if s.tick >= 0}
        silent = {r: self._seconds_as_is(r, status.tick) for r, status in ranks.items()}
        ranks[self._rank], silent[self._rank] = self._mine, 0
        all_timed = all(status.is_timed for status in ranks.values())
        positions = [status.position for status in ranks.values()]
        stalled = self._seconds_as_is("all", positions if all_timed else tick)
        # A rank that waits for a worker ends that itself, and then the run can save.
        spare = 3 * self._period + 10 * any(s.awaits_worker for s in ranks.values())
        frozen = [r for r in ranks if silent[r] >= self._patience(ranks[r])]
        if frozen or stalled >= self._limit + spare:
            self._end(ranks, frozen or [r for r in ranks if silent[r] >= self._limit / 2])

    def _patience(self, status: _Status) -> float:
        is_sure = status.is_timed or (self._is_here(status) and is_frozen(status.process[1]))
        return self._limit if is_sure else max(self._limit, _LONGEST_C_CALL)

    def _is_here(self, status: _Status) -> bool:
        return (status.host, status.process[0]) == (self._mine.host, self._mine.process[0])

    def _end_workers(self, pool: WorkerPool) -> None:
        """The loader then fails, and the run saves as after any fault of its data."""
        frozen = pool.frozen()
        worker = frozen[0] if frozen else pool.next_worker
        state = "does not answer" if frozen else "is still loading"
        stuck = f"Loader worker {worker} (pid {pool.pids[worker]}) of {self._name(self._mine)}"
        self._reporter.note(f"{stuck} {state}.\n{pool.stacks()}")
        pool.kill(
            f"{stuck} is stuck, and has given no batch {self._for}. Check the file system that "
            "holds the data; if a batch does take so long, raise --hang-minutes. The same command "
            "continues the run."
        )

    def _name(self, status: _Status, its_rank: int | None = None) -> str:
        return f"rank {self._rank if its_rank is None else its_rank} on {status.host}"

    def _end(self, ranks: dict[int, _Status], silent: list[int]) -> NoReturn:
        self._is_ending = True
        self._tell_sentinel("")  # saving may take longer than it waits
        if len(silent) == self._ranks - 1 > 1:  # what has gone is the store, beside rank 0
            silent = [0] if self._rank else silent
        answering = {each: status for each, status in ranks.items() if each not in silent}
        if self._rank == min(answering):
            self._ask_store(lambda store: store.add("failures", 1))
            self._reporter.note(_describe_stacks(answering))
            _start(self._rescue).join(_SECONDS_TO_SAVE)
            self._reporter.hang(self._verdict(ranks, silent))
            self._ask_store(lambda store: store.set("failure_reported", "yes"))
        else:
            deadline = time.monotonic() + _SECONDS_TO_SAVE + 60
            while time.monotonic() < deadline:
                if self._ask_store(lambda store: store.check(["failure_reported"])) is not False:
                    break
                time.sleep(0.2)
        # A frozen process ignores torchrun's SIGTERM, and would hold its GPU for 30 s more.
        for status in (ranks[each] for each in silent if self._is_here(ranks[each])):
            with contextlib.suppress(OSError):
                os.kill(status.process[1], signal.SIGKILL)
        os._exit(1)

    def _verdict(self, ranks: dict[int, _Status], silent: list[int]) -> str:
        last = min(status.position for status in ranks.values())
        stuck = silent or [each for each, status in ranks.items() if status.position == last]
        names = name_some([self._name(ranks[each], each) for each in sorted(stuck)])
        doing = f"{ranks[stuck[0]].doing}, after {ranks[stuck[0]].position[0]:,} step(s)"
        if silent:
            cause = f"{names} does not answer. It was {doing}. Check that node"
        elif len(stuck) == self._ranks > 1:
            cause = f"all ranks are {doing}. Check the network and the GPUs"
        else:
            cause = f"{names} is stuck, {doing}. If that does take so long, raise --hang-minutes"
        return (
            f"No progress {self._for}: {cause}. The log has the stacks. The same command "
            "continues the run."
        )

    def _ask_store(self, question: Callable[[Any], Any]) -> Any:
        """None if there is no store, or it does not answer."""
        answers: list[Any] = [None]

        def ask() -> None:
            with contextlib.suppress(RuntimeError):
                answers.append(question(self._store))

        if self._ranks > 1:
            _start(ask).join(5)
        return answers[-1]


def _describe_stacks(ranks: dict[int, _Status]) -> str:
    alike = defaultdict(list)
    for each, status in sorted(ranks.items()):
        alike[status.doing, status.stack].append(each)
    return "\n".join(
        f"Rank {name_some(those, 64)} is {doing}:\n{stack}"
        for (doing, stack), those in alike.items()
    )


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="watchdog", daemon=True)
    thread.start()
    return thread


def _namespace() -> str:
    with contextlib.suppress(OSError):
        return str(Path("/proc/self/ns/pid").readlink())
    return ""


def _start_sentinel(seconds: float, log: Path) -> int:
    faulthandler.register(signal.SIGURG, 2)
    read, write = os.pipe()
    os.set_blocking(write, False)
    name = f"rank {cluster.launched_rank()} on {socket.gethostname()}"
    arguments = [os.getpid(), seconds, name, log.absolute(), cluster.exit_message_file()]
    command = [sys.executable, "-I", "-S", Path(__file__).with_name("sentinel.py"), *arguments]
    subprocess.run(list(map(str, command)), stdin=read, stdout=subprocess.DEVNULL, check=False)
    os.close(read)
    return write
