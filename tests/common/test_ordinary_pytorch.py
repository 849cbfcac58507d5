"""A researcher's first edits work with `Run`, or get a message before they cost anything."""

import enum
import random
import runpy
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from common.config import config_from_checkpoint
from common.errors import UnreadableSample, UserError
from common.options import CommonConfig
from common.run import Run
from tests.processes import assert_same_bits, checkpoint, history, run, summary


@dataclass(frozen=True, kw_only=True)
class Config(CommonConfig):
    TASK = "mine"
    epochs: int = 3
    workers: int | None = 0
    device: str = "cpu"


def rows(count=96):
    return TensorDataset(torch.sin(torch.arange(count)[:, None] * torch.arange(1.0, 5)))


def train(cfg, schedule=None, make_optimizer=None, attached=None, after=None, **parts):
    """Twelve steps. `after` is called after each update, and may return True to break."""
    with Run(cfg) as run:
        loader, model = run.loader(rows()), run.prepare(nn.Linear(4, 1))
        optimizer = (make_optimizer or (lambda p: torch.optim.SGD(p, 0.1, 0.9)))(model.parameters())
        if schedule:
            parts["scheduler"] = schedule(optimizer)
        run.restore(model=model, optimizer=optimizer, **parts)
        run.attach(**attached or {})
        for step in run.steps(loader):
            for (batch,) in step.micro_batches():
                run.backward(loss := (model(batch) - 1).square().mean())
            run.update(optimizer)
            run.log(loss=loss)
            if schedule:
                parts["scheduler"].step()
            if after and after(step, optimizer):
                break
    return checkpoint(cfg.out)


def assert_resumes(tmp_path, train=train, config=Config, parts=("model",), **how):
    train(config(out=tmp_path / "resumed", max_steps=5), **how)
    resumed = train(config(out=tmp_path / "resumed"), **how)
    assert_same_bits(resumed, train(config(out=tmp_path / "straight"), **how), *parts)
    return resumed


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 4, 0.1),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 7]),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12),
    "one cycle, with momentum": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.2, 13),
    "NumPy's numbers": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda n: np.cos(n / 9)),
    "in sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.ExponentialLR(optimizer, 0.8)],
        [3],
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
def test_torchs_schedulers_resume_exactly(tmp_path, schedule):
    assert_resumes(tmp_path, schedule=schedule)


def test_a_rate_changed_by_hand_resumes_and_an_edited_setting_takes_effect(tmp_path):
    def halve(step, optimizer):
        optimizer.param_groups[0]["lr"] /= 2

    assert_resumes(tmp_path, after=halve)
    train(Config(out=tmp_path / "edited", max_steps=2), after=halve)
    edited = train(Config(out=tmp_path / "edited"), None, lambda p: torch.optim.SGD(p, 0.1, 0.5))
    (group,) = edited["optimizer"]["param_groups"]
    assert (group["lr"], group["momentum"]) == (0.025, 0.5)


def test_a_scheduler_continues_from_a_checkpoint_that_lacks_the_first_settings(tmp_path):
    stored = train(Config(out=tmp_path / "old", max_steps=5), SCHEDULERS["step"])
    del stored["run"]["first_settings"]
    torch.save(stored, tmp_path / "old/checkpoints/last.pt")
    straight = train(Config(out=tmp_path / "straight"), SCHEDULERS["step"])
    assert_same_bits(train(Config(out=tmp_path / "old"), SCHEDULERS["step"]), straight, "model")


class Shape(enum.Enum):
    ROUND = 1


@dataclass(frozen=True, kw_only=True)
class Rich(Config):
    widths: list[int] = field(default_factory=lambda: [64, 128])
    weights: dict[int, float] = field(default_factory=lambda: {1: 0.5})
    folders: Sequence[Path] = (Path("a"),)
    anything: list = field(default_factory=lambda: ["a", 1])
    shape: Shape = Shape.ROUND
    loosely_typed: int = None


