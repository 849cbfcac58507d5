"""launch.sh, and what a process makes of srun's variables."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import sys

import pytest
import torch

from common import cluster, distributed
from common.errors import UserError
from common.runtime.requirements import unmet
from tests.processes import (
    ROOT,
    TASKS,
    checkpoint,
    our_errors,
    run_command,
    started,
    summary,
    wait_for_step,
)

HERE = {"PYTHON": sys.executable}


@pytest.mark.slow
def test_our_message_is_printed_once_and_last(tmp_path):
    arguments = [ROOT / "launch.sh", TASKS[0], "--epoch", "1"]
    output = run_command(arguments, succeeds=False, cwd=tmp_path, env=HERE | {"NPROC": "2"})
    message = "error: Unknown option --epoch. Did you mean --epochs?"
    assert our_errors(output) == output.splitlines()[-1:] == [message]


def test_the_tasks_are_listed_for_an_unknown_one():
    output = run_command([ROOT / "launch.sh", "faces"], succeeds=False)
    assert output == f"error: faces is not a task folder. Choose from: {' '.join(TASKS)}\n"


def test_a_dry_run_prints_the_command_and_does_nothing(tmp_path):
    arguments = [ROOT / "launch.sh", "face", "--dry-run", "--data", "my faces"]
    words = shlex.split(run_command(arguments, cwd=tmp_path, env=HERE | {"NPROC": "3"}))
    assert words[:4] == [sys.executable, "-P", "-m", "torch.distributed.run"]
    assert words[-6:] == [
        "--nproc-per-node",
        "3",
        "--",
        f"{ROOT}/face/train.py",
        "--data",
        "my faces",
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.guard
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGTERM"])
def test_a_signal_to_the_launcher_saves_the_run(name, tmp_path):
    (tmp_path / "train.py").write_text(
        "import runpy\nrunpy.run_module('tests.common.toy', run_name='__main__', alter_sys=True)"
    )
    flags = ["--out", tmp_path / "run", "--epochs", 10**6, "--checkpoint-every", 10**6]
    with started(
        [ROOT / "launch.sh", tmp_path, *flags], env=HERE | {"PYTHONPATH": ROOT}
    ) as process:
        wait_for_step(process, tmp_path / "run", 1)
        process.send_signal(getattr(signal, name))
        output, _ = process.communicate(timeout=60)
    assert (process.returncode, summary(tmp_path / "run")["status"]) == (75, "interrupted"), output
    assert output.splitlines()[-1].startswith(
        f"Interrupted at step {checkpoint(tmp_path / 'run')['step']} "
    )


def write_programs(folder, **scripts):
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_any_makers_gpus_get_a_process_each(tmp_path):
    env = write_programs(tmp_path, torch_with_4="[[ $* != *device_count* ]] || echo 4")
    env |= {"PYTHON": "torch_with_4", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    assert "--nproc-per-node 4 " in run_command([ROOT / "launch.sh", "face", "--dry-run"], env=env)


@pytest.mark.parametrize(
    ("asked", "gpus"),
    [("cpu=8,gres/gpu=1", 8), ("gres/gpu:a100=2,cpu=4", 16), ("gres:gpu:2", 16), ("cpu=8", None)],
)
def test_gpus_per_task_is_read_as_newer_slurms_export_it(asked, gpus):
    job = {"SLURM_JOB_ID": "7", "SLURM_TASKS_PER_NODE": "8", "SLURM_TRES_PER_TASK": asked}
    output = run_command([ROOT / "launch.sh", "face", "--dry-run"], env=HERE | job)
    assert re.findall(r"--gpus-per-node (\d+)", output) == [str(gpus)] * bool(gpus)


ABORTING = """import os, pathlib
from common import cluster
cluster.register_rank()
cluster.send_checkpoint_path(pathlib.Path("run/last.pt"))
os.abort()
"""


def test_an_abort_as_nccls_is_named_and_requeued_while_the_run_gets_further(tmp_path):
    (tmp_path / "train.py").write_text(ABORTING)
    env = write_programs(
        tmp_path,
        srun=f"ulimit -c 0; PYTHONPATH={ROOT} exec {sys.executable} train.py",
        scontrol='[[ $1 != show ]] || printf "JobState=RUNNING\\nBatchFlag=2\\n"',
    )

    def is_requeued():
        job = HERE | env | {"SLURM_JOB_ID": "7", "TZ": "UTC"}
        output = run_command([ROOT / "launch.sh", "."], succeeds=False, cwd=tmp_path, env=job)
        (error,) = our_errors(output)
        assert "NCCL" in error and "memory" not in error
        return "Requeuing job 7" in output

    assert [is_requeued() for _ in range(3)] == [True, True, False]
    (tmp_path / "run/last.pt").touch()
    assert is_requeued()

    shutil.copy(ROOT / "tests/formats/v1/aborts-1", tmp_path / "run/.aborts-1")
    os.utime(tmp_path / "run/last.pt", (1_798_891_200, 1_798_891_200))  # its two aborts' time
    assert not is_requeued()


def test_unmet_requirements_are_seen(tmp_path):
    (tmp_path / "a.txt").write_text("# note\nnumpy>=1\nnumpy>=999\nopencv-python\n")
    (tmp_path / "b.txt").write_text("-r a.txt\nno-such-package\n")
    assert unmet(tmp_path / "b.txt") == ["numpy>=999", "no-such-package"]


def test_another_build_serves_if_it_is_new_enough(tmp_path, monkeypatch):
    for name, version in (("onnxruntime_gpu", "900.0"), ("opencv_contrib_python", "900.0")):
        (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    wanted = [f"{n}>={v}" for v in (900, 901) for n in ("onnxruntime", "opencv-python-headless")]
    (tmp_path / "a.txt").write_text("\n".join(wanted))
    assert unmet(tmp_path / "a.txt") == wanted[2:]


SLOW_PYTHON = """#!/bin/sh
case "$*" in
*requirements.py*) [ "$0" != ./python ] && [ -e installed ] ;;
"-m venv"*) mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/pip" ;;
"-m pip"*) echo once >> installs; sleep 1; touch installed ;;
"-m torch"*) [ -e installed ] ;;
esac
"""


def test_jobs_that_start_together_install_once(tmp_path):
    shutil.copy(ROOT / "launch.sh", tmp_path)
    (tmp_path / "train.py").touch()
    (tmp_path / "python").write_text(SLOW_PYTHON)
    (tmp_path / "python").chmod(0o755)
    with contextlib.ExitStack() as stack:
        env = {"PYTHON": "./python", "NPROC": "1"}
        jobs = [stack.enter_context(started(["./launch.sh", "."], tmp_path, env)) for _ in range(4)]
        assert [job.wait(60) for job in jobs] == [0] * 4
    assert (tmp_path / "installs").read_text() == "once\n"


BATCH_SCRIPT = {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = {
    **{"SLURM_PROCID": "7", "SLURM_LOCALID": "1", "SLURM_NODEID": "2"},
    **{"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "3(x2),2"},
}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "6", "LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "3"}


@pytest.mark.parametrize(
    ("variables", "place", "with_one_gpu"),
    [
        (BATCH_SCRIPT, (0, 1, 0, 1), 0),
        (SRUN, (7, 8, 1, 2), 0),
        (SRUN | TORCHRUN, (5, 6, 2, 3), None),
    ],
)
def test_a_process_finds_its_rank_and_its_gpu(monkeypatch, variables, place, with_one_gpu):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    questions = (
        cluster.launched_rank,
        cluster.launched_world_size,
        cluster.local_rank,
        cluster.local_world_size,
    )
    assert tuple(ask() for ask in questions) == place

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert distributed.pick_device("auto").index == place[2]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    if with_one_gpu is None:
        with pytest.raises(UserError, match="--nproc_per_node=1"):
            distributed.pick_device("auto")
    else:
        assert distributed.pick_device("auto").index == with_one_gpu
