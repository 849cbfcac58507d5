"""The log and progress bars. Only rank 0 writes them, to standard error and a run's `log.txt`."""

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .cluster import launched_rank

log = logging.getLogger("vision_recipes")
log.setLevel(logging.INFO)
log.addFilter(lambda record: launched_rank() == 0)
_for_later: list[str] = []
_were_disabled: list[bool] = []
_COUNTING = threading.Lock()
tqdm.monitor_interval = 0  # no background thread in a process that forks its workers


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.levelno >= logging.WARNING:
            record.message = f"warning: {record.message}"
        return super().formatMessage(record)


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), file=sys.stderr)
        except OSError:  # the terminal has gone, which must not stop a run from saving
            self.handleError(record)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        # On a full disk the run's next write fails too, with one clear message.
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


def log_to_console() -> None:
    if not any(isinstance(handler, _AboveProgressBar) for handler in log.handlers):
        handler = _AboveProgressBar()
        handler.setFormatter(_Formatter())
        log.addHandler(handler)


def log_to_file(path: Path) -> logging.Handler:
    """Append the log to a file, until the handler is given to `stop_logging_to`."""
    handler = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    while _for_later:
        log.info(_for_later.pop(0))
    return handler


@functools.lru_cache(maxsize=1000)
def warn_once(message: str) -> None:
    """For what is noticed again whenever the same file or folder is read."""
    log.warning(message)


def log_later(message: str) -> None:
    """Log once a file is open, for what is known before the run and belongs in its log."""
    _for_later.append(message)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Inside, nothing is printed: no message, and no progress bar. Threads may overlap in it."""
    with _COUNTING:
        _were_disabled.append(log.disabled)
        log.disabled = True
    try:
        yield
    finally:
        with _COUNTING:
            log.disabled = _were_disabled.pop()


def stop_logging_to(handler: logging.Handler) -> None:
    log.removeHandler(handler)
    with contextlib.suppress(OSError):
        handler.close()


def progress_bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar on rank 0, if it writes to a terminal. Log files get no control characters."""
    hidden = None if launched_rank() == 0 and not log.disabled else True
    settings: dict[str, Any] = {"disable": hidden, "leave": False, "dynamic_ncols": True}
    return tqdm(iterable=items, **settings | options)