def test_lists_dictionaries_and_enums_are_options(tmp_path):
    stored = assert_resumes(tmp_path, config=Rich)
    assert config_from_checkpoint(Rich, stored, tmp_path) == Rich(
        out=tmp_path / "resumed", folders=[Path("a")]
    )
    with pytest.raises(UserError, match=r"--widths was \[64, 128\] and is now \[64\]"):
        train(Rich(out=tmp_path / "resumed", widths=[64]))


def test_an_option_that_no_checkpoint_can_hold_is_refused_before_any_work(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Odd(Config):
        activation: type = nn.ReLU

    with pytest.raises(UserError, match="cannot hold --activation"):
        train(Odd(out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, stored):
        self.state = stored["state"]


def test_numpys_arrays_and_numbers_can_be_attached_and_restored(tmp_path):
    attached = {"counts": np.array([3, 4]), "more": {"names": np.array(["a"]), "n": np.int64(2)}}
    stored = assert_resumes(tmp_path, attached=attached, mine=Holder((np.eye(2), np.float32(1))))
    assert stored["counts"].tolist() == [3, 4] and stored["more"] == {"names": ["a"], "n": 2}
    train(Config(out=tmp_path / "resumed"), mine=(mine := Holder(None)))
    assert isinstance(mine.state[0], np.ndarray) and mine.state[0].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"attached": {"encoder": Holder(1)}}, r"run.attach\(encoder=...\) holds Python objects"),
        ({"attached": {"step": 3}}, "has a step already"),
        ({"attached": {"model": "resnet"}}, "has a model already"),
        ({"mine": Holder(random.Random())}, "The state of mine holds Python objects"),
        ({"mine": torch.ones(1)}, "needs state_dict and load_state_dict"),
    ],
)
def test_what_a_checkpoint_cannot_hold_is_refused_before_the_first_step(tmp_path, how, message):
    with pytest.raises(UserError, match=message):
        train(Config(out=tmp_path), **how)
    assert history(tmp_path) == []


def test_a_break_keeps_its_steps_and_the_run_can_go_on(tmp_path):
    stopped = train(Config(out=tmp_path / "run"), after=lambda step, _: step.index == 6)
    assert (stopped["step"], summary(tmp_path / "run")["status"]) == (7, "stopped")
    assert history(tmp_path / "run")[-1]["step"] == 7
    straight = train(Config(out=tmp_path / "straight"))
    assert_same_bits(train(Config(out=tmp_path / "run")), straight, "model", "optimizer")


def test_a_break_before_the_update_does_not_count_that_step_and_an_error_saves_nothing(tmp_path):
    def leave(out, how):
        with Run(Config(out=out)) as run:
            model = nn.Linear(4, 1)
            run.restore(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
            for step in run.steps(run.loader(rows())):
                if step.index == 6:
                    return how()
                run.backward(model(step.batches[0][0]).mean())
                run.update(optimizer)

    leave(tmp_path / "returned", lambda: None)
    assert checkpoint(tmp_path / "returned")["step"] == 6
    with pytest.raises(ZeroDivisionError):
        leave(tmp_path / "failed", lambda: 1 / 0)
    assert checkpoint(tmp_path / "failed")["step"] == 4


class Noisy(Dataset):
    """As torchvision's and timm's transforms do, it draws from the global generators."""

    def __init__(self, count, broken=None):
        self.count, self.broken = count, broken

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.broken:
            raise UnreadableSample(f"row{index} is damaged.")
        return torch.tensor([index / 99, torch.rand(()), np.random.random(), random.random()])


def train_on_two(cfg, count=240, seen=None):
    with Run(cfg) as run:
        first, second = run.loader(Noisy(96)), run.loader(Noisy(count, 7), batch_size=2 * 24)
        model = run.prepare(nn.Sequential(nn.Dropout(), nn.Linear(4, 1)))
        run.restore(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)))
        for step in run.steps(first, second):
            for labelled, unlabelled in step.micro_batches():
                (seen if seen is not None else []).append((labelled, unlabelled))
                run.backward((model(labelled) - 1).square().mean() + model(unlabelled).std())
            run.update(optimizer)
    return checkpoint(cfg.out)


