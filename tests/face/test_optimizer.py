import pytest
import torch
import torch.nn.functional as F
from torch import nn

from common.precision import Precision
from common.runtime.updates import Updater
from face.optimizer import RowwiseSGD

SETTINGS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_rows_of_several_micro_batches_move_as_in_plain_sgd_and_not_after_an_overflow(precision):
    start, drawn = torch.randn(5, 3), [torch.tensor([0, 2]), torch.tensor([2, 3])]
    ours, plain, bias = (nn.Parameter(each.clone()) for each in (start, start, start[0]))
    rowwise, oracle = RowwiseSGD([ours, bias], **SETTINGS), torch.optim.SGD([plain], **SETTINGS)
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
