"""Which process this is, by the variables of torchrun or srun. It imports no torch."""

import os

from . import slurm


def _variable(name: str, default: int) -> int:
    variables = slurm.task_variables() if slurm.started_by_srun() else os.environ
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
    return slurm.started_by_srun() or "LOCAL_WORLD_SIZE" not in os.environ


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = cores or 1
    # Without cgroups, a job sees the node's other cores too.
    of_job = int(os.environ.get("SLURM_CPUS_ON_NODE", cores))
    if not slurm.started_by_srun():
        return max(1, min(cores, of_job) // local_world_size())
    if given := os.environ.get("SLURM_CPUS_PER_TASK"):
        return int(given)
    return max(1, min(cores, of_job // local_world_size()))  # srun may bind a task to its share
