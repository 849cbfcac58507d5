"""train.py, with each rank checking after every move that its centres are everybody's."""

import torch

from common.config import load_config
from common.distributed import gather_objects
from deepfake.independence import IndependenceLoss
from deepfake.options import Config
from deepfake.train import train

move_centres = IndependenceLoss.move_centres


def checked(self, regional, labels):
    pull = (regional.detach() - self.centres)[labels == 0].sum(0) / len(labels)
    own = self.centres + self.alpha * pull
    moved = move_centres(self, regional, labels)
    all_moved, all_stored = zip(*gather_objects((own, self.centres)), strict=True)
    assert torch.equal(moved, self.centres) and moved.requires_grad == regional.requires_grad
    assert all(torch.equal(stored, self.centres) for stored in all_stored)
    torch.testing.assert_close(self.centres, torch.stack(all_moved).mean(0))
    return moved


if __name__ == "__main__":
    IndependenceLoss.move_centres = checked
    train(load_config(Config))
