"""Exchanging ResNet-50's gradients between two ranks, over a slowed link. It needs root."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from common.errors import require
from common.optimizers import FusedSGD
from common.precision import use_channels_last
from common.run import Run
from relabel.options import Config

from .measure import Case

_BATCH, _NEW_NETWORK = 8, 0x40000000
_OPEN_RUNS = contextlib.ExitStack()  # they last as long as the case's processes


def exchange(device: torch.device, scratch: Path) -> Case:
    """A step in `Run`, against a stock DistributedDataParallel loop."""
    return _case("stock", "ours", scratch)


def exchange_bf16(device: torch.device, scratch: Path) -> Case:
    """With --exchange-precision bf16, against stock DDP in float32."""
    return _case("stock", "bf16", scratch)


def _case(baseline: str, ours: str, scratch: Path) -> Case:
    has_own_network = ctypes.CDLL(None).unshare(_NEW_NETWORK) == 0
    require(has_own_network, "The exchange cases slow a private network, which takes root.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("spawn")
    orders = context.SimpleQueue()
    names = ("backward", "all-reduce", baseline, ours)
    context.Process(target=_second_rank, args=(names, scratch, orders), daemon=True).start()
    steps = _build_steps(0, names, scratch)

    def on_both_ranks(name: str) -> Any:
        orders.put(name)
        return steps[name]()

    # Each rank sends its gradients once, and both directions share the one queue.
    backward = min(on_both_ranks("backward") for _ in range(4))
    bits = 2 * 8 * sum(p.nbytes for p in torchvision.models.resnet50().parameters())
    limit = f"tc qdisc add dev lo root tbf rate {bits / backward:.0f}bit burst 2mb latency 200ms"
    subprocess.run(limit.split(), check=True)
    print(
        f"At {bits / backward / 1e9:.2f} Gbit/s, the all-reduce takes "
        f"{on_both_ranks('all-reduce'):.2f} s and the backward pass {backward:.2f} s.",
        flush=True,
    )

    def check(expected: Tensor, actual: Tensor) -> None:
        assert (actual - expected).norm() <= (1e-2 if ours == "bf16" else 1e-5) * expected.norm()

    return Case(lambda: on_both_ranks(baseline), lambda: on_both_ranks(ours), check, repeats=15)


def _second_rank(names: tuple[str, ...], scratch: Path, orders: Any) -> None:
    steps = _build_steps(1, names, scratch)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the open run would wait to save
    while True:
        steps[orders.get()]()


def _build_steps(rank: int, names: tuple[str, ...], scratch: Path) -> dict[str, Callable[[], Any]]:
    torch.set_num_threads(1)
    store = dist.FileStore(str(scratch / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    images, labels = torch.randn(_BATCH, 224, 224, 3).movedim(3, 1), torch.randint(1000, (_BATCH,))
    return {name: _build_step(name, images, labels, scratch) for name in names}


def _build_step(name: str, images: Tensor, labels: Tensor, scratch: Path) -> Callable[[], Any]:
    """A training step returns the last layer's momentum: at first, its mean gradient."""
    torch.manual_seed(0)
    use_channels_last(model := torchvision.models.resnet50())
    optimizer = FusedSGD(model.parameters(), lr=1e-3, momentum=0.9)
    network: Any = model
    if name == "stock":
        network = DistributedDataParallel(model, gradient_as_bucket_view=True)

    def timed() -> float:
        loss = F.cross_entropy(model(images), labels)
        flat = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
        dist.barrier()
        began = time.perf_counter()
        loss.backward() if name == "backward" else dist.all_reduce(flat)
        return time.perf_counter() - began

    def plain() -> Tensor:
        F.cross_entropy(network(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer.momentum_of(model.fc.weight).clone()

    if name not in ("ours", "bf16"):
        return plain if name == "stock" else timed

    options: Any = {"exchange_precision": "bf16"} if name == "bf16" else {}
    run = _OPEN_RUNS.enter_context(Run(Config(out=scratch, device="cpu", **options)))
    run.restore(model=model, optimizer=optimizer)
    loader = mock.Mock(steps_per_epoch=10**6, unreported={}, unreadable=set())
    loader.steps = lambda start, stop: ([] for _ in range(start, stop))
    steps = run.steps(loader)

    def ours() -> Tensor:
        next(steps)
        run.backward(F.cross_entropy(model(images), labels))
        run.update(optimizer)
        return optimizer.momentum_of(model.fc.weight).clone()

    return ours


CPU_CASES = [exchange, exchange_bf16]
