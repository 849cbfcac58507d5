"""From a loss to new weights: accumulation, the exchange of gradients, and overflow.

DistributedDataParallel averages the gradients during the backward pass. It wraps the loss here, not
the network. It finds the parameters by walking the graph back from its module's output, so a module
that owns them and passes the loss on is enough. A step may then go through the network as often as
it likes, and DDP never touches a buffer.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from ..distributed import rank, sum_in_place, world_size
from ..errors import UserError
from ..precision import Precision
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
        # The network's collectives use this group too: NCCL may deadlock with two in flight.
        self._group: Any = dist.group.WORLD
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


class Updater:
    """Sums gradients over a step's micro-batches, then applies their mean over all ranks."""

    def __init__(
        self, precision: Precision, accumulate: int = 1, exchange: Exchange | None = None
    ) -> None:
        self._accumulate, self._exchange = accumulate, exchange
        self._scaler = torch.amp.GradScaler(precision.device.type, enabled=precision.name == "fp16")
        self._zero_or_nan = torch.zeros((), device=precision.device)
        self._unscaled: list[Optimizer] = []
        self._skipped, self._skips_logged = torch.zeros((), device=precision.device), 0

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of one micro-batch's mean loss."""
        self._zero_or_nan.addcmul_(self._zero_or_nan, loss.detach().reshape(()))  # one launch
        scaled = self._scaler.scale(loss / self._accumulate if self._accumulate > 1 else loss)
        if self._exchange:
            self._exchange.backward(scaled)
        else:
            scaled.backward()

    def update(
        self, optimizer: Optimizer, clip_norm: float | None = None, others: Iterable[Optimizer] = ()
    ) -> None:
        """Take the step and clear the gradients. An fp16 overflow skips it, on all ranks.

        While one of the `others` holds gradients, the loss scale that they were made with stays.
        """
        parameters = parameters_of(optimizer)
        with self._exchange.averaged(parameters) if self._exchange else contextlib.nullcontext():
            is_scaled = self._scaler.is_enabled() and _has_gradients(optimizer)
            if self._scaler.is_enabled():
                _share_overflow(parameters)
            if is_scaled:
                if optimizer in self._unscaled:  # the scaler wants an update between two steps
                    self._scaler.update(self._scaler.scale(torch.ones_like(self._zero_or_nan)))
                    self._unscaled = []
                self._scaler.unscale_(optimizer)  # a fused kernel could, but LARC reads gradients
                self._unscaled.append(optimizer)
            if clip_norm is not None:
                clipped = (p for p in parameters if not hasattr(p, "is_unclipped"))
                clip_grad_norm_([p for p in clipped if not is_sharded(p)], clip_norm)
            if is_scaled:
                self._scaler.step(optimizer)
            else:
                optimizer.step()
            optimizer.zero_grad()
        if self._unscaled and not any(map(_has_gradients, others)):
            self.rescale()

    def rescale(self) -> None:
        """Let fp16's loss scale follow the overflows since the last call."""
        if self._unscaled:
            before = self._scaler.scale(one := torch.ones_like(self._skipped))
            self._scaler.update()
            self._skipped += self._scaler.scale(one) < before
            self._unscaled = []

    def losses_were_finite(self) -> bool:
        """Whether all losses so far were, on all ranks. It waits for the device."""
        return not sum_in_place(self._zero_or_nan.isnan().int().cpu())

    @property
    def loss_scale(self) -> float:
        """1 unless the precision is fp16. Then it waits for the device, as the next two do."""
        return self._scaler.get_scale()

    @property
    def skipped(self) -> int:
        """How many updates have overflowed in this process."""
        return int(self._skipped) if self._scaler.is_enabled() else 0

    def overflow_metrics(self) -> dict[str, float]:
        """For a log line in fp16: the scale, and the updates skipped since the line before."""
        if not self._scaler.is_enabled():
            return {}
        before, self._skips_logged = self._skips_logged, self.skipped
        return {"loss_scale": self.loss_scale, "skipped_steps": self._skips_logged - before}

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:  # empty if the run was not in fp16
            self._scaler.load_state_dict(state)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))


def replicated_parameters(parts: Iterable[object]) -> list[Tensor]:
    """What every rank trains a copy of, in the order of the networks among `parts`."""
    parts = list(parts)
    of_networks = [p for part in parts if isinstance(part, nn.Module) for p in part.parameters()]
    optimized = [p for part in parts if isinstance(part, Optimizer) for p in parameters_of(part)]
    trained = {id(p) for p in optimized or of_networks if p.requires_grad and not is_sharded(p)}
    return list({id(p): p for p in (*of_networks, *optimized) if id(p) in trained}.values())


def _share_overflow(parameters: list[Tensor]) -> None:
    """Let an overflow in one rank's shard spoil a gradient on every rank."""
    if world_size() == 1 or not any(map(is_sharded, parameters)):
        return
    values = {p: g._values() if g.is_sparse else g for p in parameters if (g := p.grad) is not None}
    zero_or_nan = torch.zeros((), device=parameters[0].device)
    for shard in filter(is_sharded, values):
        zero_or_nan += 0 * values[shard].sum()
    sum_in_place(zero_or_nan)
    if values:
        next(iter(values.values())).add_(zero_or_nan)
