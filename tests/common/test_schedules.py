import pytest
import torch
from torch.optim import lr_scheduler

from common import schedules

CASES = {
    "step": (schedules.stepwise(0.5, [10, 18]), lambda o: lr_scheduler.MultiStepLR(o, [10, 18])),
    "cosine": (
        schedules.cosine(0.5, 30, 0.01),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 30, 0.01),
    ),
    "linear": (schedules.linear(0.5, 30), lambda o: lr_scheduler.LinearLR(o, 1.0, 0.0, 30)),
    "exponential": (schedules.exponential(0.5, 0.9, 2), lambda o: lr_scheduler.StepLR(o, 2, 0.9)),
    "warm-up": (
        schedules.with_warmup(schedules.cosine(0.5, 30, start=5), 5, start=0.05),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o, 0.1, 1.0, 5), lr_scheduler.CosineAnnealingLR(o, 25)], [5]
        ),
    ),
}


@pytest.mark.parametrize(("ours", "build"), CASES.values(), ids=CASES)
def test_a_schedule_equals_torchs_stateful_one(ours, build):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    theirs = build(optimizer)
    for step in range(30):
        assert ours(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_a_group_may_scale_the_rate():
    groups = [{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)], "lr_scale": 0.1}]
    optimizer = torch.optim.SGD(groups)
    schedules.set_lr(optimizer, 2.0)
    assert [group["lr"] for group in optimizer.param_groups] == [2.0, 0.2]
