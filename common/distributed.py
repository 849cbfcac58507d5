"""The process group, and collectives that also work in one plain process."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import slurm
from .errors import require
from .options import DeviceName
from .ranks import launched_rank, launched_world_size, local_rank, local_world_size

Value = TypeVar("Value")

GPU_BACKENDS = "cpu:gloo,cuda:nccl"
"""With gloo beside NCCL, the ranks can agree on things without waiting for the GPU."""


def pick_device(name: DeviceName) -> torch.device:
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    require(gpus or name != "cuda", "--device cuda: torch sees no GPU here. Use --device cpu.")
    if not gpus:
        return torch.device("cpu")
    if gpus == 1 and slurm.started_by_srun():  # with --gpus-per-task, each sees only its own
        return torch.device("cuda", 0)
    require(
        gpus >= local_world_size(),
        f"{local_world_size()} processes were started on a machine with {gpus} GPU(s). "
        f"Use --nproc_per_node={gpus}, or --device cpu.",
    )
    torch.cuda.set_device(local_rank())
    return torch.device("cuda", local_rank())


@functools.cache
def shared_store() -> dist.Store:
    """The key-value store in which the ranks meet. Each restart by torchrun gets a clean one."""
    url = slurm.rendezvous_url() if slurm.started_by_srun() else "env://"
    store, _, _ = next(dist.rendezvous(url, launched_rank(), launched_world_size()))
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


@contextlib.contextmanager
def process_group(
    device_name: DeviceName = "auto", timeout: timedelta = timedelta(minutes=30)
) -> Iterator[torch.device]:
    """Join the ranks that torchrun or srun started, if several, and yield this one's device."""
    device = pick_device(device_name)
    joins = launched_world_size() > 1 and not dist.is_initialized()
    if joins:
        if slurm.started_by_srun() and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)  # as torchrun does
        # Imported later, as optimizers do, it would hold on to the group in its default arguments.
        # gloo's threads would then outlive the group's end, and now and then abort the exit.
        importlib.import_module("torch.distributed.nn.functional")
        dist.init_process_group(
            GPU_BACKENDS if device.type == "cuda" else "gloo",
            store=dist.PrefixStore("group", shared_store()),
            rank=launched_rank(),
            world_size=launched_world_size(),
            timeout=timeout,
        )
    yield device
    if joins:  # not after an error, when the other ranks may never come
        barrier()
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def share_of(total: int, of_rank: int | None = None) -> range:
    """A rank's consecutive share of `range(total)`. Shares differ in length by at most one."""
    index = rank() if of_rank is None else of_rank
    return range(total * index // world_size(), total * (index + 1) // world_size())


def barrier() -> None:
    sum_in_place(torch.zeros(1))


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
        dist.all_gather(list(joined.chunk(world_size())), tensor.contiguous())
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return all_sum(gradient).chunk(world_size())[rank()]
