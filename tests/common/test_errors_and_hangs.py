"""A run keeps its healthy steps when something fails or hangs, and never saves spoilt ones."""

import json
import os
import signal
import time
from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch

from common.config import load_config
from common.distributed import rank, world_size
from common.errors import Hang, UserError, require
from common.inference import Inference
from common.options import CommonConfig
from common.run import Run
from common.script import run_script
from common.shards import sharded_parameter
from tests.processes import assert_same_bits, checkpoint, history, our_errors, run, summary

from .toy import Points

SCRIPT = ("-m", "tests.common.test_errors_and_hangs")
HANG_MINUTES = 0.03


@dataclass(frozen=True, kw_only=True)
class Config(CommonConfig):
    TASK = "toy"
    FREE_ON_RESUME: ClassVar = CommonConfig.FREE_ON_RESUME | {"fault", "at"}

    steps: int | None = 24
    log_every: int = 1
    checkpoint_every: int | None = 1000
    validate_every: int | None = 12
    val_fraction: float = 0.1
    fault: str = ""
    """What happens on the last rank."""
    at: int = 9
    """After so many steps."""


class Faulty(Points):
    """With a batch of 24 an epoch is one step, so a sample knows its step."""

    def __init__(self, cfg, is_faulty):
        super().__init__(24)
        self.fault, self.at = cfg.fault * is_faulty, cfg.at

    def load(self, draw):
        if draw.epoch == self.at:
            require(self.fault != "data", "The disk is gone. Mount it.")
            assert self.fault != "bug"
            if self.fault in ("worker dies", "worker stops"):
                os.kill(os.getpid(), signal.SIGKILL if "dies" in self.fault else signal.SIGSTOP)
            if self.fault == "slow disk":
                time.sleep(1000)
        return super().load(draw)

    def __getitem__(self, index):
        require(self.fault != "validation", "point0 is empty. Replace it.")
        if self.fault == "validation's worker stops":
            os.kill(os.getpid(), signal.SIGSTOP)
        return torch.ones(4)


def train(cfg):
    with Run(cfg) as run:
        points = Faulty(cfg, rank() == world_size() - 1)
        fault, loader = points.fault, run.loader(points)
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
        model.rows = sharded_parameter(torch.ones(6 // world_size(), 3), 6)
        model.register_buffer("mask", torch.tensor(-torch.inf))
        optimizer = torch.optim.SGD(run.prepare(model).parameters(), 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        run.restore(model=model, optimizer=optimizer, scheduler=scheduler)
        for step in run.steps(loader):
            if step.index == cfg.at and fault == "rank stops":
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(1000 * (step.index == cfg.at and fault == "rank sleeps"))
            time.sleep(90 * HANG_MINUTES * (step.index == 0 and fault == "slow but healthy"))
            for inputs, labels in step.micro_batches():
                with run.autocast():
                    logits = model(inputs) * model.rows.mean(0)
                if fault == "gradient" and step.index >= cfg.at:
                    logits.register_hook(lambda gradient: gradient * torch.nan)
                run.backward(loss := torch.nn.functional.cross_entropy(logits, labels))
                run.log(loss=loss)
            run.update(optimizer)
            if step.validates:
                with run.evaluating(model):
                    require(fault != "own validation", "This rank alone fails. Mend it.")
                    time.sleep(90 * HANG_MINUTES * (step.index == 11 and "healthy" in fault))
                    outputs = Inference(run.device, 4, cfg.workers).map(model, points).batches
                run.report({"loss": float(torch.cat(outputs).square().mean())})
            scheduler.step()  # a failed validation has skipped this


def train_here(out, **options):
    train(Config(out=out, device="cpu", **{"workers": 0} | options))
    return out


def assert_same_run(folder, expected):
    assert_same_bits(checkpoint(folder), checkpoint(expected), "model", "optimizer")
    assert history(folder) == history(expected)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("alone"))


@pytest.fixture(scope="module")
def undisturbed_on_three(tmp_path_factory):
    run(*SCRIPT, "--out", out := tmp_path_factory.mktemp("three"), ranks=3)
    return out


@pytest.mark.parametrize(
    ("fault", "workers", "error", "message", "steps"),
    [
        ("data", 0, UserError, "disk is gone", [9]),
        ("bug", 2, AssertionError, "", [9]),
        ("validation", 0, UserError, "point0 is empty", [12]),
        ("worker dies", 1, RuntimeError, "DataLoader worker", range(6, 10)),
        ("worker stops", 2, Hang, r"worker 1 \(pid \d+\) of rank 0 .* is stuck", range(5, 10)),
        ("validation's worker stops", 1, Hang, "worker 0 .* is stuck", [12]),
    ],
)
def test_a_fault_saves_first_and_changes_no_bit(
    fault, workers, error, message, steps, undisturbed, tmp_path
):
    with pytest.raises(error, match=message or None):
        train_here(tmp_path, fault=fault, workers=workers, hang_minutes=HANG_MINUTES)
    assert summary(tmp_path)["status"] == "failed"
    assert checkpoint(tmp_path)["step"] in steps
    assert_same_run(train_here(tmp_path), undisturbed)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "workers", "message", "steps"),
    [
        ("data", 0, "The disk is gone", (8, 9)),
        ("validation", 0, "point0 is empty", [12]),
        pytest.param("bug", 0, "AssertionError", (8, 9), marks=slow),
        pytest.param("own validation", 0, "This rank alone fails", [11], marks=slow),
        pytest.param("worker dies", 1, "A loader worker died", range(4, 10), marks=slow),
        pytest.param("worker stops", 1, "of rank 2 on", range(4, 10), marks=slow),
        pytest.param("slow disk", 1, "of rank 2 on", (8, 9), marks=slow),
    ],
)
def test_one_ranks_fault_makes_all_save(
    fault, workers, message, steps, undisturbed_on_three, tmp_path
):
    flags = ["--out", tmp_path, "--workers", workers, "--hang-minutes", 0.1]
    # Without log lines, the ranks never wait for each other's votes.
    output = run(*SCRIPT, *flags, "--fault", fault, "--log-every", 99, ranks=3, succeeds=False)
    (error,) = our_errors(output)
    assert message in error
    assert ("Traceback" in output) == (fault == "bug")
    assert ("in load" in output) == (fault in ("bug", "slow disk"))  # the worker's stack
    assert checkpoint(tmp_path)["step"] in steps
    run(*SCRIPT, *flags, ranks=3)
    assert_same_bits(checkpoint(tmp_path), checkpoint(undisturbed_on_three), "model", "optimizer")
    assert history(tmp_path, "val") == history(undisturbed_on_three, "val")


