"""How a script ends: one clear message, whichever rank failed, and a non-zero exit on all."""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

from .errors import UserError
from .logs import log_to_console
from .ranks import launched_world_size

# launch.sh names a file here, and prints what it holds after torchrun's own report.
LAST_WORDS_VARIABLE = "VISION_RECIPES_LAST_WORDS"


def run_script(main: Callable[[], object]) -> None:
    """Run `main` as the program. A user's mistake gets a message; a bug keeps its traceback."""
    log_to_console()
    try:
        main()
    except KeyboardInterrupt:
        _exit(130)
    except Exception as error:
        if is_first_to_fail():
            if not is_users_to_fix(error):
                traceback.print_exc()
            message = f"error: {describe_error(error)}"
            if not leave_last_words(message):
                print(message, file=sys.stderr, flush=True)
            _ask_store(lambda store: store.set("failure_reported", "yes"))
        else:
            # torchrun ends all ranks once one has exited, so let the first one speak.
            _ask_store(lambda store: store.wait(["failure_reported"], timedelta(seconds=20)))
        _exit(1)


def is_users_to_fix(error: BaseException) -> bool:
    return isinstance(error, UserError) or (isinstance(error, OSError) and bool(error.filename))


def describe_error(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path and its permissions."
    return f"{type(error).__name__}: {error}"


def leave_last_words(message: str) -> bool:
    """Hand a message to the launcher. False if there is no launcher to print it."""
    if not (path := os.environ.get(LAST_WORDS_VARIABLE)):
        return False
    try:
        Path(path).write_text(message + "\n", encoding="utf-8")
    except OSError:
        return False
    return True


@functools.cache
def is_first_to_fail() -> bool:
    """True on exactly one failing rank. The others fail for the same cause, or because it did."""
    return _ask_store(lambda store: store.add("failures", 1)) in (1, None)


def _ask_store(question: Callable[[Any], Any]) -> Any:
    """Put a question to the ranks' shared store; None if there is none, or it has gone."""
    if launched_world_size() > 1:
        from .distributed import shared_store

        with contextlib.suppress(RuntimeError, ValueError):
            return question(shared_store())
    return None


def _exit(code: int) -> NoReturn:
    if launched_world_size() == 1:
        sys.exit(code)
    # An orderly shutdown of the process group would wait for ranks that never come.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
