"""What SLURM knows about this process, and asking it for another turn."""

import contextlib
import os
import re
import subprocess

from .errors import require


def job_name() -> str | None:
    """The job's id and array index, which a requeue keeps."""
    if job := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{job}_{os.environ.get('SLURM_ARRAY_TASK_ID', '0')}"
    return os.environ.get("SLURM_JOB_ID")


def started_by_srun() -> bool:
    """Whether srun started this process as one of several, with no torchrun between.

    SLURM_NTASKS would not do: a batch script has it too, though it is one process.
    """
    return "RANK" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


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
