"""How a script ends: one clear message, whichever rank failed, and a non-zero exit on all."""

import atexit
import contextlib
import functools
import gc
import io
import os
import re
import select
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

from . import cluster
from .cluster import launched_world_size
from .errors import Hang, Interrupted, UserError
from .logs import log_to_console

_LOST_RANK = re.compile(r"Connection (closed|reset) by|Broken pipe|remote process exited", re.I)
# gloo tells the rank that has timed out the first, and those that wait for that rank the last.
_TIMED_OUT = re.compile(
    r"Timed out waiting \d+ms|wait timeout after|Socket Timeout|timeout caused pair closure", re.I
)
_NOT_REPEATABLE = re.compile(r"(.+?) does not have a deterministic implementation")
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid")


def run_script(main: Callable[[], object]) -> None:
    """Run `main` as the program. A user's mistake gets a message; a bug keeps its traceback."""
    log_to_console()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name is printed as the bytes it has
        sys.stdout.reconfigure(errors="surrogateescape")
    atexit.register(gc.freeze)  # or the exit would visit every object of torch's
    cluster.register_rank()
    try:
        try:
            main()
            sys.stdout.flush()
        finally:
            cluster.unregister_rank()
    except KeyboardInterrupt:
        _exit(130)
    except Interrupted:
        _exit(0 if cluster.has_launcher() else 75)  # launch.sh exits 75, without torchrun's report
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _nobody_reads():  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            _exit(141)
        if is_first_to_fail():
            if _explain(error) is None:
                traceback.print_exc()
            message = f"error: {describe_error(error)}"
            # Which rank was lost, and why, is for the launcher or that rank to say.
            if _lost_a_rank(error) or not cluster.send_exit_message(message):
                print(message, file=sys.stderr, flush=True)
            _ask_store(lambda store: store.set("failure_reported", "yes"))
        else:
            # torchrun ends all ranks once one has exited, so let the first one speak.
            _ask_store(lambda store: store.wait(["failure_reported"], timedelta(seconds=20)))
        _exit(1)


def _nobody_reads() -> bool:
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return bool(poll.poll(0))


def share_error(error: Exception | None) -> Exception | None:
    """This rank's error, or else one that stands for another's. Every rank must call it."""
    from .distributed import gather_objects

    if error:
        is_first_to_fail()  # so that it is the one to speak, with its traceback
    mine = (isinstance(error, Hang), describe_error(error)) if error else None
    shared = gather_objects(mine)
    theirs = [(Hang if hangs else UserError)(text) for hangs, text in filter(None, shared)]
    return error or next(iter(theirs), None)


def describe_error(error: BaseException) -> str:
    return _explain(error) or f"{type(error).__name__}: {error}"


def _explain(error: BaseException) -> str | None:
    """The message for a fault of the input or the machine; None for a bug."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError) or "DefaultCPUAllocator: can't allocate" in str(error):
        return "There is too little memory. Ask for more. The same command continues the work."
    if type(error).__name__ == "OutOfMemoryError":  # torch's, which this module does not import
        advice = " ".join(getattr(error, "__notes__", ["Lower --batch-size."]))
        return f"The GPU is full ({' '.join(str(error).split())[:200]}). {advice}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path and its permissions."
    if isinstance(error, RuntimeError) and (kernel := _NOT_REPEATABLE.search(str(error))):
        return (
            f"--deterministic cannot make {kernel[1]} repeatable on a GPU. Drop the flag, or use a "
            "network without that layer. To have all the rest repeatable, pass --anyway."
        )
    if has_timed_out(error):
        return (
            "The ranks have waited too long for each other: the job was suspended, or one rank "
            "was slow to save or validate. The same command continues the work. For more "
            "patience, raise --hang-minutes."
        )
    if _lost_a_rank(error):
        return "The connection to another rank was lost. The same command continues the work."
    if isinstance(error, RuntimeError) and _DEAD_WORKER.search(str(error)):
        return (
            f"A loader worker died: {str(error).strip().rstrip('.')}. If memory ran out, lower "
            "--workers or ask for more. The same command continues the work."
        )
    return None


def has_timed_out(error: BaseException) -> bool:
    is_collective = isinstance(error, RuntimeError) and launched_world_size() > 1
    return is_collective and bool(_TIMED_OUT.search(str(error)))


def _lost_a_rank(error: BaseException) -> bool:
    is_collective = isinstance(error, RuntimeError) and launched_world_size() > 1
    return is_collective and bool(_LOST_RANK.search(str(error)))


@functools.cache
def is_first_to_fail() -> bool:
    """True on exactly one failing rank. The others fail for the same cause, or because it did."""
    return _ask_store(lambda store: store.add("failures", 1)) in (1, None)


def _ask_store(question: Callable[[Any], Any]) -> Any:
    """Put a question to the ranks' shared store; None if there is none, or it has gone."""
    if launched_world_size() > 1:
        from .distributed import shared_store

        with contextlib.suppress(RuntimeError, ValueError, UserError):
            return question(shared_store())
    return None


def _exit(code: int) -> NoReturn:
    if launched_world_size() == 1:
        sys.exit(code)
    # An orderly shutdown of the process group would wait for ranks that never come.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
