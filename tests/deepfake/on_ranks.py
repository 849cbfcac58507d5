"""train.py, with each rank checking after every move that its centres are everybody's."""

import torch

from common.config import load_config
from common.distributed import gather_objects
from deepfake.independence import IndependenceLoss
from deepfake.options import Config
from deepfake.train import train

move_centres = IndependenceLoss.move_centres


def checked(self, regional, labels):
    moved = move_centres(self, regional, labels)
    all_moved, all_stored = zip(*gather_objects((moved.detach(), self.centres)), strict=True)
    assert all(torch.equal(stored, self.centres) for stored in all_stored)
    torch.testing.assert_close(self.centres, torch.stack(all_moved).mean(0))
    return moved


if __name__ == "__main__":
    IndependenceLoss.move_centres = checked
    train(load_config(Config))
