import json
import shutil

import pytest
import torch

from common.config import config_from_recipe
from common.errors import UserError
from deepfake.options import Config
from deepfake.train import build_schedule
from tests.processes import ROOT, assert_same_bits, checkpoint, history, run, run_fresh, summary

from .conftest import train_here

STATE = ("model", "optimizer")


def test_the_centres_are_the_ranks_mean(crops, tmp_path):
    flags = ["--data", crops, "--batch-size", 12, "--steps", 1, "--workers", 0, "--out", tmp_path]
    run("-m", "tests.deepfake.on_ranks", *flags, ranks=2)
    assert checkpoint(tmp_path)["model"]["independence.centres"].all()


@pytest.mark.guard
def test_three_ranks_share_their_centres_and_resume_exactly(crops, tmp_path):
    def flags(out, *more):  # three steps an epoch
        options = ["--batch-size", 6, "--frames-per-video", 1, "--steps", 7, "--log-every", 1]
        noise = ["--agda", "mix", "--augmentation", "dfdc", "--shift", 0.1]
        return [
            "--data",
            crops,
            "--val-fraction",
            0.3,
            *options,
            *noise,
            "--out",
            tmp_path / out,
            *more,
        ]

    run("-m", "tests.deepfake.on_ranks", *flags("straight"), ranks=3)
    run("deepfake/train.py", *flags("resumed", "--max-steps", 4), ranks=3)
    shutil.copytree(tmp_path / "resumed", tmp_path / "on_one")
    run("deepfake/train.py", *flags("resumed"), ranks=3)
    straight = checkpoint(tmp_path / "straight")
    assert_same_bits(checkpoint(tmp_path / "resumed"), straight, *STATE)
    assert history(tmp_path / "resumed") == history(tmp_path / "straight")
    assert straight["model"]["independence.centres"].all()
    assert straight["model"]["independence.alpha"] == pytest.approx(0.05 * 0.9**2)
    assert all(row["match_loss"] > 0 for row in history(tmp_path / "straight", "train"))

    train_here(*flags("on_one"))
    assert summary(tmp_path / "on_one")["status"] == "finished"


@pytest.mark.parametrize(
    ("groups", "frozen"),
    [
        (["backbone", "centres"], ("backbone.", "independence.centres")),
        (["b1", "texture"], ("backbone.b1.", "texture.")),
        (["attention", "linear"], ("attention.", "project_", "classifier.")),
    ],
)
def test_a_frozen_group_keeps_its_weights_and_statistics(crops, trained, tmp_path, groups, frozen):
    data = ["--data", crops, "--val-fraction", 0.2, "--validate-every", 1, "--init", trained]
    flags = [*data, "--freeze", *groups, "--steps", 3, "--out", tmp_path]
    train_here(*flags, "--max-steps", 1)
    train_here(*flags)
    before, after = torch.load(trained)["model"], checkpoint(tmp_path)["model"]
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if name.startswith(frozen)}


def test_the_logged_terms_add_up_and_a_weight_of_zero_skips_the_second_pass(crops, tmp_path):
    flags = ["--data", crops, "--steps", 1, "--out"]
    train_here(*flags, tmp_path / "both", "--class-weight", 2)
    train_here(*flags, tmp_path / "one", "--augmented-weight", 0)
    (both,), (one,) = history(tmp_path / "both"), history(tmp_path / "one")
    weights = {"class": 2, "independence": 0.5, "augmented": 1, "match": 0.1}
    assert both["loss"] == pytest.approx(sum(w * both[f"{n}_loss"] for n, w in weights.items()))
    assert one["loss"] == pytest.approx(one["class_loss"] + 0.5 * one["independence_loss"])
    passes = "backbone.b0.1.num_batches_tracked"
    assert [checkpoint(tmp_path / out)["model"][passes] for out in ("both", "one")] == [2, 1]


