"""Benchmarks of what all tasks share."""

from pathlib import Path

import torch

from common.checkpoint import read_torch_file, save_checkpoint
from common.checkpointer import Checkpointer
from common.run_folder import RunFolder
from face.backbones import build_backbone
from face.options import Config

from .measure import Case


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


CASES = [checkpoint_pause]