def test_two_loaders_feed_every_step_and_resume_exactly(tmp_path, caplog):
    assert_resumes(tmp_path, train_on_two)
    assert (tmp_path / "resumed/log.txt").read_text().count("row7 is damaged") == 1
    assert summary(tmp_path / "resumed")["unreadable"] == 1
    with pytest.raises(UserError, match=r"Loader 2 does not hold .* 240 samples, and is now 241"):
        train_on_two(Config(out=tmp_path / "resumed"), 241)


def test_two_loaders_resume_exactly_on_three_ranks(tmp_path):
    for name, steps in (("straight", 12), ("resumed", 5), ("resumed", 12)):
        run("-m", __name__, tmp_path / name, steps, ranks=3)
    assert_same_bits(checkpoint(tmp_path / "resumed"), checkpoint(tmp_path / "straight"), "model")


def test_the_global_generators_follow_the_seed_and_not_the_workers(tmp_path):
    def draws(name, **options):
        seen, cfg = [], Config(out=tmp_path / name, max_steps=2, **options)
        weights = train_on_two(cfg, seen=seen)["model"]["1.weight"]
        return torch.cat([torch.cat(pair) for pair in seen])[:, 1:], weights

    alone, weights = draws("alone")
    assert len(alone.unique()) == alone.numel()  # no two batches or loaders share their draws
    torch.testing.assert_close(draws("workers", workers=2), (alone, weights), rtol=0, atol=0)
    assert (draws("other", seed=1)[0] != alone).all()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))

    def __len__(self):
        return 5


@pytest.mark.parametrize("dataset", [DataLoader(rows()), Stream(), iter([1])])
def test_data_that_cannot_start_at_any_step_is_refused(tmp_path, dataset):
    with (
        pytest.raises(UserError, match="__len__ and __getitem__"),
        Run(Config(out=tmp_path)) as run,
    ):
        run.loader(dataset)


@pytest.mark.parametrize("backward_passes", [1, 2])
def test_two_optimizers_step_under_fp16_as_in_float32(tmp_path, backward_passes):
    def weights(cfg):
        with Run(cfg) as run:
            model = run.prepare(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
            one, other = (torch.optim.SGD(layer.parameters(), 0.1, 0.5) for layer in model)
            run.restore(model=model, one=one, other=other)
            # The scale doubles after every step, so a gradient unscaled too late is halved.
            if not run.resumed and cfg.precision == "fp16":
                scale = {"scale": 2.0, "growth_interval": 1}
                run._updater.load_state_dict(run._updater.state_dict() | scale)
            for step in run.steps(run.loader(rows())):
                for optimizers in [[one, other]] if backward_passes == 1 else [[one], [other]]:
                    with run.autocast():
                        loss = (model(step.batches[0][0]) - 1).square().mean()
                    run.backward(loss)
                    for optimizer in optimizers:
                        run.update(optimizer)
                one.zero_grad()
        return checkpoint(cfg.out)

    half = assert_resumes(tmp_path, weights, lambda **more: Config(precision="fp16", **more))
    assert half["loss_scale"]["scale"] > 1000
    exact = weights(Config(out=tmp_path / "fp32"))
    torch.testing.assert_close(half["model"], exact["model"], rtol=0, atol=3e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("limit", "moved"), [(None, 0.5), (10.0, 0.5), (0.1, 0.1)])
def test_clipping_limits_the_norm_of_the_steps_unscaled_gradient(tmp_path, precision, limit, moved):
    with Run(Config(out=tmp_path, steps=1, accumulate=2, precision=precision)) as run:
        model = nn.ParameterList([torch.zeros(()), torch.zeros(())])
        run.restore(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 1)))
        for step in run.steps(run.loader(rows())):
            for _ in step.micro_batches():
                run.backward(0.3 * model[0] + 0.4 * model[1])
            run.update(optimizer, clip_norm=limit)
    assert [p.item() for p in model] == pytest.approx([-0.6 * moved, -0.8 * moved], rel=1e-4)


