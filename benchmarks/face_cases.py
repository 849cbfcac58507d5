"""The face task's benchmarks, at MS1MV2's sizes."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import read_labelled_list
from common.workers import load_in_workers
from face.heads import ArcFace, CurricularFace, Head

from .face_plain import PlainHead
from .measure import Case, process_mb

BATCH, CLASSES, EMBEDDING_SIZE = 512, 85_742, 512
LIST_ENTRIES = 5_000_000


def face_head(device: torch.device, scratch: Path) -> Case:
    """CurricularFace's forward and backward pass, against the plain formula."""
    plain, ours = _head_steps(device)
    return Case(plain, ours, _check_gradients)


def face_head_in_a_run(device: torch.device, scratch: Path) -> Case:
    """The same with a CPU run's allocator, which spares the plain formula its page faults."""
    plain, ours = _head_steps(device)
    return Case(plain, ours, _check_gradients, keeps_memory=True)


def face_head_peer(device: torch.device, scratch: Path) -> Case:
    """ArcFace's forward and backward pass, against pytorch-metric-learning's."""
    from pytorch_metric_learning.losses import ArcFaceLoss

    embeddings = torch.randn(BATCH, EMBEDDING_SIZE, device=device, requires_grad=True)
    labels = torch.randint(CLASSES, (BATCH,), device=device)
    head = Head(CLASSES, EMBEDDING_SIZE, ArcFace()).to(device)
    peer = ArcFaceLoss(CLASSES, EMBEDDING_SIZE, margin=math.degrees(0.5), scale=64)
    peer.W = nn.Parameter(head.centres.detach().T.contiguous())

    def of_peer() -> tuple[Tensor, ...]:
        loss = peer(embeddings, labels)
        of_embeddings, of_centres = torch.autograd.grad(loss, [embeddings, peer.W])
        return loss.detach(), of_embeddings, of_centres.T

    def ours() -> tuple[Tensor, ...]:
        loss = head(embeddings, labels).loss
        return loss.detach(), *torch.autograd.grad(loss, [embeddings, head.centres])

    return Case(of_peer, ours, _check_gradients)


def _head_steps(device: torch.device) -> list[Callable[[], tuple[Tensor, ...]]]:
    embeddings = torch.randn(BATCH, EMBEDDING_SIZE, device=device, requires_grad=True)
    labels = torch.randint(CLASSES, (BATCH,), device=device)
    plain = PlainHead(CLASSES, EMBEDDING_SIZE, CurricularFace()).to(device)
    ours = Head(CLASSES, EMBEDDING_SIZE, CurricularFace()).to(device)
    ours.load_state_dict(plain.state_dict())

    def step(head: nn.Module) -> Callable[[], tuple[Tensor, ...]]:
        def run() -> tuple[Tensor, ...]:
            head.get_buffer("margin.t").fill_(0.3)
            loss = head(embeddings, labels).loss
            gradients = torch.autograd.grad(loss, [embeddings, head.get_parameter("centres")])
            return loss.detach(), *gradients

        return run

    return [step(plain), step(ours)]


def _check_gradients(expected: tuple[Tensor, ...], actual: tuple[Tensor, ...]) -> None:
    for want, got in zip(expected, actual, strict=True):
        assert (got - want).abs().max() <= 1e-4 * want.abs().max()


def face_index_8_workers(device: torch.device, scratch: Path) -> Case:
    """A list of five million images, read by eight loader workers, against a list of tuples."""
    listed = scratch / "train.txt"
    with listed.open("w") as file:
        for number in range(LIST_ENTRIES):
            person = number * CLASSES // LIST_ENTRIES
            file.write(f"images/m.{person:07x}/{number:08d}-FaceId-0.jpg {person}\n")
    first = scratch / "images/m.0000000/00000000-FaceId-0.jpg"
    first.parent.mkdir(parents=True)
    first.touch()

    def read_through(entry: Callable[[int], tuple[str, int]]) -> tuple[list, float]:
        """Every worker reads entries from all over the index, as in a shuffled epoch."""

        def read(start: int) -> tuple[Any, int, float]:
            before = process_mb("Private_Dirty", "smaps_rollup")
            for index in range(start, LIST_ENTRIES, 101):
                last = entry(index)
            return last, os.getpid(), process_mb("Private_Dirty", "smaps_rollup") - before

        results = list(load_in_workers(read, range(8), torch.device("cpu"), 8))
        copied = sum(growth for _, process, growth in results if process != os.getpid())
        return [last for last, _, _ in results], copied

    def tuples() -> tuple[list, float]:
        with listed.open() as file:
            rows = [(path, int(label)) for path, label in (line.rsplit(" ", 1) for line in file)]
        return read_through(rows.__getitem__)

    def packed() -> tuple[list, float]:
        files = read_labelled_list(listed, IMAGE_SUFFIXES)
        return read_through(lambda index: (files.paths[index], int(files.labels[index])))

    def check(expected: tuple[list, float], actual: tuple[list, float]) -> None:
        assert actual[0] == expected[0]

    return Case(tuples, packed, check, repeats=1, other_processes_mb=lambda result: result[1])


CASES = [face_head, face_head_in_a_run, face_head_peer]
CPU_CASES = [face_index_8_workers]