@pytest.mark.parametrize("at", [1, 2])
def test_a_fault_right_after_the_start_is_heard_in_time_too(at, tmp_path):
    flags = ["--out", tmp_path, "--fault", "data", "--at", at, "--log-every", 99]
    run(*SCRIPT, *flags, ranks=2, succeeds=False)
    assert checkpoint(tmp_path)["step"] in (1, at)


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [("rank stops", "does not answer"), pytest.param("rank sleeps", "is stuck", marks=slow)],
)
def test_a_stuck_rank_is_named_and_the_run_ends(fault, verdict, undisturbed_on_three, tmp_path):
    flags = ["--out", tmp_path, "--checkpoint-every", 4, "--hang-minutes", 0.05]
    output = run(*SCRIPT, *flags, "--fault", fault, ranks=3, succeeds=False, timeout=120)
    (error,) = our_errors(output)
    assert f"rank 2 on {os.uname().nodename} {verdict}" in error
    log = (tmp_path / "log.txt").read_text()
    assert "Rank 0, 1 is in a backward pass" in log and "run.backward(" in log
    assert ("time.sleep(1000" in log) == (fault == "rank sleeps")
    assert error == f"error: {summary(tmp_path)['error']}"
    run(*SCRIPT, *flags, ranks=3)
    assert_same_run(tmp_path, undisturbed_on_three)


def test_a_lone_process_that_is_stuck_loading_saves(undisturbed, tmp_path):
    flags = ["--out", tmp_path, "--workers", 0, "--hang-minutes", HANG_MINUTES]
    output = run(*SCRIPT, *flags, "--fault", "slow disk", succeeds=False, timeout=120)
    assert "is stuck, waiting for data, after 9 step(s)" in our_errors(output)[0]
    assert checkpoint(tmp_path)["step"] == 9
    assert_same_run(train_here(tmp_path), undisturbed)


@pytest.mark.slow
def test_a_slow_start_and_a_slow_validation_are_no_hang(tmp_path):
    flags = ["--out", tmp_path, "--hang-minutes", HANG_MINUTES, "--fault", "slow but healthy"]
    run(*SCRIPT, *flags, ranks=2)
    assert summary(tmp_path)["status"] == "finished"


def test_a_hung_job_is_requeued_unless_it_keeps_hanging_at_one_checkpoint(tmp_path, monkeypatch):
    requeued = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("common.cluster.requeue", lambda warned: requeued.append(warned))
    for saved_step in (3, 3, 3, 4):
        with Run(Config(out=tmp_path, device="cpu")) as a_run:
            a_run._checkpointer.saved_step = saved_step
            a_run._reporter.requeue_after_hang()
    assert len(requeued) == 3
    assert "hung 3 times" in (tmp_path / "log.txt").read_text()
    assert json.loads((tmp_path / "hangs.json").read_text())["hangs"] == 1


def test_nan_gradients_never_reach_a_checkpoint(tmp_path):
    with pytest.raises(UserError, match=r"model\.rows, .* became NaN .* still holds step 9"):
        train_here(tmp_path, fault="gradient", checkpoint_every=1, max_steps=10)
    assert checkpoint(tmp_path)["step"] == 9


@pytest.mark.parametrize(("at", "steps", "skipped"), [(3, 40, 17), (0, 12, 12)])
def test_fp16_stops_when_its_updates_are_all_skipped(at, steps, skipped, tmp_path):
    with pytest.raises(UserError, match=f"{skipped} updates were skipped and the loss scale fell"):
        train_here(tmp_path, fault="gradient", at=at, steps=steps, precision="fp16")
    rows = history(tmp_path, "train")
    assert rows[-1]["loss_scale"] == 2 ** (16 - sum(row["skipped_steps"] for row in rows))
    assert rows[-1]["skipped_steps"] == 1


if __name__ == "__main__":
    run_script(lambda: train(load_config(Config)))
