"""Checks of the collectives, which test_distributed.py runs under torchrun."""

import sys
from contextlib import closing
from pathlib import Path

import torch
from torch import nn

from common import distributed
from common.distributed import all_gather, all_sum, rank, share_of, world_size
from common.inference import Inference
from common.meters import Averager
from common.precision import Precision
from common.runtime.updates import Exchange, Updater
from common.shards import load_whole_state, sharded_parameter, whole_state

CPU = torch.device("cpu")


def the_averager_pools_sums_and_counts():
    averager = Averager()
    if rank() > 0:
        averager.add(rank(), value=torch.tensor(10.0 * rank()))
    assert averager.result() == {"value": (1 * 10 + 2 * 20) / 3}


def gathering_and_summing_are_differentiable():
    x = torch.tensor([rank() + 1.0], requires_grad=True)
    ((rank() + 1) * (all_gather(x).prod() + all_sum(x))).backward()
    assert x.grad == 6 * (6 / (rank() + 1) + 1)


def gradients_are_averaged_although_some_ranks_lack_them():
    everywhere, somewhere, nowhere = (nn.Parameter(torch.ones(2, 2, 2, 2)) for _ in range(3))
    values = torch.arange(16.0).view(2, 2, 2, 2)
    everywhere.grad = (values * rank()).to(memory_format=torch.channels_last)
    if rank() == 1:
        somewhere.grad = 3 * values
    with (
        closing(Exchange(list, CPU, 1)) as exchange,
        exchange.averaged([everywhere, somewhere, nowhere]),
    ):
        torch.testing.assert_close([everywhere.grad, somewhere.grad], [values, values])
    assert nowhere.grad is None


def an_overflow_in_one_shard_skips_the_step_on_all_ranks():
    shared, shard = nn.Parameter(torch.ones(1)), sharded_parameter(torch.ones(1), world_size())
    optimizer, exchange = torch.optim.SGD([shared, shard], lr=1), Exchange(list, CPU, 1)
    updater = Updater(Precision("fp16", CPU), exchange=exchange)
    updater.backward((shared + shard * (1e36 if rank() == 1 else 1)).sum())
    updater.update(optimizer)
    assert shared == shard == 1
    assert updater.losses_were_finite()
    updater.backward(shared.sum())
    updater.update(optimizer)
    assert shared == 0
    exchange.close()


def shards_are_stored_whole_and_loaded_in_part():
    whole, rows = torch.arange(100_000.0).view(-1, 2), share_of(50_000)
    module = nn.ParameterDict({"rows": sharded_parameter(whole[rows].clone(), len(whole))})
    optimizer = torch.optim.SGD(module.parameters(), lr=0, momentum=0.9)
    module["rows"].grad = -whole[rows]
    optimizer.step()
    states = [whole_state(part, Path(sys.argv[1])) for part in (module, optimizer)]
    if distributed.is_main():
        assert torch.equal(states[0]["rows"], whole)
        assert torch.equal(states[1]["state"][0]["momentum_buffer"], -whole)
    load_whole_state(module, {"rows": 2 * whole})
    load_whole_state(optimizer, {"state": {0: {"momentum_buffer": 3 * whole}}})
    assert torch.equal(module["rows"], 2 * whole[rows])
    assert torch.equal(optimizer.state[module["rows"]]["momentum_buffer"], 3 * whole[rows])


def every_sample_is_evaluated_once():
    for size in (1, 11):
        batches, _ = Inference(CPU, batch_size=2).map(lambda batch: batch, range(size))
        assert torch.cat(batches).tolist() == list(range(size))


CHECKS = [
    the_averager_pools_sums_and_counts,
    gathering_and_summing_are_differentiable,
    gradients_are_averaged_although_some_ranks_lack_them,
    an_overflow_in_one_shard_skips_the_step_on_all_ranks,
    shards_are_stored_whole_and_loaded_in_part,
    every_sample_is_evaluated_once,
]

if __name__ == "__main__":
    with distributed.process_group("cpu"):
        for check in CHECKS:
            check()
            print(f"{check.__name__} holds on rank {rank()}", flush=True)
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not [name for name in threads if "gloo" in name]  # they can abort the exit
