"""A rank's device and its memory. A job that has GPUs never falls back on the CPUs in silence."""

import contextlib
import ctypes
import gc
import os
import platform
import shutil
import subprocess
import warnings
from collections.abc import Iterator

import torch

from .. import cluster
from ..cluster import DeviceName, local_rank, local_world_size, may_see_only_its_own_gpu
from ..errors import UserError, require

_ANOTHER_BUILD = "Install a build of torch for this GPU and driver (see pytorch.org)"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_USUAL_MMAP_MAX = 65_536


def pick_device(name: DeviceName) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        _refuse_unusable_gpus(" ".join(str(each.message) for each in complaints))
        require(name != "cuda", "--device cuda: torch sees no GPU here. Use --device cpu.")
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if gpus == 1 and may_see_only_its_own_gpu():
        return torch.device("cuda", 0)
    processes = max(local_world_size(), local_rank() + 1)
    option = "--ntasks-per-node" if cluster.started_by_srun() else "--nproc_per_node"
    require(
        gpus >= processes,
        f"{processes} processes were started on a machine with {gpus} GPU(s). "
        f"Use {option}={gpus}, or --device cpu.",
    )
    torch.cuda.set_device(local_rank())
    return torch.device("cuda", local_rank())


def require_working(device: torch.device) -> None:
    """torch counts a GPU as available even if it has no kernels for it, or it is taken."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        fix = _ANOTHER_BUILD if "kernel image" in cause else "See what nvidia-smi says of it"
        raise UserError(
            f"torch {torch.__version__} cannot compute on {device} ({cause}). {fix}, "
            "or pass --device cpu."
        ) from None


def ask_driver(field: str) -> list[str]:
    """One of nvidia-smi's fields, for each GPU. Empty on a machine without a working driver."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True)
    return [] if done.returncode else done.stdout.strip().splitlines()


def _refuse_unusable_gpus(complaint: str) -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return  # they are hidden on purpose
    # A job without GPUs may land on a node that has some.
    drivers = ask_driver("driver_version") if cluster.has_gpus() or not cluster.job_name() else []
    if gpus := torch.cuda.device_count() or len(drivers):
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "lacks CUDA"
        driver = f", and the driver is {drivers[0]}" if drivers else ""
        cause = f" ({complaint.split('. ')[0]})" if complaint else ""
        raise UserError(
            f"This machine has {gpus} GPU(s) that torch cannot use{cause}: torch "
            f"{torch.__version__} {build}{driver}. {_ANOTHER_BUILD}, update the driver, or pass "
            "--device cpu."
        )
    require(
        not cluster.has_gpus(),
        f"SLURM job {cluster.job_name()} has GPUs, but this process sees none. From salloc's "
        "shell, start it with ./launch.sh or srun. In a container, pass the GPUs in "
        "(--nv, --gpus all). Or pass --device cpu.",
    )


def keep_some_freed_memory() -> ctypes.CDLL | None:
    """Enough for a network's pass over a few samples. Returns glibc, if it may be set."""
    if platform.libc_ver()[0] != "glibc" or "MALLOC_TRIM_THRESHOLD_" in os.environ:
        return None
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most it allows
    libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    return libc


@contextlib.contextmanager
def keeping_freed_memory(large_blocks: bool = True) -> Iterator[None]:
    """By default glibc gives activations back to the system, and each step faults them in anew.

    Keeping the large ones raises the peak. Whoever sets MALLOC_TRIM_THRESHOLD_ keeps their choice.
    """
    if not (libc := keep_some_freed_memory()):
        yield
        return
    libc.mallopt(_M_MMAP_MAX, 0 if large_blocks else _USUAL_MMAP_MAX)
    libc.mallopt(_M_TRIM_THRESHOLD, -1 if large_blocks else 1 << 30)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
        keep_some_freed_memory()
        libc.malloc_trim(0)


@contextlib.contextmanager
def freezing_live_objects() -> Iterator[None]:
    """A full collection writes to each object, and so copies the pages that workers share."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