@pytest.mark.parametrize("network", ["backbone", "trunk"])
def test_the_second_stage_starts_from_the_first(crops, tmp_path, network):
    train_here("--data", crops, "--network", network, "--steps", 2, "--out", tmp_path / "first")
    init = ["--init", tmp_path / "first/checkpoints/last.pt", "--max-steps", 0]
    train_here("--data", crops, *init, "--seed", 1, "--out", tmp_path / "second")
    first, second = (checkpoint(tmp_path / out)["model"] for out in ("first", "second"))
    same = [torch.equal(first[name], second[name]) for name in first if "backbone" in name]
    assert set(same) == {True}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "nowhere"], "No file or folder nowhere"),
        (["--val-data", "only_real"], "no fake video in only_real"),
        (["--val-data", "leaky"], "fake/p00_p01, .* would be in both training"),
        (["--val-fraction", 0.99], "no real video in the --val-fraction 0.99 training split"),
        (["--split", "test"], "has no test split"),
        (["--classes", 5], "needs 4 methods.*lips, swap"),
        (["--feature-layer", "b9"], "--feature-layer: this backbone has no b9"),
        (["--freeze", "centers"], "Did you mean centres"),
        (["--network", "backbone", "--freeze", "backbone", "linear"], "nothing to train"),
        (["--alpha", 0], "--freeze centres"),
        (["--lr", 1e30, "--steps", 6], "NaN or infinite"),
    ],
)
def test_bad_input_is_named(crops, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(crops / "real", tmp_path / "only_real/real")
    (tmp_path / "leaky").mkdir()
    for name, target in [("real", "real"), ("fake", "swap")]:
        (tmp_path / "leaky" / name).symlink_to(crops / target)
    with pytest.raises(UserError, match=message):
        train_here("--data", crops, *flags)


def test_the_papers_rate_halves_every_five_epochs():
    cfg = config_from_recipe(Config, ROOT / "deepfake/configs/ffpp_efficientnet_b4.py")
    methods = ("Deepfakes", "Face2Face", "FaceSwap", "NeuralTextures")
    assert cfg == Config(methods=methods, epochs=30, backbone_bn_momentum=0.01)
    schedule = build_schedule(cfg, steps_per_epoch=100, total=5000)
    assert [schedule(step) for step in (0, 499, 500, 1000)] == pytest.approx(
        [1e-4, 1e-4, 5e-5, 2.5e-5]
    )


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    run("deepfake/train.py", "--out", tmp_path, ranks=2)
    assert "This is demo data" in (tmp_path / "log.txt").read_text().splitlines()[0]
    assert summary(tmp_path)["last"]["frame_auc"] > 0.95


@pytest.mark.slow
def test_the_demo_runs_on_eight_ranks(tmp_path):
    run_fresh(
        "deepfake/train.py", "--cfg", "deepfake/cfg.py", "--steps", 3, "--out", tmp_path, ranks=8
    )
    assert summary(tmp_path)["last"]["count"] == 16 * 3 * 6


@pytest.mark.slow
def test_the_small_recipe_finds_swaps_of_unseen_real_people(real_data, tmp_path):
    swaps, scores = real_data / "deepfake/orl_swaps", tmp_path / "scores.json"
    data = ["--data", swaps / "train", "--val-data", swaps / "val", "--out", tmp_path]
    run("deepfake/train.py", "--cfg", "deepfake/configs/small.py", *data, ranks=2, timeout=1800)
    last = tmp_path / "checkpoints/last.pt"
    run("deepfake/evaluate.py", "--checkpoint", last, "--data", swaps / "test", "--json", scores)
    assert json.loads(scores.read_text())["frame_auc"] >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", sorted(ROOT.glob("deepfake/configs/*_*.py")), ids=lambda p: p.stem
)
def test_a_full_size_recipe_takes_a_step(crops, tmp_path, recipe):
    small = ["--methods", "swap", "--no-pretrained", "--batch-size", 2, "--max-steps", 1]
    train_here("--cfg", recipe, "--data", crops, *small, "--out", tmp_path)
    assert history(tmp_path)[0]["loss"] > 0
    shutil.rmtree(tmp_path / "checkpoints")
