"""Checks of the gradients' exchange and of the loop's collectives, which test_exchange.py runs."""

import copy
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from common import distributed
from common.distributed import gather_objects, rank, world_size
from common.errors import UserError
from common.run import Run
from common.runtime import updates

from .plain_average import average_gradients
from .toy import Config, Points


class Net(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width))
        self.out, self.rare, self.unused = nn.Linear(width, 1), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, points):
        return self.out(self.body(points)).square().mean()


def once(model, step, backward):
    for points, _ in step.micro_batches():
        backward(model(points))


def twice(model, step, backward):
    for points, _ in step.micro_batches():
        backward(model(points))
        backward(model(2 * points))


def unequally_often(model, step, backward):
    for points, _ in step.micro_batches():
        for factor in range((rank() + step.index) % 3):
            backward(model(factor + points))


def once_more_in_some_steps(model, step, backward):
    once(model, step, backward)
    if step.index % 2:
        backward(model.out.weight.square().sum() * rank())


def once_for_all_micro_batches(model, step, backward):
    backward(sum(model(points) for points, _ in step.micro_batches()))


def with_a_branch_on_one_rank(model, step, backward):
    for number, (points, _) in enumerate(step.micro_batches()):
        backward(model(points) + (model.rare(points).sum() if rank() == 1 and not number else 0))


def with_torchs_own_backward_too(model, step, backward):
    once(model, step, backward)
    model(step.batches[0][0] + 1).backward()


def with_gradients_set_by_hand(model, step, backward):
    weight = model.out.weight
    (weight.grad,) = torch.autograd.grad(model(step.batches[0][0]), weight)


def through_a_reentrant_checkpoint(model, step, backward):
    for points, _ in step.micro_batches():
        hidden = checkpoint(model.body, points.requires_grad_(), use_reentrant=True)
        backward(model.out(hidden).square().mean())


def thawing_a_layer(model, step, backward):
    model.body.requires_grad_(step.index >= 2)
    once(model, step, backward)


PROGRAMS = [
    *(once, twice, unequally_often, once_more_in_some_steps, once_for_all_micro_batches),
    *(with_a_branch_on_one_rank, with_torchs_own_backward_too, with_gradients_set_by_hand),
    *(through_a_reentrant_checkpoint, thawing_a_layer),
]


def train(name, program, width=16, **options):
    """The weights after five steps, and those of a twin whose gradients are averaged plainly."""
    options = {"steps": 5, "accumulate": 2, "checkpoint_every": 99, "workers": 0} | options
    with Run(Config(out=Path(sys.argv[1], name), device="cpu", **options)) as run:
        loader, model = run.loader(Points(240)), run.prepare(Net(width))
        twin = copy.deepcopy(model)
        ours, theirs = (torch.optim.SGD(m.parameters(), 0.1, 0.9, 0, 0.1) for m in (model, twin))
        run.restore(model=model, optimizer=ours)
        for step in run.steps(loader):
            program(model, step, run.backward)
            run.update(ours)
            if program in PROGRAMS:
                program(twin, step, lambda loss: (loss / 2).backward())
                average_gradients(twin.parameters())
                theirs.step()
                theirs.zero_grad()
    return model.state_dict(), twin.state_dict()


def every_program_gets_the_mean_gradient_and_resumes_exactly():
    for program in PROGRAMS:
        weights, expected = train(program.__name__, program)
        torch.testing.assert_close(weights, expected, msg=program.__name__)
        for theirs in gather_objects(weights):
            torch.testing.assert_close(theirs, weights, rtol=0, atol=0, msg=program.__name__)
        train(f"{program.__name__} resumed", program, max_steps=3)
        resumed, _ = train(f"{program.__name__} resumed", program)
        torch.testing.assert_close(resumed, weights, rtol=0, atol=0, msg=program.__name__)


def an_optimizer_that_restore_lacks_gets_the_mean_gradient_and_resumes_exactly():
    def weights(name, **options):
        cfg = Config(out=Path(sys.argv[1], name), device="cpu", steps=5, workers=0, **options)
        with Run(cfg) as run:
            loader, model = run.loader(Points(240)), run.prepare(Net())
            twin, known = copy.deepcopy(model), torch.optim.SGD(model.body.parameters(), 0.1)
            run.restore(model=model, optimizer=known)
            unknown = torch.optim.SGD(model.out.parameters(), 0.1)
            theirs = torch.optim.SGD(twin.parameters(), 0.1)
            for step in run.steps(loader):
                once(model, step, run.backward)
                run.update(known)
                run.update(unknown)
                once(twin, step, torch.Tensor.backward)
                average_gradients(twin.parameters())
                theirs.step()
                theirs.zero_grad()
        return model.state_dict(), twin.state_dict()

    ours, expected = weights("unknown")
    torch.testing.assert_close(ours, expected)
    weights("unknown resumed", max_steps=3)
    torch.testing.assert_close(weights("unknown resumed")[0], ours, rtol=0, atol=0)


