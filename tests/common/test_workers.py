import gc

import torch

from common.allocator import freezing_live_objects
from common.workers import load_in_workers

INDEX = [["a sample"]]


def collector_visits_index(_):
    return any(tracked is INDEX for tracked in gc.get_objects())


def test_a_workers_collector_leaves_what_it_inherited_shared():
    cpu = torch.device("cpu")
    assert list(load_in_workers(collector_visits_index, [0], cpu, workers=1)) == [False]
    assert list(load_in_workers(collector_visits_index, [0], cpu, workers=0)) == [True]


def test_a_ranks_collector_leaves_it_shared_until_the_run_ends():
    with freezing_live_objects():
        assert not collector_visits_index(0)
    assert collector_visits_index(0)
