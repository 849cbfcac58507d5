"""The video task's benchmarks, at the paper's sizes."""

import multiprocessing
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from video_ssl.goca import SwappedPrediction

from . import video_ssl_plain as plain
from .measure import Case


def _assign(batched: bool, scores: Tensor) -> Tensor:
    assign = SwappedPrediction("guided").targets if batched else plain.guided_targets
    return [assign(scores) for _ in range(100)][-1]


def _join_ranks(rank: int, store: Path) -> Tensor:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(store), 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    prototypes = F.normalize(torch.randn(1000, 128), dim=1)
    return F.normalize(torch.randn(2, 2, 2, 10, 128), dim=-1)[rank] @ prototypes.T


def _second_rank(store: Path, orders: Any) -> None:
    scores = _join_ranks(1, store)
    while True:
        _assign(orders.get(), scores)


def video_sinkhorn(device: torch.device, scratch: Path) -> Case:
    """A hundred steps' guided assignments, on 2 CPU ranks of 10 videos, with 1,000 prototypes."""
    context = multiprocessing.get_context("spawn")
    orders = context.SimpleQueue()
    context.Process(target=_second_rank, args=(scratch / "store", orders), daemon=True).start()
    scores = _join_ranks(0, scratch / "store")

    def on_both_ranks(batched: bool) -> Tensor:
        orders.put(batched)
        return _assign(batched, scores)

    return Case(
        lambda: on_both_ranks(False), lambda: on_both_ranks(True), torch.testing.assert_close
    )


CPU_CASES = [video_sinkhorn]