def bf16_sends_half_the_bytes_for_nearly_the_same_step():
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        weights, expected = train("bf16", once, exchange_precision="bf16")
    assert sum(call.args[0].dtype == torch.bfloat16 for call in all_reduce.call_args_list) >= 5
    torch.testing.assert_close(weights, expected, rtol=0, atol=2e-3)
    assert not torch.allclose(weights["out.weight"], expected["out.weight"], rtol=0, atol=1e-6)


def most_bytes_leave_before_the_backward_pass_ends():
    events, build = [], updates.DistributedDataParallel

    def send(group, bucket):
        events.append(bucket.buffer().nbytes)
        return allreduce_hook(group, bucket)

    def watched(module, **options):
        ddp = build(module, bucket_cap_mb=0.5, **options)
        ddp.register_comm_hook(options["process_group"], send)
        return ddp

    def program(model, step, backward):
        events.clear()
        for points, _ in step.micro_batches():
            first = model.body[0](points)
            first.register_hook(lambda _: events.append("first layer"))
            backward(model.out(model.body[1:](first)).mean())
        before, after = events[1 : (last := events.index("first layer", 1))], events[last + 1 :]
        assert events[0] == "first layer"  # nothing leaves during the first micro-batch
        assert after and before, events

    def deep(width):
        layers = (nn.Linear(width, width) for _ in range(6))
        return nn.ModuleDict(
            {"body": nn.Sequential(nn.Linear(4, width), *layers), "out": nn.Linear(width, 1)}
        )

    with (
        mock.patch.object(updates, "DistributedDataParallel", watched),
        mock.patch.dict(globals(), Net=deep),
    ):
        train("overlap", program, width=400)
    assert sum(events[1 : events.index("first layer", 1)]) > 0.7 * 6 * 4 * 400**2


def no_step_waits_for_a_collective_on_the_host():
    """Rank 0 lingers at the end of a step until every other rank has begun the next one."""
    store, update = dist.PrefixStore("lingering", distributed.shared_store()), Run.update
    blocking = []

    def program(model, step, backward):
        store.set(f"{rank()} began {step.index}", "")
        blocking.append(sum(not c.kwargs.get("async_op") for c in all_reduce.call_args_list))
        once(model, step, backward)

    def update_and_linger(run, optimizer):
        update(run, optimizer)
        if rank() == 0 and run.step < 4:
            others = [f"{other} began {run.step + 1}" for other in range(1, world_size())]
            store.wait(others, timedelta(seconds=30))

    with (
        mock.patch.object(Run, "update", update_and_linger),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        train("lingering", program)
    assert len(set(blocking[1:])) == 1, blocking


def a_vote_counts_one_round_later_or_at_once():
    ballot = distributed.AsyncFlags()
    assert ballot.reduce(rank() == 1, False) == [False, False]
    assert ballot.reduce(False, rank() == 2) == [True, True]
    assert ballot.reduce(False, False) == [False, False]
    assert ballot.reduce(False, rank() == 0, wait=True) == [False, True]


def a_rank_that_suddenly_calls_backward_more_often_is_refused():
    weight = nn.Parameter(torch.ones(1))
    one = updates.Exchange(lambda: [weight], torch.device("cpu"), passes=1)
    for extra in (False, rank() == 1):
        one.begin_step()
        for _ in range(1 + extra):
            one.backward(weight.sum())
        if not extra:
            with one.averaged([weight]):
                weight.grad = None
    if rank() == 1:
        with (
            mock.patch.object(updates, "_PATIENCE", timedelta(seconds=0.2)),
            pytest.raises(UserError, match="equally often on all ranks"),
            one.averaged([weight]),
        ):
            pass
    distributed.barrier()
    if rank() != 1:  # end the meeting that it asked for
        dist.barrier(one._meeting)
    one.close()


CHECKS = [
    every_program_gets_the_mean_gradient_and_resumes_exactly,
    an_optimizer_that_restore_lacks_gets_the_mean_gradient_and_resumes_exactly,
    bf16_sends_half_the_bytes_for_nearly_the_same_step,
    most_bytes_leave_before_the_backward_pass_ends,
    no_step_waits_for_a_collective_on_the_host,
    a_vote_counts_one_round_later_or_at_once,
    a_rank_that_suddenly_calls_backward_more_often_is_refused,
]

if __name__ == "__main__":
    with distributed.process_group("cpu"), mock.patch("common.runtime.history.History.draw"):
        for check in CHECKS:
            check()
            print(f"{check.__name__} holds on rank {rank()}", flush=True)
