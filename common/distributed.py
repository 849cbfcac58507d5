"""The process group, and collectives that also work in one plain process."""

import contextlib
import functools
import importlib
import os
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import cluster
from .cluster import DeviceName, launched_rank, launched_world_size
from .errors import UserError, require
from .runtime.devices import pick_device, require_working

Value = TypeVar("Value")

GPU_BACKENDS = "cpu:gloo,cuda:nccl"
"""With gloo beside NCCL, the ranks can agree on things without waiting for the GPU."""

# torch 2.14 renames it.
_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_thread = threading.local()


@functools.cache
def shared_store() -> dist.Store:
    """The key-value store in which the ranks meet. Each restart by torchrun gets a clean one."""
    url = cluster.rendezvous_url() if cluster.started_by_srun() else "env://"
    require(
        url != "env://" or {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ),
        "WORLD_SIZE is set, but the ranks do not know where to meet. Export MASTER_ADDR and "
        "MASTER_PORT too, or start them with torchrun.",
    )
    store, _, _ = next(dist.rendezvous(url, launched_rank(), launched_world_size()))
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


@contextlib.contextmanager
def process_group(
    device_name: DeviceName = "auto", timeout: timedelta = timedelta(minutes=30)
) -> Iterator[torch.device]:
    """Join the ranks that torchrun or srun started, if several, and yield this one's device."""
    require(
        launched_rank() < launched_world_size(),
        f"RANK is {launched_rank()}, but WORLD_SIZE is {os.environ.get('WORLD_SIZE', 'not set')}. "
        "Export both, or start the ranks with torchrun.",
    )
    device = pick_device(device_name)
    require_working(device)
    joins = launched_world_size() > 1 and not dist.is_initialized()
    if joins:
        if cluster.started_by_srun() and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)  # as torchrun does
        _join(device, timeout)
        if device.type == "cuda":
            _connect_gpus(device)
    yield device
    if joins:  # not after an error, when the other ranks may never come
        barrier()
        dist.destroy_process_group()


def _join(device: torch.device, timeout: timedelta) -> None:
    # Imported later, as optimizers do, it would hold on to the group in its default arguments.
    # gloo's threads would then outlive the group's end, and now and then abort the exit.
    importlib.import_module("torch.distributed.nn.functional")
    store = dist.PrefixStore("group", shared_store())
    try:
        dist.init_process_group(
            GPU_BACKENDS if device.type == "cuda" else "gloo",
            store=store,
            rank=launched_rank(),
            world_size=launched_world_size(),
            timeout=timeout,
        )
    except RuntimeError as error:
        if "Connection refused" not in str(error):
            raise
        raise UserError(
            "The ranks met, but cannot connect to each other. Most often a node's name resolves "
            "to 127.0.1.1. Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the interface that "
            "joins the nodes; `ip route` names it."
        ) from None


def _connect_gpus(device: torch.device) -> None:
    """NCCL connects at its first use, and its own words for a wrong allocation name no fix."""
    fix = "Start one task for each GPU, with --ntasks-per-node and --gpus-per-node alike."
    cards = gather_objects(
        f"{torch.cuda.get_device_properties(device).uuid} on {socket.gethostname()}"
    )
    for later, card in enumerate(cards):
        require(
            cards.index(card) == later,
            f"Ranks {cards.index(card)} and {later} share the GPU {card}. {fix}",
        )
    try:
        sum_in_place(torch.zeros(1, device=device))
    except RuntimeError as error:
        raise UserError(
            f"NCCL cannot connect the GPUs ({' '.join(str(error).split())[-200:]}). Under SLURM, "
            f"--gpus-per-task may hide them from each other. {fix} Otherwise set "
            "NCCL_SOCKET_IFNAME, and NCCL_DEBUG=INFO to see more."
        ) from None


@contextlib.contextmanager
def single_process() -> Iterator[None]:
    """Inside, this thread is rank 0 of one, and the collectives here reach no other process."""
    before, _thread.is_single = getattr(_thread, "is_single", False), True
    try:
        yield
    finally:
        _thread.is_single = before


def _is_distributed() -> bool:
    return dist.is_initialized() and not getattr(_thread, "is_single", False)


def rank() -> int:
    return dist.get_rank() if _is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if _is_distributed() else 1


def is_main() -> bool:
    return rank() == 0


def share_of(total: int, of_rank: int | None = None) -> range:
    """A rank's consecutive share of `range(total)`. Shares differ in length by at most one."""
    index = rank() if of_rank is None else of_rank
    return range(total * index // world_size(), total * (index + 1) // world_size())


def barrier() -> None:
    sum_in_place(torch.zeros(1))


def all_arrive(name: str, seconds: float) -> bool:
    """A barrier that some ranks may never reach. All that do reach it get the same answer."""
    if world_size() == 1:
        return True
    store = shared_store()
    if store.add(f"{name}/arrived", 1) == world_size():
        store.compare_set(name, "", "all")
    with contextlib.suppress(RuntimeError):
        deadline = time.monotonic() + seconds
        while not store.check([name]) and time.monotonic() < deadline:
            time.sleep(0.05)
    return store.compare_set(name, "", "some") == b"all"


def is_first_to(event: str) -> bool:
    """True on one of the ranks that ask. It waits for none of them."""
    with contextlib.suppress(RuntimeError):
        return shared_store().add(event, 1) == 1
    return is_main()


def sum_in_place(tensor: Tensor) -> Tensor:
    """Sum a tensor over the ranks, without gradients."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor with rank 0's."""
    if world_size() > 1:
        for tensor in tensors:
            received = tensor.detach().contiguous()
            dist.broadcast(received, src=0)
            tensor.detach().copy_(received)


def gather_objects(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def object_from_main(value: Value) -> Value:
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values, src=0)
    return values[0]


# Each rank differentiates its own loss, so the gradient of a result that all ranks use is the
# sum of theirs. Averaging the parameters' gradients afterwards gives that of the mean loss.


def all_sum(tensor: Tensor) -> Tensor:
    """The sum over the ranks, with gradients."""
    return _AllSum.apply(tensor) if world_size() > 1 else tensor


def all_gather(tensor: Tensor) -> Tensor:
    """The ranks' equally shaped tensors joined along the first axis, with gradients."""
    return _AllGather.apply(tensor) if world_size() > 1 else tensor


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return sum_in_place(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return all_sum(gradient)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        joined = tensor.new_empty(world_size() * len(tensor), *tensor.shape[1:])
        _gather_into(joined, tensor.contiguous())
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return all_sum(gradient).chunk(world_size())[rank()]


class AsyncFlags:
    """An any() over the ranks, whose result arrives a call later, so that nobody waits."""

    def __init__(self) -> None:
        self._open: tuple[Tensor, Any] | None = None

    def reduce(self, *flags: bool, wait: bool = False) -> list[bool]:
        """For each flag, whether any rank had set it in the call before.

        This call counts too if one did, or with `wait`, which must be the same on every rank.
        """
        if world_size() == 1:
            return list(flags)
        totals = self._count() or [0] * len(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        self._open = counts, dist.all_reduce(counts, async_op=True)
        if wait or any(totals):
            totals = [before + now for before, now in zip(totals, self._count(), strict=True)]
        return [count > 0 for count in totals]

    def _count(self) -> list[int]:
        if not self._open:
            return []
        (counts, work), self._open = self._open, None
        work.wait()
        return counts.tolist()
