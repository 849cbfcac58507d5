"""What SLURM knows about this process, and asking it for another turn."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

from .errors import require


def job_name() -> str | None:
    """The job's id and array index, which a requeue keeps."""
    if job := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{job}_{os.environ.get('SLURM_ARRAY_TASK_ID', '0')}"
    return os.environ.get("SLURM_JOB_ID")


def has_gpus() -> bool:
    """Whether this job asked for GPUs, or was given some."""
    if not (job := job_name()):
        return False
    asked = ("GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "GPUS_ON_NODE")
    counts = {os.environ.get(f"SLURM_{name}", "0").rpartition(":")[2] for name in asked}
    if counts != {"0"} or "SLURM_JOB_GPUS" in os.environ:
        return True
    # Of --gres, salloc's shell on a login node has no variable.
    fields = {} if "SLURMD_NODENAME" in os.environ else _fields("job", job)
    return bool(re.search(r"\bgpu\b(?!:0)", fields.get("TresPerNode", "")))


def started_by_srun() -> bool:
    """Whether srun started this process as one of several, with no torchrun between.

    SLURM_NTASKS would not do: a batch script has it too, though it is one process.
    """
    variables, tasks = os.environ, os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    if int(tasks) == 1 or "TORCHELASTIC_RUN_ID" in variables or _is_in_a_terminal():
        return False
    # A user's script may have copied srun's numbers under torchrun's names.
    task = variables.get("SLURM_PROCID")
    return (variables.get("RANK", task), variables.get("WORLD_SIZE", tasks)) == (task, tasks)


def _is_in_a_terminal() -> bool:
    """Below `srun -n 4 --pty bash`, whose other tasks never run our script.

    An srun from that shell hands the variable down, but its tasks have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    with contextlib.suppress(OSError, KeyError):
        task = Path("/proc", os.environ["SLURM_TASK_PID"], "stat").read_text()
        return task.rpartition(")")[2].split()[4] != "0"
    return True


def task_variables() -> dict[str, str]:
    """srun's variables under torchrun's names."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    on_each_node = [tasks for tasks, nodes in groups for _ in range(int(nodes or 1))]
    return {
        "RANK": os.environ["SLURM_PROCID"],
        "WORLD_SIZE": os.environ["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": os.environ["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": on_each_node[int(os.environ["SLURM_NODEID"])],
    }


def rendezvous_url() -> str:
    """Where srun's tasks meet: on the step's first node, at a port that follows from the job."""
    if not (address := os.environ.get("MASTER_ADDR")):
        nodes = _scontrol("show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()
        address = _fields("node", nodes[0]).get("NodeAddr") if nodes else None
    require(address, "scontrol cannot name the first node here. Set MASTER_ADDR to its address.")
    number = int(os.environ["SLURM_JOB_ID"]) + 7919 * int(os.environ["SLURM_STEP_ID"])
    return f"tcp://{address}:{os.environ.get('MASTER_PORT', 15_000 + number % 15_000)}"


def requeue(warned: bool) -> bool:
    """Put a batch job that was warned or is being preempted back into the queue.

    One that no longer runs was cancelled, or is being requeued already.
    """
    if not (job := job_name()):  # an array's bare id would requeue all its jobs
        return False
    fields = _fields("job", job)
    preempted = fields.get("PreemptTime", "None") != "None"
    if (fields.get("JobState"), fields.get("BatchFlag")) == ("RUNNING", "1") and (
        warned or preempted
    ):
        return subprocess.run(["scontrol", "requeue", job]).returncode == 0
    return False


def _fields(kind: str, name: str) -> dict[str, str]:
    return dict(reversed(re.findall(r"(\w+)=(\S*)", _scontrol("show", kind, name))))


def _scontrol(*arguments: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, timeout=60)
        return done.stdout.strip()
    return ""
