"""What surrounds a process: its rank, its SLURM job, signals and launch.sh."""

import contextlib
import faulthandler
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .errors import require

DeviceName = Literal["auto", "cpu", "cuda"]
_CGROUP = Path("/sys/fs/cgroup")


def _variable(name: str, default: int) -> int:
    variables = task_variables() if started_by_srun() else os.environ
    return int(variables.get(name, default))


def launched_rank() -> int:
    return _variable("RANK", 0)


def launched_world_size() -> int:
    return _variable("WORLD_SIZE", 1)


def local_rank() -> int:
    return _variable("LOCAL_RANK", 0)


def local_world_size() -> int:
    return _variable("LOCAL_WORLD_SIZE", 1)


def may_see_only_its_own_gpu() -> bool:
    """srun or a user's script may give each process its own GPU, as device 0. torchrun does not."""
    return started_by_srun() or "LOCAL_WORLD_SIZE" not in os.environ


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(cores or 1, _cpu_quota())
    # Without cgroups, a job sees the node's other cores too.
    of_job = int(os.environ.get("SLURM_CPUS_ON_NODE", cores))
    if not started_by_srun():
        return max(1, min(cores, of_job) // local_world_size())
    if given := os.environ.get("SLURM_CPUS_PER_TASK"):
        return int(given)
    return max(1, min(cores, of_job // local_world_size()))  # srun may bind a task to its share


def _cpu_quota() -> int:
    """The cores' worth of time that a container may use, however many cores it sees."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no limit is "max", or -1
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            if quota > 0:
                return -(-quota // period)
    return sys.maxsize


def is_frozen(pid: int) -> bool:
    """Whether a process on this machine is stopped, or waits for a disk beyond signals' reach."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"TtD"
    return False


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


def gpus_of_job() -> int:
    """On all its nodes, whether this process sees them or not. 0 outside a job."""
    if not (job := job_name()):
        return 0
    fields = _fields("job", job)
    if held := re.search(r"gres/gpu=(\d+)", fields.get("AllocTRES", fields.get("TRES", ""))):
        return int(held[1])
    return int(os.environ.get("SLURM_GPUS_ON_NODE", 0))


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


def requeue(warned: bool) -> None:
    """Put a batch job that was warned or is being preempted back into the queue.

    Under launch.sh, that does so by the status that it was sent, once all ranks have ended.
    """
    if (job := job_name()) and not has_launcher():  # an array's bare id would requeue all its jobs
        script = Path(__file__).with_name("runtime") / "requeue.sh"
        subprocess.run(["bash", script, job, "" if warned else "if-preempted"])


def _fields(kind: str, name: str) -> dict[str, str]:
    return dict(reversed(re.findall(r"(\w+)=(\S*)", _scontrol("show", kind, name))))


def _scontrol(*arguments: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, timeout=60)
        return done.stdout.strip()
    return ""


STOP_SIGNALS = tuple(
    getattr(signal, name)
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
)


@dataclass
class StopRequest:
    received: bool = False
    is_warning: bool = False
    """The signal was SIGUSR1 or SIGUSR2, which a scheduler sends some time before a job's limit."""


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[StopRequest]:
    """Note the stop signals instead of dying of them. A second Ctrl-C does not wait."""
    request = StopRequest()

    def note(number: int, _: object) -> None:
        request.received = True
        request.is_warning |= number in (signal.SIGUSR1, signal.SIGUSR2)
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                # nohup asks for SIGHUP to be ignored.
                if (number.name, signal.getsignal(number)) != ("SIGHUP", signal.SIG_IGN):
                    handlers.callback(signal.signal, number, signal.signal(number, note))
        yield request


# A run and launch.sh talk through files, in the folder that this variable names. torchrun stands
# between them: it buries a failure's cause, its exit code says little, and SIGUSR1 kills it.
LAUNCHER_VARIABLE = "VISION_RECIPES_LAUNCHER"


def has_launcher() -> bool:
    return bool(os.environ.get(LAUNCHER_VARIABLE))


def launcher_asks_to_stop() -> bool:
    return has_launcher() and _file("stop").exists()


def send_exit_message(message: str) -> bool:
    """Hand over the message to print last. False if there is no launcher to print it."""
    return _write("last_words", message)  # a requeued job still runs its first launch.sh


def exit_message_file() -> str:
    """For another process to hand that message over. Empty if there is no launcher."""
    return str(_file("last_words")) if has_launcher() else ""


def send_status(status: str) -> None:
    _write("status", status)


def register_rank() -> None:
    """A rank that stays registered was killed, and the launcher names it."""
    _write(f"rank{launched_rank()}", f"rank {launched_rank()} on {socket.gethostname()}")
    if has_launcher():  # NCCL answers a network error with SIGABRT, which no Python code sees
        with contextlib.suppress(OSError):
            faulthandler.enable(_file(f"crash{launched_rank()}").open("w"), all_threads=False)


def send_checkpoint_path(path: Path) -> None:
    """By it the launcher tells whether a run that keeps aborting gets any further."""
    _write("checkpoint", str(path.absolute()))


def unregister_rank() -> None:
    if has_launcher():
        with contextlib.suppress(OSError):
            _file(f"rank{launched_rank()}").unlink()


def _file(name: str) -> Path:
    return Path(os.environ[LAUNCHER_VARIABLE], name)


def _write(name: str, line: str) -> bool:
    if has_launcher():
        with contextlib.suppress(OSError):
            _file(name).write_text(line + "\n", encoding="utf-8", errors="backslashreplace")
            return True
    return False
