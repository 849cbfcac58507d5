import pytest
import torch
import torch.nn.functional as F
from torch import nn

from common.precision import Precision
from common.runtime.updates import Updater
from face.partial_fc import RowwiseAdamW, RowwiseSGD

SETTINGS = {"lr": 0.1, "weight_decay": 0.1}
PAIRS = {
    "sgd": (RowwiseSGD, torch.optim.SGD, {"momentum": 0.9}),
    "adamw": (RowwiseAdamW, torch.optim.AdamW, {"fused": True}),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", PAIRS)
def test_rows_of_several_micro_batches_move_as_in_torch_and_not_after_an_overflow(name, precision):
    our_kind, their_kind, more = PAIRS[name]
    start, drawn = torch.randn(5, 3), [torch.tensor([0, 2]), torch.tensor([2, 3])]
    ours, plain, bias = (nn.Parameter(each.clone()) for each in (start, start, start[0]))
    rowwise, oracle = (
        our_kind([ours, bias], **SETTINGS, **more),
        their_kind([plain], **SETTINGS, **more),
    )
    updater = Updater(Precision(precision, torch.device("cpu")), accumulate=2)
    for factor in (1, 1e36, 1) if precision == "fp16" else (1, 1):
        for rows in drawn:
            updater.backward(factor * F.embedding(rows, ours, sparse=True).sin().sum() + bias.sum())
        updater.update(rowwise)
    for _ in range(2):
        oracle.zero_grad()
        (plain[torch.cat(drawn)].sin().sum() / 2).backward()
        oracle.step()
    torch.testing.assert_close(ours[[0, 2, 3]], plain[[0, 2, 3]])
    assert torch.equal(ours[[1, 4]], start[[1, 4]])


def test_with_every_row_sampled_adamw_is_torchs():
    start = torch.randn(6, 4)
    ours, plain = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    rowwise = RowwiseAdamW([ours], **SETTINGS, fused=True)
    oracle = torch.optim.AdamW([plain], **SETTINGS)
    for _ in range(5):
        F.embedding(torch.randperm(6), ours, sparse=True).sin().sum().backward()
        plain.sin().sum().backward()
        for optimizer in (rowwise, oracle):
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(rowwise.state[ours], oracle.state[plain])
