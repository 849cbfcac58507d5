"""No job idles: not in its first step, not under Python's lock, not after a suspension."""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest

from common.config import load_config
from common.distributed import rank
from common.run import Run
from common.runtime.watchdog import Watchdog
from common.script import run_script
from tests.processes import checkpoint, command, our_errors, run, started, summary, wait_until

from . import toy

SCRIPT = ("-m", "tests.common.test_idling")


def test_a_worker_that_is_stuck_in_the_first_step_is_named(tmp_path):
    flags = ["--out", tmp_path, "--workers", 1, "--hang-minutes", 0.01]
    (error,) = our_errors(run(*SCRIPT, "stuck loading", *flags, succeeds=False, timeout=120))
    assert "Loader worker 0" in error and "is stuck" in error


@pytest.mark.parametrize(("steps_ahead", "seconds"), [(0, 180), (1, 180), (2, 60)])
def test_a_rank_last_heard_in_its_first_step_gets_longer_only_while_it_may_be_there(
    steps_ahead, seconds
):
    watchdog = Watchdog(1, mock.Mock(**{"folder.log": Path(os.devnull)}), print, bool)
    watchdog.close()
    watchdog._seen = {1: watchdog._mine._replace(position=[7, 0], is_first_step=True)}
    watchdog.advance(7 + steps_ahead, "in a forward pass")
    assert watchdog._limit == seconds


@pytest.mark.parametrize("workers", [0, 1])
def test_sigterm_ends_a_first_step_that_is_stuck(workers, tmp_path):
    flags = ["--out", tmp_path, "--workers", workers, "--hang-minutes", 0]
    output = run(*SCRIPT, "stuck and signalled", *flags, succeeds=False, timeout=120)
    assert "Interrupted within its first step" in output and "Traceback" not in output
    assert summary(tmp_path)["status"] == "interrupted"


def test_a_call_that_holds_pythons_lock_is_named(tmp_path):
    flags = ["--out", tmp_path, "--hang-minutes", 0.01]
    output = run(*SCRIPT, "locked", *flags, succeeds=False, timeout=120)
    (error,) = our_errors(output)
    assert f"rank 0 on {os.uname().nodename} is stuck in a call that holds" in error
    assert "in hold_the_lock" in output and error in (tmp_path / "log.txt").read_text()


@pytest.mark.guard
def test_a_suspension_is_no_hang(tmp_path):
    flags = ["--out", tmp_path, "--hang-minutes", 0.05, "--epochs", 10**6, "--log-every", 1]
    with started(command(*SCRIPT, "healthy", *flags, "--checkpoint-every", 10**6)) as process:
        wait_until((tmp_path / "metrics.jsonl").exists, process)
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(12)
        os.kill(process.pid, signal.SIGCONT)
        process.terminate()
        output, _ = process.communicate(timeout=60)
    assert (process.returncode, our_errors(output)) == (0, [])


def test_a_collective_that_times_out_gives_one_message_and_a_requeue(tmp_path):
    output = run(*SCRIPT, "slow", "--out", tmp_path, ranks=3, succeeds=False, timeout=120)
    (error,) = our_errors(output)
    assert "waited too long" in error and "Traceback" not in output
    assert output.count("The job is requeued.") == 1


def test_sigusr2_saves_and_stops(tmp_path):
    run(*SCRIPT, "warned", "--out", tmp_path, "--workers", 1)
    assert (summary(tmp_path)["status"], checkpoint(tmp_path)["step"]) == ("interrupted", 3)


def test_a_long_tmpdir_works(tmp_path, monkeypatch):
    (scratch := tmp_path / ("x" * 100)).mkdir()
    flags = ["--out", tmp_path / "run", "--workers", 1, "--hang-minutes", 0.01]
    with started(command(*SCRIPT, "healthy", *flags), env={"TMPDIR": str(scratch)}) as process:
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output


def hold_the_lock():
    ctypes.PyDLL(None).sleep(1000)
    ctypes.PyDLL(None).sleep(1000)  # the signal that asks for the stacks ends the first


def main(fault):
    main_process, update = os.getpid(), Run.update

    def stuck(self, draw):
        if "signalled" in fault:
            os.kill(main_process, signal.SIGTERM)
        time.sleep(1000)

    def updated(self, optimizer):
        update(self, optimizer)
        if self.step == 2 and fault == "locked":
            hold_the_lock()
        if self.step == 2 and fault == "warned":
            os.kill(main_process, signal.SIGUSR2)
        if self.step == 2 and fault == "slow" and rank() == 1:
            time.sleep(12)

    Run.update = updated
    toy.Points.load = stuck if "stuck" in fault else toy.Points.load
    if fault == "slow":
        os.environ["SLURM_JOB_ID"] = "7"
        mock.patch("common.cluster.requeue", lambda warned: print("The job is requeued.")).start()
        mock.patch("common.cluster.has_gpus", return_value=False).start()
        mock.patch("common.run.timedelta", return_value=timedelta(seconds=8)).start()
    mock.patch(
        "common.runtime.watchdog._LEAST_FOR_FIRST_STEP", 5 + 60 * (fault == "healthy")
    ).start()
    mock.patch("common.runtime.watchdog._LEAST_SILENCE", 4).start()
    mock.patch("common.runtime.watchdog._GRACE_OF_FIRST_STEP", 1).start()
    toy.train(load_config(toy.Config, args=sys.argv[2:]))


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1]))
