"""Jobs on a real, private SLURM of two nodes."""

import os
import re
import shlex
import shutil
import sys

import numpy as np
import pytest

from common.formats.videos import write_video
from tests.processes import (
    ROOT,
    TASKS,
    checkpoint,
    logged_step,
    run,
    run_command,
    started,
    summary,
    wait_until,
)

from .conftest import STEPS
from .runs import assert_same_run, short_run

pytestmark = pytest.mark.slow
LAUNCH, TASK = ROOT / "launch.sh", "htr"


class Cluster:
    def __init__(self, holder, folder):
        self.inside, self.folder = ["nsenter", "--net", "--target", holder.pid], folder
        self.variables = {"SLURM_CONF": f"{folder}/slurm.conf", "PYTHON": sys.executable}
        # The bits depend on it, and torchrun sets it only where a node has several ranks.
        self.variables["OMP_NUM_THREADS"] = "1"

    def __call__(self, *arguments):
        return run_command([*self.inside, *arguments], cwd=self.folder, env=self.variables).strip()

    def submit(self, *arguments):
        return self("sbatch", "--parsable", "--nodes", 2, *arguments)

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self("scontrol", "show", "job", job))[1]

    def output(self, job):
        return (self.folder / f"slurm-{job}.out").read_text()

    def outcome(self, job):
        """Its final state and its number of restarts, once it has left the queue."""
        wait_until(lambda: not self("squeue", "--noheader"), timeout=900, pause=1)
        return self.field(job, "JobState"), int(self.field(job, "Restarts"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if os.geteuid():
        pytest.skip("a private SLURM needs root")
    if not shutil.which("slurmctld"):
        if not shutil.which("apt-get"):
            pytest.skip("needs SLURM and munge, and there is no apt-get to install them")
        with started(["apt-get", "install", "--yes", "slurm-wlm", "munge", "iproute2"]) as apt:
            if (said := apt.communicate()[0]) and apt.returncode:
                pytest.skip(f"cannot install SLURM: {said.splitlines()[-1]}")
    folder = tmp_path_factory.mktemp("slurm")
    script = ROOT / "tests/clusters/private_slurm.sh"
    with started([script, folder, "sh", "-c", "echo ready; exec sleep infinity"]) as holder:
        try:
            said = holder.stdout.readline()
            if said.startswith("unshare:"):
                pytest.skip(f"cannot make a private network: {said}")
            assert said == "ready\n", said
            yield Cluster(holder, folder)
        finally:
            holder.kill()


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster("scancel", "--user", "root")
    wait_until(lambda: not cluster("squeue", "--noheader"), pause=1)


def wait_for_progress(out, beyond=0):
    wait_until(lambda: logged_step(out) >= beyond + 3, pause=0.05)


def saved_interruptions(out):
    return list(map(int, re.findall(r"Interrupted at step (\d+)", (out / "log.txt").read_text())))


def resumptions(out):
    return list(
        map(int, re.findall(r"Resuming .* after step (\d+)", (out / "log.txt").read_text()))
    )


@pytest.mark.parametrize("task", TASKS)
def test_a_job_requeued_in_mid_epoch_ends_with_the_same_bits(task, slurm, undisturbed):
    expected = undisturbed(task)
    flags = short_run("default", STEPS)[:-2]
    job = slurm.submit(LAUNCH, task, *flags)
    out = slurm.folder / f"runs/{task}/cfg-{job}"
    wait_for_progress(out)
    slurm("scancel", "--batch", "--signal", "USR1", job)
    assert slurm.outcome(job) == ("COMPLETED", 1), slurm.output(job)
    (step,) = saved_interruptions(out)
    assert resumptions(out) == [step]
    assert step % int(re.search(r"(\d+) in each epoch", slurm.output(job))[1])
    assert "2 rank(s)" in slurm.output(job)
    assert_same_run(out, expected)
    assert not list(slurm.folder.glob(".launch-*"))


def test_every_event_saves_and_only_a_cancelled_job_stays_away(slurm, tmp_path):
    out = tmp_path / "run"
    flags = short_run(out, 10**5, "--checkpoint-every", 10**5)
    job = slurm.submit("--partition", "grace", LAUNCH, TASK, *flags)

    def preempt():
        slurm.submit("--partition", "high", "--exclusive", "--wrap", "true")

    def requeue_into_a_partition_without_grace():
        slurm("scontrol", "requeuehold", job)
        wait_until(lambda: slurm.field(job, "JobState") == "PENDING", pause=0.5)
        slurm("scontrol", "update", f"JobId={job}", "Partition=low")
        slurm("scontrol", "release", job)

    events = [
        lambda: slurm("scancel", "--batch", "--signal", "USR1", job),
        preempt,
        requeue_into_a_partition_without_grace,
        preempt,
        lambda: slurm("scontrol", "requeue", job),
        lambda: slurm("scancel", job),
    ]
    for count, event in enumerate(events, 1):
        wait_for_progress(out, max(saved_interruptions(out)) if count > 1 else 0)
        event()
        wait_until(lambda count=count: len(saved_interruptions(out)) == count, timeout=90)
    assert slurm.outcome(job) == ("CANCELLED", len(events) - 1), slurm.output(job)
    *resumed, last = saved_interruptions(out)
    assert (resumptions(out), checkpoint(out)["step"]) == (resumed, last)
    assert slurm.output(job).count("Requeuing job") == 2  # the warning, and the grace time

    job = slurm.submit(LAUNCH, TASK, *flags, "--max-steps", last + 3)
    assert slurm.outcome(job) == ("COMPLETED", 0)
    straight = short_run(tmp_path / "straight", 10**5, "--max-steps", last + 3)
    run(f"{TASK}/train.py", *straight, ranks=2)
    assert_same_run(out, tmp_path / "straight")


def test_a_job_outlives_a_real_time_limit(slurm, tmp_path):
    flags = short_run(tmp_path, 10**5, "--checkpoint-every", 10**5)
    job = slurm.submit("--time", 3, LAUNCH, TASK, *flags)  # the warning is due after a minute
    wait_for_progress(tmp_path, -2)
    (step,) = wait_until(lambda: resumptions(tmp_path), pause=0.5)
    assert saved_interruptions(tmp_path) == [step]
    assert slurm.field(job, "Restarts") == "1"


def test_bare_srun_joins_its_tasks_and_requeues_itself(slurm, undisturbed, tmp_path):
    expected = undisturbed(TASK)
    srun = ["srun", sys.executable, ROOT / TASK / "train.py", *short_run(tmp_path, STEPS)]
    job = slurm.submit("--ntasks", 2, "--open-mode", "append", "--wrap", shlex.join(map(str, srun)))
    wait_for_progress(tmp_path)
    slurm("scancel", "--signal", "USR1", job)
    assert slurm.outcome(job) == ("COMPLETED", 1), slurm.output(job)
    assert resumptions(tmp_path) == saved_interruptions(tmp_path) != []
    assert_same_run(tmp_path, expected)


def test_a_failed_job_prints_its_cause_last_and_is_not_requeued(slurm):
    job = slurm.submit(LAUNCH, TASK, "--data", "nowhere")
    assert slurm.outcome(job) == ("FAILED", 0)
    assert slurm.output(job).splitlines()[-1].startswith("error: No file or folder nowhere")


def test_each_index_of_an_array_has_its_own_folder_and_requeue(slurm):
    flags = shlex.join(map(str, short_run("default", STEPS)[:-2]))
    script = f'exec {LAUNCH} {TASK} {flags} --seed "$SLURM_ARRAY_TASK_ID"'
    job = slurm.submit("--nodes", 1, "--array", "3,4", "--wrap", script)
    first, last = (slurm.folder / f"runs/{TASK}/cfg-{job}_{index}" for index in (3, 4))
    wait_for_progress(last)
    slurm("scancel", "--batch", "--signal", "USR1", f"{job}_4")  # it has the array's own id
    assert slurm.outcome(f"{job}_4") == ("COMPLETED", 1)
    assert slurm.outcome(f"{job}_3") == ("COMPLETED", 0)
    assert [checkpoint(out)["config"]["seed"] for out in (first, last)] == [3, 4]
    assert [summary(out)["status"] for out in (first, last)] == ["finished"] * 2


REPORTING_PYTHON = """#!/bin/bash
case "$*" in
*device_count*) tr , '\\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c . ;;
*torch.distributed.run*) echo "node $PET_NODE_RANK starts $PET_NPROC_PER_NODE" ;;
esac
"""


@pytest.fixture
def with_gpus(tmp_path):
    """Variables under which the nodes seem to have a driver, and torchrun only reports."""
    for name, text in (("python", REPORTING_PYTHON), ("nvidia-smi", "#!/bin/sh\n")):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    return ["env", f"PYTHON={tmp_path}/python", f"PATH={tmp_path}:{os.environ['PATH']}"]


@pytest.mark.parametrize("start", ["sbatch", "salloc"])
@pytest.mark.parametrize(
    ("request_", "processes"),
    [
        ("--nodes 2 --gpus-per-node 2 --cpus-per-gpu 1", [2, 2]),
        ("--nodes 2 --ntasks-per-node 2 --gpus-per-task 1", [2, 2]),
        ("--nodes 2 --gpus-per-node 2 --ntasks-per-gpu 1", [2, 2]),
        ("--nodes 2 --gpus 3", [2, 1]),
        ("--nodes 1 --gres gpu:2", [2]),
        ("--ntasks 3 --gpus-per-task 1", []),
    ],
)
def test_every_gpu_of_a_job_gets_a_process(slurm, with_gpus, tmp_path, start, request_, processes):
    output = tmp_path / "output"
    waiting = f"--wait --output {output}" if start == "sbatch" else ""
    line = f"{start} {waiting} {request_} {LAUNCH} {TASK} >>{output} 2>&1; cat {output}"
    said = slurm(*with_gpus, "sh", "-c", line)
    expected = [f"node {node} starts {count}" for node, count in enumerate(processes)]
    assert sorted(re.findall(r"node \d starts \d", said)) == expected, said
    assert processes or "Add --ntasks-per-node" in said


def test_a_shell_from_srun_pty_trains_alone_and_can_start_tasks(slurm, tmp_path):
    def flags(name):
        return shlex.join(map(str, short_run(tmp_path / name, 2)))

    train = f"{sys.executable} {ROOT / TASK}/train.py"
    (script := tmp_path / "typed.sh").write_text(
        "[ -t 0 ] || exit 0\n"  # as the other tasks' shells do, which have no input
        f"{train} {flags('bare')}; {LAUNCH} {TASK} {flags('launched')}\n"
        f"srun --overlap --ntasks 2 {train} {flags('tasks')}"
    )
    said = slurm("script", "-qec", f"srun --ntasks 4 --pty bash {script}", "/dev/null")
    assert re.findall(r"(\d) rank\(s\)", said) == ["1", "1", "2"], said
    assert {summary(tmp_path / n)["status"] for n in ("bare", "launched", "tasks")} == {"finished"}


def test_the_doctor_examines_every_node_and_leaves_no_run(slurm):
    job = slurm.submit(LAUNCH, "doctor", TASK)
    assert slurm.outcome(job) == ("COMPLETED", 0), slurm.output(job)
    assert re.search(r"rank 1 .*all-reduce .*whole run .*Advice:", slurm.output(job), re.S)
    assert not list(slurm.folder.glob(f"runs/*/*-{job}"))


def test_a_hung_job_is_requeued_but_not_for_ever(slurm, tmp_path):
    script = "from tests.common.test_errors_and_hangs import *"
    script += "; run_script(lambda: train(load_config(Config)))"
    (tmp_path / "train.py").write_text(f"import sys; sys.path[0] = {str(ROOT)!r}\n{script}")
    flags = ["--fault", "rank stops", "--checkpoint-every", 4, "--hang-minutes", 0.1]
    job = slurm.submit(LAUNCH, tmp_path, "--out", tmp_path / "run", *flags)
    assert slurm.outcome(job) == ("FAILED", 2), slurm.output(job)
    # These steps are so quick that rank 1 may last have been heard in its first, which gets longer.
    said = r"error: No progress for 0\.(?:1|75) minute\(s\): rank 1 on"
    assert len(re.findall(said, slurm.output(job))) == 3
    assert "hung 3 times with no new checkpoint" in slurm.output(job)


def test_a_warned_preparation_is_requeued_and_finished(slurm, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(50, 32, 32, 3), dtype=np.uint8)
    for number in range(6):
        write_video(tmp_path / f"raw/{number}.mp4", np.tile(frames, (60, 1, 1, 1)))
    flags = ["--data", tmp_path / "raw", "--out", tmp_path / "out", "--short-side", 32]
    job = slurm.submit(LAUNCH, "prepare", "video_ssl", *flags)
    wait_until((tmp_path / "out/videos/0.mp4").exists)
    slurm("scancel", "--batch", "--signal", "USR1", job)
    assert slurm.outcome(job) == ("COMPLETED", 1), slurm.output(job)
    assert "Interrupted. The same command continues" in slurm.output(job)
    assert len(list(tmp_path.glob("out/videos*/*.mp4"))) == 12
