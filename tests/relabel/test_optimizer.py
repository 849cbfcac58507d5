import copy

import timm.optim
import torch
from torch import nn

from relabel.optimizer import AdamP


def test_adamp_steps_as_timms_does_and_continues_from_its_state():
    """A BN frees each filter's length, a group norm only the whole's, and the last layer none."""
    theirs = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 1, bias=False), nn.GroupNorm(1, 8), nn.Flatten(), nn.Linear(72, 2)),
    ).double()
    images = torch.randn(16, 3, 5, 5).double()

    def step(model, optimizer):
        optimizer.param_groups[0]["lr"] = 0.01
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()

    reference = timm.optim.AdamP(theirs.parameters(), weight_decay=0.1, nesterov=True)
    for _ in range(2):  # from no state, and then from timm's
        ours = copy.deepcopy(theirs)
        optimizer = AdamP(ours.parameters(), (0.9, 0.999), 0.1)
        optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
        for _ in range(5):
            step(theirs, reference), step(ours, optimizer)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
