"""Every task, with a process killed, a disk that fills, and neighbours on the same machine."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.processes import (
    ROOT,
    TASKS,
    checkpoint,
    children,
    command,
    family,
    is_alive,
    logged_step,
    our_errors,
    run,
    run_command,
    started,
    summary,
    wait_for_step,
    wait_until,
)

from .conftest import STEPS
from .kills import kill_repeatedly
from .runs import assert_same_run, short_run

every_task = pytest.mark.parametrize("task", TASKS)
ON_TWO = {"PYTHON": sys.executable, "NPROC": "2"}


@pytest.mark.slow
@every_task
def test_kills_at_random_moments_change_no_bit(task, kills=20):
    kill_repeatedly(task, kills)


def rank_process(torchrun, rank):
    def environment(pid):
        return Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")

    return next(pid for pid in children(torchrun) if b"RANK=%d" % rank in environment(pid))


def last_line_after_all_ended(launcher, pids):
    output, _ = launcher.communicate(timeout=60)
    wait_until(lambda: not any(map(is_alive, pids)), timeout=10)
    assert launcher.returncode == 1, output
    return output.splitlines()[-1]


@pytest.mark.slow
@every_task
def test_after_a_dead_rank_or_worker_all_end_with_the_cause_and_torchrun_recovers(
    task, undisturbed, tmp_path
):
    flags = short_run(tmp_path, STEPS, "--workers", 1)
    with started([ROOT / "launch.sh", task, *flags], env=ON_TWO) as launcher:
        wait_for_step(launcher, tmp_path, 12)
        pids, victim = family(launcher.pid), TASKS.index(task) % 2
        os.kill(rank_process(children(launcher.pid)[-1], victim), signal.SIGKILL)
        cause = last_line_after_all_ended(launcher, pids)
    assert cause.startswith(f"error: Killed without a word: rank {victim} on")
    assert f"rank {1 - victim}" not in cause

    reached = logged_step(tmp_path)
    with started([ROOT / "launch.sh", task, *flags], env=ON_TWO) as launcher:
        wait_for_step(launcher, tmp_path, reached + 2)
        pids = family(launcher.pid)
        (worker,) = children(rank_process(children(launcher.pid)[-1], victim))
        os.kill(worker, signal.SIGKILL)
        cause = last_line_after_all_ended(launcher, pids)
    assert cause.startswith("error: A loader worker died")
    assert f"error: {summary(tmp_path)['error']}" == cause

    reached = logged_step(tmp_path)
    with started(command("--max-restarts=1", f"{task}/train.py", *flags, ranks=2)) as torchrun:
        wait_for_step(torchrun, tmp_path, reached + 2)
        os.kill(rank_process(torchrun.pid, 1 - victim), signal.SIGKILL)
        output, _ = torchrun.communicate(timeout=300)
    assert (torchrun.returncode, output.count("Resuming from")) == (0, 2), output
    assert_same_run(tmp_path, undisturbed(task))


@pytest.mark.slow
@every_task
def test_one_rank_that_lacks_the_data_ends_all_with_the_cause(task, undisturbed, tmp_path):
    (tmp_path / "mounted").symlink_to(checkpoint(undisturbed(task))["config"]["data"])
    (tmp_path / "other_node").mkdir()
    python = tmp_path / "python"
    script = f'touch rank$RANK\n[ $RANK = 0 ] || cd other_node\nexec {sys.executable} "$@"'
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    arguments = [ROOT / "launch.sh", task, *short_run(tmp_path / "run", 5, "--data", "mounted")]
    with started(arguments, tmp_path, ON_TWO | {"PYTHON_EXEC": str(python)}) as launcher:
        wait_until(lambda: len(list(tmp_path.glob("rank?"))) == 2, launcher)
        cause = last_line_after_all_ended(launcher, family(launcher.pid))
    assert cause.startswith("error: No file or folder mounted")


@pytest.fixture
def small_disk(tmp_path):
    """A file system of its own, which only the commands behind the prefix can see."""
    (disk := tmp_path / "disk").mkdir()
    script = f"mount -t tmpfs -o size=64m disk {disk} && echo mounted && exec sleep infinity"
    with started(["unshare", "--map-root-user", "--mount", "sh", "-c", script]) as holder:
        if holder.stdout.readline() != "mounted\n":
            pytest.skip("needs permission to mount a file system in a private namespace")
        inside = ["nsenter", "--user", "--mount", "--preserve-credentials", "--target", holder.pid]
        yield disk, Path(f"/proc/{holder.pid}/root{disk}"), inside


@pytest.mark.slow
@every_task
def test_a_full_or_read_only_disk_is_named_and_the_checkpoint_stays(task, small_disk):
    disk, from_outside, inside = small_disk
    training = [*inside, *command(ROOT / task / "train.py", *short_run(disk, 10**5))]
    with started(training) as process:
        wait_for_step(process, from_outside, 13)
        filling = ["dd", "if=/dev/zero", f"of={from_outside}/filler", "bs=4k"]
        while process.poll() is None:  # also whatever the run frees
            subprocess.run([*filling, "oflag=append", "conv=notrunc"], capture_output=True)
        output = process.stdout.read()
    outputs = {"No space left": [output, run_command(training, succeeds=False)]}
    run_command([*inside, "mount", "-o", "remount,ro", disk])
    outputs["Read-only file system"] = [run_command(training, succeeds=False)]
    for cause, its_outputs in outputs.items():
        for output in its_outputs:
            assert "Traceback" not in output
            assert output.splitlines()[-1].startswith(f"error: Cannot write {disk}")
            assert cause in output.splitlines()[-1]
    assert checkpoint(from_outside)["step"] >= 10
    assert not list(from_outside.rglob(".*.partial"))


@pytest.mark.slow
@every_task
def test_two_runs_share_a_machine_but_not_a_folder(task, tmp_path):
    with started(
        [ROOT / "launch.sh", task, *short_run(tmp_path / "a", 10**5)], env=ON_TWO
    ) as first:
        wait_for_step(first, tmp_path / "a", 1)
        ranks = children(children(first.pid)[-1])
        for rank in ranks:  # they keep their port and their lock, and leave us the cores
            os.kill(rank, signal.SIGSTOP)
        try:
            run_command([ROOT / "launch.sh", task, *short_run(tmp_path / "b", 2)], env=ON_TWO)
            output = run(f"{task}/train.py", *short_run(tmp_path / "a", 10**5), succeeds=False)
        finally:
            for rank in ranks:
                os.kill(rank, signal.SIGCONT)
        assert "Another run is using" in our_errors(output)[0]
        first.send_signal(signal.SIGUSR1)
        first.communicate(timeout=60)
    assert (first.returncode, summary(tmp_path / "a")["status"]) == (75, "interrupted")
    assert summary(tmp_path / "b")["status"] == "finished"


@pytest.mark.slow
@every_task
def test_a_stopped_worker_or_rank_is_named_in_time_and_changes_no_bit(task, undisturbed, tmp_path):
    flags, limit = short_run(tmp_path, STEPS, "--workers", 1, "--hang-minutes", 0.2), 12
    victim = TASKS.index(task) % 2
    for culprit, name in (
        (lambda pid: children(pid)[0], "Loader worker 0"),
        (int, "does not answer"),
    ):
        reached = logged_step(tmp_path)
        with started([ROOT / "launch.sh", task, *flags], env=ON_TWO) as launcher:
            wait_for_step(launcher, tmp_path, reached + 3)
            pids = family(launcher.pid)
            os.kill(culprit(rank_process(children(launcher.pid)[-1], victim)), signal.SIGSTOP)
            stopped_at = time.monotonic()
            cause = last_line_after_all_ended(launcher, pids)
        assert time.monotonic() - stopped_at < limit + 25  # torchrun alone would wait 30 s more
        assert name in cause and f"rank {victim} on" in cause
        assert checkpoint(tmp_path)["step"] >= (reached or 3)
    run(f"{task}/train.py", *flags, ranks=2)
    assert_same_run(tmp_path, undisturbed(task))
