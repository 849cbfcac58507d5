import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import relabel.train
from common.config import config_from_recipe
from common.errors import UserError
from relabel.dataset import Batch, hold_out, open_images
from relabel.options import Config
from relabel.prepare import Options, prepare
from relabel.weights import load_model
from tests.processes import ROOT, assert_same_bits, checkpoint, history, run, run_fresh, summary

from .conftest import train_here

TODAYS_RECIPE = [
    *("--model", "timm/test_resnet", "--drop-path", 0.3, "--ema", 0.9, "--rand-augment", 9),
    *("--erase", 0.5, "--mixup", 0.8, "--own-label", 0.2, "--clip-norm", 1),
]


@pytest.mark.guard
@pytest.mark.parametrize("more", [[], TODAYS_RECIPE], ids=["paper", "today"])
def test_three_ranks_resume_exactly_with_cutmix(quarters, tmp_path, more):
    flags = ["relabel/train.py", "--data", quarters / "train", "--label-maps", quarters / "maps"]
    flags += more
    flags += ["--val-fraction", 0.25, "--batch-size", 12, "--epochs", 4, "--log-every", 1]
    flags += [
        "--cutmix",
        1,
        "--cutmix-off-epochs",
        1,
        "--optimizer",
        "adamw",
        "--lr",
        0.01,
        "--out",
    ]
    run(*flags, tmp_path / "straight", ranks=3)
    run(*flags, tmp_path / "resumed", "--max-steps", 3, ranks=3)
    run(*flags, tmp_path / "resumed", ranks=3)
    resumed, straight = checkpoint(tmp_path / "resumed"), checkpoint(tmp_path / "straight")
    assert_same_bits(resumed, straight, "model", "optimizer")
    assert history(tmp_path / "resumed") == history(tmp_path / "straight")


@pytest.mark.parametrize("optimizer", ["sgd", "adamp"])
def test_a_run_may_move_from_published_to_packed_maps(quarters, tmp_path, optimizer):
    prepare(Options(data=quarters / "train", out=tmp_path / "packed", label_maps=quarters / "maps"))
    flags = ["--data", quarters / "train", "--steps", 4, "--optimizer", optimizer]
    train_here(*flags, "--label-maps", quarters / "maps", "--out", tmp_path / "straight")
    flags += ["--out", tmp_path / "moved"]
    train_here(*flags, "--label-maps", quarters / "maps", "--max-steps", 2)
    with pytest.raises(UserError, match="and label maps"):
        train_here(*flags)
    train_here(*flags, "--label-maps", tmp_path / "packed")
    moved, straight = checkpoint(tmp_path / "moved"), checkpoint(tmp_path / "straight")
    assert_same_bits(moved, straight, "model", "optimizer")


def test_cutmix_ends_with_its_off_epochs_and_smoothing_does_not(quarters, tmp_path, monkeypatch):
    mixes, expected = [], []
    cutmix, cross_entropy = relabel.train.cutmix, torch.nn.functional.cross_entropy

    def record_loss(logits, targets, **options):
        expected.append(-((0.8 * targets + 0.05) * logits.detach().log_softmax(1)).sum(1).mean())
        return cross_entropy(logits, targets, **options)

    monkeypatch.setattr(
        relabel.train, "cutmix", lambda *a: mixes.append(len(expected)) or cutmix(*a)
    )
    monkeypatch.setattr(torch.nn.functional, "cross_entropy", record_loss)
    flags = ["--epochs", 7, "--cutmix", 1, "--label-smoothing", 0.2, "--log-every", 1]
    train_here("--data", quarters / "train", *flags, "--out", tmp_path)
    assert mixes == [0, 1]
    assert [row["loss"] for row in history(tmp_path)] == pytest.approx(np.array(expected), rel=1e-5)


def test_each_part_of_todays_recipe_changes_the_run(quarters, tmp_path):
    flags = ["--data", quarters / "train", "--label-maps", quarters / "maps", "--steps", 1]
    flags += ["--model", "timm/test_resnet", "--image-size", 32, "--warmup-epochs", 0]
    parts = [[], ["--drop-path", 0.5], ["--rand-augment", 9], ["--erase", 1], ["--mixup", 5]]
    weights = set()
    for number, part in enumerate([*parts, ["--own-label", 0.5]]):
        train_here(*flags, *part, "--out", tmp_path / str(number))
        state = checkpoint(tmp_path / str(number))["model"]
        weights.add(sum(float(value.double().sum()) for value in state.values()))
    assert len(weights) == 6


def test_the_own_label_takes_its_share_of_the_target():
    maps = torch.tensor([30.0, 2]).view(1, 2, 1, 1, 1)
    batch = Batch(None, None, None, torch.tensor([0]), torch.tensor([[0.0, 0, 1, 1]]), maps)
    targets = relabel.train.make_targets(Config(own_label=0.25), batch, 3)
    torch.testing.assert_close(targets, torch.tensor([[0.25, 0, 0.75]]))


