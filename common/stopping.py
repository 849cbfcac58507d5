"""Signals that ask a run to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass

STOP_SIGNALS = tuple(
    getattr(signal, name)
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1")
    if hasattr(signal, name)
)


@dataclass
class StopRequest:
    received: bool = False
    is_warning: bool = False
    """The signal was SIGUSR1, which a scheduler sends some time before a job's limit."""


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[StopRequest]:
    """Note the stop signals instead of dying of them. A second Ctrl-C does not wait."""
    request = StopRequest()

    def note(number: int, _: object) -> None:
        request.received = True
        request.is_warning |= number == signal.SIGUSR1
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                # nohup asks for SIGHUP to be ignored.
                if (number.name, signal.getsignal(number)) != ("SIGHUP", signal.SIG_IGN):
                    handlers.callback(signal.signal, number, signal.signal(number, note))
        yield request
