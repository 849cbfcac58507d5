"""Kill a task's demo at random moments, start it again each time, and check that nothing changed.

python -m tests.clusters.kills TASK [--kills 20] [--ranks 2] [--seed 0]
"""

import contextlib
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import tyro

from tests.processes import (
    ROOT,
    command,
    family,
    is_alive,
    run_command,
    started,
    wait_for_step,
    wait_until,
)

from .runs import assert_same_run, short_run

MOMENTS = ("writing a checkpoint", "training", "starting", "training")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def freeze_in_a_write(process, folder):
    """Stop all processes while a checkpoint is half written."""
    pids = family(process.pid)

    def is_writing():
        return any(folder.glob("checkpoints/.*.partial"))

    def caught():
        if is_writing():
            send(pids, signal.SIGSTOP)
            time.sleep(0.05)  # a call to the system that has begun may still end
            if is_writing():
                return True
            send(pids, signal.SIGCONT)
        return False

    wait_until(caught, process, pause=0.0002)


def kill_once(arguments, out, moment, step, delay):
    def has_changed(name):
        return (out / name).exists() and (out / name).stat().st_mtime > began

    began = time.time()
    for litter in out.glob("checkpoints/.*.partial") if "writing" in moment else ():
        litter.unlink()  # it would pass for a write
    with started(arguments, env=ONE_THREAD) as process:
        wait_until(lambda: has_changed("log.txt"), process)  # before that, it only imports
        if moment != "starting":
            wait_until(lambda: has_changed("summary.json"), process)
            wait_for_step(process, out, step)
        if "writing" in moment:
            freeze_in_a_write(process, out)
        elif moment == "starting":  # a fast machine would finish the run within the delay
            until = time.time() + delay
            wait_until(lambda: time.time() > until or has_changed("summary.json"), process)
        else:
            time.sleep(0.05 * delay)
        pids = family(process.pid)
        send(pids, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL, process.stdout.read()
        wait_until(lambda: not any(map(is_alive, pids)))


def kill_repeatedly(task: str, /, kills: int = 20, ranks: int = 1, seed: int = 0) -> None:
    """SIGKILL a demo so many times. It must end with the bits of an undisturbed run."""
    rng, steps = random.Random(seed), 3 * kills + 20
    options = ["--checkpoint-every", 2, "--seed", seed]

    with tempfile.TemporaryDirectory() as scratch:
        undisturbed, out = Path(scratch, "undisturbed"), Path(scratch, "killed")

        def training(folder):
            flags = short_run(folder, steps, *options)
            return command(ROOT / task / "train.py", *flags, ranks=ranks if ranks > 1 else None)

        run_command(training(undisturbed), env=ONE_THREAD)
        for number, step in enumerate(sorted(rng.sample(range(1, 3 * kills + 1), kills))):
            moment = MOMENTS[number % len(MOMENTS)]
            kill_once(training(out), out, moment, step, rng.random())
            print(f"Kill {number + 1} of {kills}, while {moment}.", flush=True)
        run_command(training(out), env=ONE_THREAD)
        assert_same_run(out, undisturbed)
        assert "instead" not in (out / "log.txt").read_text()  # last.pt was never damaged
        assert not list(out.rglob(".*.partial"))
    print(f"{task}: after {kills} kills on {ranks} rank(s), the same bits, and each step once.")


if __name__ == "__main__":
    tyro.cli(kill_repeatedly)
