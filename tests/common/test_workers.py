import gc
import multiprocessing
import os
import signal
import threading

import pytest
import torch

from common.runtime.devices import freezing_live_objects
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


def reset_connection():
    raise ConnectionResetError


class LastBatch:
    """Its worker's socket has closed when it arrives, and the worker ends a moment later."""

    def __init__(self, _):
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()

    def __reduce__(self):
        return reset_connection, ()


def test_a_worker_that_dies_while_it_hands_over_a_batch_is_named_as_the_cause():
    with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid"):
        list(load_in_workers(LastBatch, [0], torch.device("cpu"), workers=1))


def test_workers_end_although_an_error_keeps_their_loader_alive():
    before = set(multiprocessing.active_children())
    with pytest.raises(ZeroDivisionError) as kept:
        list(load_in_workers(lambda key: 1 / key, [1, 0, 2], torch.device("cpu"), workers=2))
    assert kept.tb and set(multiprocessing.active_children()) <= before
