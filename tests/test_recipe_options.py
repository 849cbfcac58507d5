"""--optimizer, --clip-norm, --no-decay-norm-bias and --ema, in every task."""

import copy
import importlib

import pytest
import timm.optim
import timm.utils
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from common.averaging import start_average, update_average
from common.checkpoint import validated_weights
from common.config import load_config
from common.optimizers import parameter_groups
from common.run import Run
from video_ssl import train as video

from .common.toy import Config
from .processes import TASKS, assert_same_bits, checkpoint
from .test_accidents import train
from .test_formats import STORED

TODAY = ["--optimizer", "adamw", "--lr", 0.001, "--weight-decay", 0.1, "--no-decay-norm-bias"]
TODAY += ["--clip-norm", 0.01, "--ema", 0.9, "--workers", 0]


@pytest.mark.parametrize("task", TASKS)
def test_they_take_effect_resume_exactly_and_the_average_is_what_loads(task, tmp_path):
    data = STORED / task / "data"
    train(task, data, tmp_path / "resumed", *TODAY, "--max-steps", 1)
    first = checkpoint(tmp_path / "resumed")
    train(task, data, tmp_path / "resumed", *TODAY, "--max-steps", 2)
    train(task, data, tmp_path / "straight", *TODAY, "--max-steps", 2)
    last = checkpoint(tmp_path / "straight")
    assert_same_bits(checkpoint(tmp_path / "resumed"), last, "model", "average", "optimizer")

    state, groups = first["optimizer"]["state"], first["optimizer"]["param_groups"]
    assert [group["weight_decay"] for group in groups] == [0.1, 0]
    assert all(state[n]["exp_avg"].squeeze().ndim <= 1 for n in groups[1]["params"] if n in state)
    # After one step, Adam's mean is a tenth of the gradient. face's centres are not clipped.
    unclipped = groups[0]["params"][-1:] * (task == "face")
    gradient = torch.cat(
        [10 * s["exp_avg"].flatten() for n, s in state.items() if n not in unclipped]
    )
    assert gradient.norm().item() == pytest.approx(0.01, rel=1e-3)

    module = importlib.import_module(f"{task}.weights")
    loaded = module.load_trained(tmp_path / "straight/checkpoints/last.pt").model.state_dict()
    torch.testing.assert_close(loaded, last["average"], rtol=0, atol=0)
    assert any(not loaded[name].equal(last["model"][name]) for name in loaded)


@pytest.mark.parametrize("task", ["htr", "deepfake", "video_ssl"])
def test_plain_sgd_is_there_too(task, tmp_path):
    train(task, STORED / task / "data", tmp_path, "--optimizer", "sgd", "--max-steps", 1)
    states = checkpoint(tmp_path)["optimizer"]["state"].values()
    assert {name for state in states for name in state} == {"momentum_buffer"}


def test_the_groups_are_timms():
    model = timm.create_model("test_vit")
    exempt = model.no_weight_decay()
    theirs = timm.optim.param_groups_weight_decay(model, 0.1, no_weight_decay_list=exempt)
    assert set(parameter_groups(model, False)[1]["params"]) == set(theirs[0]["params"])
    assert len(parameter_groups(model, True)) == 1


def test_larc_decays_no_bias_if_asked():
    layer = nn.Linear(3, 3)
    before = copy.deepcopy(layer)
    for parameter in layer.parameters():
        parameter.grad = torch.ones_like(parameter)
    cfg = video.Config(decay_norm_bias=False, momentum=0, weight_decay=0.5, trust=0.1)
    optimizer = video.build_optimizer(cfg, layer)
    for group in optimizer.param_groups:
        group["lr"] = 1.0
    optimizer.step()
    for now, old, decay in ((layer.weight, before.weight, 0.5), (layer.bias, before.bias, 0)):
        rate = 0.1 * old.norm() / (old.numel() ** 0.5 + decay * old.norm())
        torch.testing.assert_close(now, old - rate * (1 + decay * old))


def test_the_average_is_torchs_once_its_decay_has_warmed_up():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model.register_buffer("mask", torch.full((2,), -torch.inf))
    ours = start_average(model, 0.9)
    theirs = AveragedModel(model, avg_fn=lambda a, b, _: 0.9 * a + 0.1 * b, use_buffers=True)
    theirs.update_parameters(model)
    for step in range(1000, 1005):
        model(torch.randn(8, 3))
        nn.init.normal_(model[0].weight)
        update_average(ours, model, step, 0.9)
        theirs.update_parameters(model)
    theirs.module[1].num_batches_tracked.fill_(5)
    torch.testing.assert_close(ours.state_dict(), theirs.module.state_dict())


@pytest.mark.parametrize("is_saved", [True, False])
@pytest.mark.parametrize("wrap", [AveragedModel, timm.utils.ModelEmaV3, copy.deepcopy])
def test_an_average_of_ones_own_is_what_loads_or_else_is_warned_of(
    wrap, is_saved, tmp_path, caplog
):
    flags = ["--out", str(tmp_path), "--steps", "1", "--batch-size", "4", "--device", "cpu"]
    with Run(load_config(Config, args=[*flags, "--data", ".", "--anyway"])) as run:
        loader, model = run.loader([torch.ones(3)] * 4), run.prepare(nn.Linear(3, 1))
        optimizer, mine = torch.optim.SGD(model.parameters(), 1.0), wrap(model)
        run.restore(model=model, **({"shadow": mine} if is_saved else {}))
        for step in run.steps(loader):
            run.backward(model(step.batches[0]).mean())
            run.update(optimizer)
            with run.evaluating(inner := getattr(mine, "module", mine)):
                run.report({"loss": 0.0})
    assert not inner.bias.equal(model.bias)
    assert validated_weights(checkpoint(tmp_path))["bias"].equal(
        (inner if is_saved else model).bias
    )
    assert ("No checkpoint holds the network that is validated" in caplog.text) != is_saved
