"""The doctor's look at the machines: what each rank has, and how fast the ranks talk."""

import platform
import shutil
import socket
import textwrap
import time
from pathlib import Path

import torch

from common import distributed
from common.cluster import cores_per_rank
from common.runtime.devices import ask_driver

_MESSAGE_BYTES = 25 << 20  # one of DDP's buckets
_CORES_FOR_A_GPU = 4


class Findings:
    """Rank 0 prints each fact at once, since the next test may fail, and the advice at the end."""

    def __init__(self) -> None:
        self._advice: list[str] = []

    def say(self, label: str, fact: str) -> None:
        if distributed.is_main():
            print(f"{label:13}{fact}".rstrip(), flush=True)

    def advise(self, condition: object, advice: str) -> None:
        if condition:
            self._advice.append(advice)

    def conclude(self) -> None:
        self.say("\nAdvice:", "")
        for advice in self._advice or ["Nothing stands in the way."]:
            self.say(textwrap.fill(advice, 100, initial_indent="- ", subsequent_indent="  "), "")


def check_machines(device: torch.device, findings: Findings) -> float | None:
    """Returns the bytes that an all-reduce averages in a second; None on one rank."""
    ranks = distributed.gather_objects((_hardware(device), _software(device), cores_per_rank()))
    for rank, (hardware, _, _) in enumerate(ranks):
        findings.say(f"rank {rank}", hardware)
    versions = dict.fromkeys(software for _, software, _ in ranks)
    for each in versions:
        having = [str(rank) for rank, (_, software, _) in enumerate(ranks) if software == each]
        where = f" (ranks {' '.join(having)})" if len(versions) > 1 else ""
        findings.say("versions", each + where)
    findings.advise(len(versions) > 1, "The ranks' versions differ. Give all one environment.")

    on_gpus, cores = device.type == "cuda", min(cores for _, _, cores in ranks)
    findings.advise(not on_gpus, "No GPU is in use. That suits the demos and the small recipes.")
    findings.advise(
        on_gpus and cores < _CORES_FOR_A_GPU,
        f"A GPU has only {cores} core(s) to load its data. Ask for more: sbatch --cpus-per-gpu 8.",
    )
    shared = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else float("inf")
    findings.advise(
        (least := min(distributed.gather_objects(shared))) < 1e9,
        f"/dev/shm has {least / 1e6:,.0f} MB free, and loader workers pass their batches through "
        "it. In Docker, add --ipc host.",
    )
    if distributed.world_size() == 1:
        return None
    message = torch.zeros(_MESSAGE_BYTES // 4, device=device)
    small, large = _time_all_reduce(message[:1], 50), _time_all_reduce(message, 5)
    findings.say(
        "all-reduce",
        f"{1e3 * small:.2f} ms for one number, and {1e3 * large:.1f} ms for 25 MiB: "
        f"{_MESSAGE_BYTES / large / 1e9:.2f} GB/s",
    )
    return _MESSAGE_BYTES / large


def _time_all_reduce(message: torch.Tensor, repeats: int) -> float:
    distributed.sum_in_place(message)  # connects, and fills the caches
    began = time_when_idle(message.device)
    for _ in range(repeats):
        distributed.sum_in_place(message)
    return (time_when_idle(message.device) - began) / repeats


def time_when_idle(device: torch.device) -> float:
    """The clock, once every rank's device has done what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    distributed.barrier()
    return time.perf_counter()


def _hardware(device: torch.device) -> str:
    gpu = "no GPU"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        gpu = f"{device} is {card.name} with {card.total_memory / 1e9:.0f} GB"
    return f"{socket.gethostname()}: {cores_per_rank()} core(s), {gpu}"


def _software(device: torch.device) -> str:
    versions = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    if device.type == "cuda":
        versions["CUDA"] = str(torch.version.cuda)
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    versions["driver"] = next(iter(ask_driver("driver_version")), "none")
    return ", ".join(f"{name} {version}" for name, version in versions.items())