def test_ordinary_oddities_just_work(tmp_path):
    kinds = [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG")]
    for folder in ("cat", "sea lion", "__MACOSX", ".ipynb_checkpoints", "cat/.ipynb_checkpoints"):
        (tmp_path / "data" / folder).mkdir(parents=True)
        (tmp_path / "data" / folder / ".DS_Store").touch()
        for mode, kind in kinds:
            Image.new(mode, (9, 30)).save(tmp_path / "data" / folder / f"a.{mode}.JPEG", kind)
    data = ["--data", tmp_path / "data", "--val-data", tmp_path / "data", "--anyway"]
    train_here(*data, "--steps", 1, "--out", tmp_path / "run")
    assert checkpoint(tmp_path / "run")["classes"] == ["cat", "sea lion"]
    assert (
        summary(tmp_path / "run")["unreadable"],
        summary(tmp_path / "run")["last"]["count"],
    ) == (0, 6)


def test_a_timm_model_trains_with_the_bn_options_and_keeps_them(quarters, tmp_path):
    flags = ["--model", "timm/test_resnet", "--bn-momentum", 0, "--bn-eps", 0.01, "--steps", 2]
    train_here("--data", quarters / "train", *flags, "--out", tmp_path)
    model = load_model(tmp_path / "checkpoints/last.pt")
    assert (model.bn1.eps, float(model.bn1.running_mean.abs().sum())) == (0.01, 0)
    assert model(torch.zeros(1, 3, 32, 32)).shape == (1, 4)


def test_starting_weights_for_other_classes_keep_the_body(quarters, trained, tmp_path):
    data = shutil.copytree(
        quarters / "train", tmp_path / "data", ignore=shutil.ignore_patterns("red")
    )
    train_here("--data", data, "--init", trained, "--max-steps", 0, "--out", tmp_path / "run")
    state = checkpoint(tmp_path / "run")["model"]
    assert torch.equal(
        state["features.0.weight"], torch.load(trained)["model"]["features.0.weight"]
    )
    assert len(state["fc.bias"]) == 3


def test_a_validation_share_is_taken_from_every_class(quarters):
    files = open_images(quarters / "train")
    assert np.bincount(files.labels[hold_out(files, 0.25)]).tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--targets", "relabel"], "Pass --label-maps"),
        (["--label-maps", "other"], "other holds no label maps"),
        (["--val-data", "other"], "the model lacks: pink"),
        (["--val-data", "other/pink"], "--label-file"),
        (["--model", "resnet49"], "Did you mean resnet"),
        (["--model", "alexnet", "--image-size", 8], "--image-size"),
        (["--drop-path", 0.1], "--model timm/resnet50"),
        (["--pretrained"], "tiny has no published weights"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(
    quarters, tmp_path, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(quarters / "train/red", tmp_path / "other/pink")
    with pytest.raises(UserError, match=message):
        train_here("--data", quarters / "train", "--out", "run", *flags)
    if "resnet49" in flags:  # the network is looked up before a run begins
        assert not (tmp_path / "run").exists()
    else:
        assert (summary("run")["status"], summary("run")["step"]) == ("failed", 0)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", [0.02, 0.06, 0.1, 0.085355, 0]),
        ("linear", [0.02, 0.06, 0.1, 0.075, 0]),
        ("step", [0.02, 0.06, 0.1, 1e-3, 1e-11]),
    ],
)
def test_the_schedules_are_the_papers(schedule, rates):
    assert config_from_recipe(Config, ROOT / "relabel/configs/imagenet_resnet50.py") == Config(
        targets="relabel"
    )
    rate = relabel.train.build_schedule(Config(schedule=schedule, warmup_lr=0.02), 4, 1200)
    assert [rate(step) for step in (0, 10, 20, 315, 1200)] == pytest.approx(rates, rel=1e-4)


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    run("relabel/train.py", "--out", tmp_path)
    first, *_, last = (row["top1"] for row in history(tmp_path, "val"))
    assert last > max(0.85, first + 0.2)


@pytest.mark.slow
def test_the_demo_runs_on_eight_ranks(tmp_path):
    run_fresh("relabel/train.py", "--epochs", 1, "--out", tmp_path, ranks=8)
    assert summary(tmp_path)["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", sorted(ROOT.glob("relabel/configs/*_*.py")), ids=lambda p: p.stem
)
def test_a_full_size_recipe_takes_a_step(quarters, tmp_path, recipe):
    data = ["--data", quarters / "train", "--label-maps", quarters / "maps", "--out", tmp_path]
    train_here("--cfg", recipe, *data, "--batch-size", 2, "--max-steps", 1)
    assert history(tmp_path)[0]["loss"] > 0
    shutil.rmtree(tmp_path / "checkpoints")
