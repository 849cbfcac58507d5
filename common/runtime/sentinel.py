"""A process beside a rank, for when a call holds Python's lock and so silences its watchdog.

It runs as a script of its own, and imports nothing of ours. Each line on its input is a sign of
life, and says what the rank is doing.
"""

import contextlib
import os
import select
import signal
import sys
import time
from pathlib import Path


def watch(pid: int, limit: float, name: str, log: str, exit_message: str) -> None:
    """Time is counted second by second, and not while the rank is suspended."""
    silent, doing = 0.0, "starting"
    while silent < limit:
        if select.select([0], [], [], 1)[0]:
            silent, doing = 0.0, os.read(0, 1 << 16).decode().removesuffix("\n").rpartition("\n")[2]
            if not doing:
                return
            continue
        os.kill(pid, 0)
        silent += 0 if _is_suspended(pid) else 1
    os.kill(pid, signal.SIGURG)  # faulthandler prints the stacks
    time.sleep(1)
    message = (
        f"error: No progress for {limit / 60:g} minute(s): {name} is stuck in a call that holds "
        f"Python's lock. It was {doing}. If that does take so long, raise --hang-minutes. The "
        "same command continues the run.\n"
    )
    for file in filter(None, (log, exit_message)):
        with contextlib.suppress(OSError), Path(file).open("a", encoding="utf-8") as opened:
            opened.write(message)
    if not exit_message:
        os.write(2, message.encode())
    os.kill(pid, signal.SIGKILL)


def _is_suspended(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"Tt"
    return False


if __name__ == "__main__" and not os.fork():  # as nobody's child, it needs no waiting for
    for number in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, number), signal.SIG_IGN)
    with contextlib.suppress(OSError):  # the rank has ended
        watch(int(sys.argv[1]), float(sys.argv[2]), *sys.argv[3:])
