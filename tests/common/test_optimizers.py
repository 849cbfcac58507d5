import torch
from torch import nn

from common.optimizers import FusedSGD
from common.precision import Precision, use_channels_last
from common.runtime.updates import Updater
from common.shards import load_whole_state

SETTINGS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}


def step(layer, optimizer):
    layer(torch.linspace(-1, 1, 75).view(1, 3, 5, 5)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_momentum_from_another_memory_layout_continues_as_torchs_sgd():
    plain, ours = nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3)
    step(plain, oracle := torch.optim.SGD(plain.parameters(), **SETTINGS))
    ours.load_state_dict(plain.state_dict())
    use_channels_last(ours)
    load_whole_state(fused := FusedSGD(ours.parameters(), **SETTINGS), oracle.state_dict())
    for _ in range(2):
        step(plain, oracle)
        step(ours, fused)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_an_overflow_in_the_first_step_leaves_no_momentum():
    weight, updater = nn.Parameter(torch.ones(999)), Updater(Precision("fp16", torch.device("cpu")))
    optimizer = FusedSGD([weight], lr=0.1, momentum=0.9)
    for factor in (1e36, 2.0):
        updater.backward(factor * weight[0] + 7 * weight[1:].sum())
        updater.update(optimizer)
    torch.testing.assert_close(weight.detach(), torch.tensor([0.8] + [0.3] * 998))