def wrong_orders():
    def never_restores(run, model, optimizer, loader):
        next(run.steps(loader))

    def restores_late(run, model, optimizer, loader):
        run.restore(model=model)
        for _ in run.steps(loader):
            run.restore(model=model, optimizer=optimizer)

    def updates_first(run, model, optimizer, loader):
        run.restore(model=model, optimizer=optimizer)
        for _ in run.steps(loader):
            run.update(optimizer)
            run.backward(model.weight.sum())

    def nests_loops(run, model, optimizer, loader):
        run.restore(model=model)
        for _ in run.steps(loader):
            next(run.steps(loader))

    def steps_through_a_data_set(run, model, optimizer, loader):
        next(run.steps(rows()))

    yield never_restores, "Call run.restore"
    yield restores_late, "Move it before the loop"
    yield updates_first, "Swap the two"
    yield nests_loops, "inside its own loop"
    yield steps_through_a_data_set, "run.loader first"


@pytest.mark.parametrize(("script", "message"), list(wrong_orders()))
def test_calls_in_the_wrong_order_get_a_message(tmp_path, script, message):
    with pytest.raises(UserError, match=message), Run(Config(out=tmp_path)) as run:
        model = nn.Linear(4, 1)
        script(run, model, torch.optim.SGD(model.parameters()), run.loader(rows()))


def test_a_run_that_was_not_entered_says_so(tmp_path):
    with pytest.raises(UserError, match=r"inside `with Run\(cfg\) as run:`"):
        Run(Config(out=tmp_path)).loader(rows())


def test_a_scheduler_that_a_resume_would_restart_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(UserError, match="restart the scheduler"), Run(Config(out=tmp_path)) as run:
        lr_scheduler.StepLR(
            optimizer := torch.optim.SGD((model := nn.Linear(4, 1)).parameters()), 1
        )
        run.restore(model=model, optimizer=optimizer)
        for _ in run.steps(run.loader(rows())):
            pytest.fail("a step began")


def test_state_that_a_resume_would_lose_is_named_once(tmp_path, caplog):
    with Run(Config(out=tmp_path, steps=3, anyway=True)) as run:
        model = nn.Linear(4, 1)
        known, forgotten = torch.optim.SGD([model.bias]), torch.optim.Adam([model.weight])
        lr_scheduler.StepLR(known, 1)
        run.restore(model=model, optimizer=known)
        for _ in run.steps(run.loader(rows())):
            run.backward(model.weight.sum())
            run.update(forgotten)
            run.backward(model.bias.sum())
        run.report({"loss": 1.0})
    for words in ("restart the scheduler", "state of Adam", "no run.update", "records nothing"):
        assert caplog.text.count(words) == 1, words


def test_the_source_archive_holds_a_tasks_subfolders_but_no_environment(tmp_path):
    for name in ("layers/deep/mine.py", ".venv/big.py", "env/pyvenv.cfg", "env/lib/big.py"):
        (tmp_path / "task" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "task" / name).touch()
    (tmp_path / "task/train.py").write_text(
        f"from {__name__} import Config, train\nclass Mine(Config): pass\ntrain(Mine(out=out))"
    )
    runpy.run_path(str(tmp_path / "task/train.py"), {"out": tmp_path / "run"})
    names = zipfile.ZipFile(tmp_path / "run/source.zip").namelist()
    assert [n for n in names if n.startswith("task/")] == [
        "task/layers/deep/mine.py",
        "task/train.py",
    ]
    assert "common/runtime/resume.py" in names


if __name__ == "__main__":
    import sys

    train_on_two(Config(out=Path(sys.argv[1]), max_steps=int(sys.argv[2])))
