"""Benchmarks of what all tasks share."""

import contextlib
import dataclasses
import itertools
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from common.checkpoint import read_torch_file, save_checkpoint
from common.config import config_from_recipe
from common.run import Run
from common.runtime.checkpointer import Checkpointer
from common.runtime.run_folder import RunFolder
from common.schedules import set_lr
from face.backbones import build_backbone
from face.heads import CurricularFace, Head
from face.options import Config
from face.train import build_optimizer

from .measure import Case

_OPEN_RUNS = contextlib.ExitStack()  # they last as long as the case's process


def checkpoint_pause(device: torch.device, scratch: Path) -> Case:
    """How long training waits while IR-101 and its momentum are saved."""
    model = build_backbone("ir_101", 512).to(device)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.randn_like(parameter)
    folder = RunFolder(scratch)
    checkpointer = Checkpointer(Config(), folder)
    checkpointer.restore({"model": model, "optimizer": optimizer})

    def save_and_wait() -> None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        save_checkpoint(scratch / "plain.pt", state)

    def check(*_: None) -> None:
        checkpointer.wait()
        expected, actual = read_torch_file(scratch / "plain.pt"), read_torch_file(folder.last)
        torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0)

    return Case(save_and_wait, lambda: checkpointer.save(1, []), check, settle=checkpointer.wait)


def loop_cost(device: torch.device, scratch: Path) -> Case:
    """Ten steps of the face demo inside `Run`, with a log line, against a bare loop."""
    recipe = config_from_recipe(Config, "demo")
    every = {"log_every": 10, "checkpoint_every": 10**6, "steps": 10**6}
    cfg = dataclasses.replace(recipe, out=scratch, device=device.type, **every)  # type: ignore[arg-type]
    run = _OPEN_RUNS.enter_context(Run(cfg))
    model = run.prepare(build_backbone(cfg.backbone, cfg.embedding_size))
    head = Head(240, cfg.embedding_size, CurricularFace(cfg.scale)).to(device)
    optimizer = build_optimizer(Config(), model, head)
    run.restore(model=model, head=head, optimizer=optimizer)
    images = torch.randn(cfg.batch_size, 112, 112, 3, device=device).movedim(3, 1)
    labels = torch.arange(cfg.batch_size, device=device)
    loader = mock.Mock(steps_per_epoch=10**6, unreported={}, unreadable=set())
    loader.steps = lambda start, stop: ([(images, labels)] for _ in range(start, stop))
    steps = run.steps(loader)

    def bare() -> Tensor:
        for _ in range(10):
            with run.autocast():
                loss = head(model(images), labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def ours() -> Tensor:
        for step in itertools.islice(steps, 10):
            set_lr(optimizer, 0.0)
            for batch in step.micro_batches():
                with run.autocast():
                    loss, top1, top5 = head(model(batch[0]), batch[1])
                run.backward(loss)
                run.log(loss=loss, top1=top1, top5=top5)
            run.update(optimizer)
            run.log(lr=0.0, t=head.get_buffer("margin.t"))
        return loss.detach()

    def check(expected: Tensor, actual: Tensor) -> None:
        assert abs(actual - expected) < 0.1 * expected  # dropout differs

    return Case(bare, ours, check, repeats=41)


CASES = [checkpoint_pause, loop_cost]
