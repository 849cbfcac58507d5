"""What a run and launch.sh tell each other, through files in a folder that the launcher names.

torchrun stands between them: it buries a failure's cause, its exit code says little, and SIGUSR1
kills it. Without the launcher, nothing here has any effect.
"""

import contextlib
import os
import socket
from pathlib import Path

from .ranks import launched_rank

VARIABLE = "VISION_RECIPES_LAUNCHER"


def is_present() -> bool:
    return bool(os.environ.get(VARIABLE))


def asks_to_stop() -> bool:
    """Only rank 0 looks, since it shares the launcher's machine and sees the file at once."""
    return is_present() and launched_rank() == 0 and _file("stop").exists()


def leave_last_words(message: str) -> bool:
    """Hand over the message to print last. False if there is no launcher to print it."""
    return _write("last_words", message)


def leave_status(status: str) -> None:
    _write("status", status)


def sign_in() -> None:
    """A rank that never signs out was killed, and the launcher names it."""
    _write(f"rank{launched_rank()}", f"rank {launched_rank()} on {socket.gethostname()}")


def sign_out() -> None:
    if is_present():
        with contextlib.suppress(OSError):
            _file(f"rank{launched_rank()}").unlink()


def _file(name: str) -> Path:
    return Path(os.environ[VARIABLE], name)


def _write(name: str, line: str) -> bool:
    if is_present():
        with contextlib.suppress(OSError):
            _file(name).write_text(line + "\n", encoding="utf-8", errors="backslashreplace")
            return True
    return False
