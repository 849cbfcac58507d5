"""Averaging the gradients over the ranks with DistributedDataParallel, during the backward pass.

DDP wraps the loss here, not the network. It finds the parameters by walking the graph back from
its module's output, so a module that owns them and passes the loss on is enough. A step may then
go through the network as often as it likes, and DDP never touches a buffer.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from ..distributed import rank, sum_in_place, world_size
from ..errors import UserError
from ..shards import is_sharded

_PATIENCE = timedelta(minutes=5)


class Exchange:
    """Exchanges during a step's last pass, and again before the update if a gradient has changed.

    Averaging is linear, so a second exchange adds what came later to what is already shared.
    """

    def __init__(
        self,
        find_parameters: Callable[[], list[Tensor]],
        device: torch.device,
        passes: int,
        half: bool = False,
        timeout: timedelta | None = None,
    ) -> None:
        """The parameters come in the network's order, so that the last layers' leave first."""
        self._find_parameters, self._device = find_parameters, device
        self._passes_in_step, self._half = passes, half
        # In a group of their own, the buckets cannot interleave with the network's collectives.
        backend = "nccl" if device.type == "cuda" else "gloo"
        self._group: Any = dist.new_group(backend=backend, timeout=timeout)
        self._meeting: Any = dist.new_group(backend="gloo", timeout=timeout)
        self._ddp: DistributedDataParallel | None = None
        self.parameters: list[Tensor] = []
        self._passes, self._is_new_step, self._is_fresh = 0, False, True
        self._exchanged: list[tuple[int, int] | None] | None = None
        self._overlaps: bool | None = None
        self._is_regular: bool | None = None

    def begin_step(self) -> None:
        self._exchanged, self._is_new_step = None, True

    def backward(self, loss: Tensor) -> None:
        self._follow_parameters()
        self._passes += 1
        if self._passes != self._passes_in_step or not self._ddp:
            loss.backward()
            return
        if self._overlaps is None:
            self._overlaps = not _hides_parameters(loss)
        if self._overlaps:
            self._exchange(loss)
        else:
            loss.backward()
            self._exchange()

    @contextlib.contextmanager
    def averaged(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Inside, the gradients of these are their means over the ranks, for an optimizer."""
        self._follow_parameters()
        if self._ddp:  # or else no step has begun
            if self._exchanged is None or 0 < self._passes < self._passes_in_step:
                self._exchange()
            if self._on_any_rank(changed=self._versions() != self._exchanged):
                self._exchange()
        followed = set(self.parameters)
        others = [p for p in parameters if p.requires_grad and p not in followed]
        for shard in filter(is_sharded, others):
            if shard.grad is not None:  # it already sums what every rank's loss contributed
                shard.grad.div_(world_size())
        if unsaved := [p for p in others if not is_sharded(p)]:  # run.restore does not know them
            self._reduce(ddp := self._wrap(unsaved), unsaved, is_fresh=True)
            _unwrap(ddp)
        yield
        self._passes, self._exchanged = 0, self._versions()

    def meet(self, complaint: str) -> None:
        """Wait for all ranks at a point that some may never reach, and complain if they do not."""
        try:
            dist.barrier(self._meeting, async_op=True).wait(_PATIENCE)
        except RuntimeError:
            raise UserError(complaint) from None

    def close(self) -> None:
        """Let go of the groups, whose threads would otherwise outlive their end."""
        _unwrap(self._ddp)
        self._ddp = self._group = self._meeting = None

    def _follow_parameters(self) -> None:
        """Once in a step, as late as possible: the step may freeze or thaw some."""
        if not self._is_new_step:
            return
        self._is_new_step, parameters = False, self._find_parameters()
        if self._ddp and list(map(id, parameters)) == list(map(id, self.parameters)):
            return
        _unwrap(self._ddp)
        self.parameters, self._is_fresh = parameters, True
        self._ddp = self._wrap(parameters)

    def _wrap(self, parameters: Sequence[Tensor]) -> DistributedDataParallel:
        ddp = DistributedDataParallel(
            _Owner(parameters, self._device),
            process_group=self._group,
            init_sync=False,
            gradient_as_bucket_view=True,
            # It also keeps DDP from regrouping its buckets after the first step. That would change
            # the order of the sums, and with it the last bits of a resumed run.
            find_unused_parameters=True,
        )
        if self._half:
            ddp.register_comm_hook(self._group, _exchange_in_bf16)
        return ddp

    def _exchange(self, loss: Tensor | None = None) -> None:
        assert self._ddp
        self._reduce(self._ddp, self.parameters, self._is_fresh, loss)
        self._exchanged, self._is_fresh = self._versions(), False

    def _reduce(
        self, ddp: nn.Module, parameters: list[Tensor], is_fresh: bool, loss: Tensor | None = None
    ) -> None:
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Grad strides do not match")  # in axes of length 1
            if loss is None:  # DDP must see that these are used, however their gradients came about
                used = (0 * p.sum() for p in parameters if p.grad is not None)
                loss = sum(used, torch.zeros((), device=self._device))
            # torch's C++ advises against find_unused_parameters once, past Python's filters.
            with _without_stderr() if is_fresh else contextlib.nullcontext():
                loss = ddp(loss)
            loss.backward()

    def _versions(self) -> list[tuple[int, int] | None]:
        gradients = (parameter.grad for parameter in self.parameters)
        return [None if each is None else (id(each), each._version) for each in gradients]

    def _on_any_rank(self, changed: bool) -> bool:
        """Asking holds up the host, so the ranks stop asking if the first step changed nothing."""
        if self._is_regular:
            if not changed:
                return False
            self.meet(
                f"On rank {rank()} the gradients changed after the step's last micro-batch, and on "
                "another rank they did not. Call run.backward equally often on all ranks, for "
                "example by adding up the losses of a micro-batch first."
            )
        somewhere = bool(sum_in_place(torch.tensor(int(changed))))
        self._is_regular = self._is_regular is None and not somewhere
        return somewhere


def _unwrap(ddp: DistributedDataParallel | None) -> None:
    if ddp:
        ddp._remove_autograd_hooks()
        del ddp.reducer, ddp.logger, ddp.process_group


class _Owner(nn.Module):
    def __init__(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        # DDP starts at the first gradient of its own. The last parameter, a zero, always gives one.
        self.owned = nn.ParameterList([*parameters, nn.Parameter(torch.zeros((), device=device))])

    def forward(self, loss: Tensor) -> Tensor:
        zero = self.owned[-1]
        zero.grad = None
        return loss + zero


def _exchange_in_bf16(
    group: dist.ProcessGroup, bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    """Under its own name DDP would refuse this hook without NCCL, though gloo has bfloat16 too."""
    return bf16_compress_hook(group, bucket)


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    with Path(os.devnull).open("w") as nowhere:
        stderr = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _hides_parameters(loss: Tensor) -> bool:
    """Whether the graph has a reentrant checkpoint, whose parameters DDP would take for unused."""
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)
