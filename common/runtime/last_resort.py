"""Ending a rank that is stuck in its first step after a signal, or that holds Python's lock."""

import contextlib
import faulthandler
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from .. import cluster
from ..workers import WorkerPool

_TICK = 0.5
_SECONDS_FOR_A_FIRST_STEP = 15
"""After a signal. No work is lost by ending it, so it does not get the scheduler's whole grace."""
_LEAST_SILENCE = 75
"""Seconds. Other ranks can name a silent one sooner, and save."""


class LastResort:
    def __init__(
        self,
        minutes: float,
        log: Path,
        doing: Callable[[], str],
        must_end: Callable[[], bool],
        report: Callable[[], None],
    ) -> None:
        """`must_end` says whether a signal has come during the first step, and `report` says so."""
        self._doing, self._must_end, self._closed = doing, must_end, threading.Event()
        self._report = report
        self._pipe = _start_sentinel(max(180 * minutes, _LEAST_SILENCE), log) if minutes else None
        self._thread = threading.Thread(target=self._watch, name="last resort", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(10)
        if self._pipe is not None:
            self._tell("")
            os.close(self._pipe)
            faulthandler.unregister(signal.SIGURG)

    def _tell(self, line: str) -> None:
        if self._pipe is not None:
            with contextlib.suppress(OSError):
                os.write(self._pipe, f"{line}\n".encode())

    def _watch(self) -> None:
        waited = 0.0
        while not self._closed.wait(_TICK):
            self._tell(self._doing())
            waited = waited + _TICK if self._must_end() else 0
            if waited >= _SECONDS_FOR_A_FIRST_STEP:
                try:
                    self._report()
                    if pool := WorkerPool.awaited:  # they ignore the signal
                        pool.kill("The run is ending.")
                finally:
                    os._exit(0 if cluster.has_launcher() else 75)


def _start_sentinel(seconds: float, log: Path) -> int:
    faulthandler.register(signal.SIGURG, 2)
    read, write = os.pipe()
    os.set_blocking(write, False)
    name = f"rank {cluster.launched_rank()} on {socket.gethostname()}"
    arguments = [os.getpid(), 2 * _TICK, seconds, name, log.absolute(), cluster.exit_message_file()]
    command = [sys.executable, "-I", "-S", Path(__file__).with_name("sentinel.py"), *arguments]
    subprocess.run(list(map(str, command)), stdin=read, stdout=subprocess.DEVNULL, check=False)
    os.close(read)
    return write
