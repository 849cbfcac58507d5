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


def cores_per_rank() -> int:
    if slurm.started_by_srun() and (given := os.environ.get("SLURM_CPUS_PER_TASK")):
        return int(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // local_world_size())
