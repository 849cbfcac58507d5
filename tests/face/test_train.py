import json
import shutil
import sys

import pytest
import torch

from common.config import config_from_recipe
from common.errors import UserError
from face.options import Config
from face.train import build_schedule
from tests.copies import copy_of
from tests.processes import (
    ROOT,
    assert_same_bits,
    checkpoint,
    command,
    history,
    our_errors,
    run,
    run_command,
    run_fresh,
    started,
    summary,
    wait_for_step,
)

from .conftest import train_here

STATE = ("model", "head", "optimizer")


@pytest.mark.guard
def test_three_ranks_resume_exactly_and_on_other_numbers(people, tmp_path):
    # 45 images make three steps an epoch. The ranks hold 3 classes each.
    def flags(out, *more):
        options = ["--batch-size", 12, "--steps", 20, "--log-every", 1, "--shift", 0.1]
        data = ["--data", people, "--val-fraction", 0.2, "--validate-every", 6]
        return [*data, *options, "--out", tmp_path / out, *more]

    run("face/train.py", *flags("straight"), ranks=3)
    run("face/train.py", *flags("resumed", "--max-steps", 4), ranks=3)
    with started(command("face/train.py", *flags("resumed"), ranks=3)) as process:
        wait_for_step(process, tmp_path / "resumed", 7)
        process.terminate()
        process.communicate(timeout=120)
    assert summary(tmp_path / "resumed")["status"] == "interrupted"
    for copy in ("on_one", "on_two"):
        shutil.copytree(tmp_path / "resumed", tmp_path / copy)
    interrupted = checkpoint(tmp_path / "resumed")
    run("face/train.py", *flags("resumed"), ranks=3)
    assert_same_bits(checkpoint(tmp_path / "resumed"), checkpoint(tmp_path / "straight"), *STATE)
    assert history(tmp_path / "resumed") == history(tmp_path / "straight")

    one_more = ("--max-steps", interrupted["step"] + 1, "--lr", 0, "--force")
    run("face/train.py", *flags("on_two", *one_more), ranks=2)
    train_here(*flags("on_one", *one_more, "--no-sharded"))
    for copy in ("on_one", "on_two"):  # at a rate of 0, every centre must come back to its row
        assert checkpoint(tmp_path / copy)["step"] == interrupted["step"] + 1
        assert torch.equal(
            checkpoint(tmp_path / copy)["head"]["centres"], interrupted["head"]["centres"]
        )


def test_sampling_with_accumulation_resumes_exactly(people, tmp_path, caplog):
    flags = ["--data", people, "--steps", 6, "--sample-rate", 0.4, "--focal-gamma", 2]
    flags += ["--batch-size", 8, "--accumulate", 2, "--lighting", 0.2]
    train_here(*flags, "--out", tmp_path / "straight")
    train_here(*flags, "--out", tmp_path / "resumed", "--max-steps", 3)
    train_here(*flags, "--out", tmp_path / "resumed")
    assert "A step uses 5 of 11 classes" in caplog.text
    assert_same_bits(checkpoint(tmp_path / "resumed"), checkpoint(tmp_path / "straight"), *STATE)


@pytest.mark.slow
def test_a_renamed_copy_runs_the_demo_from_anywhere_with_its_own_modules(tmp_path):
    for name, copy in [("common", "common"), ("face", "my_face")]:
        shutil.copytree(ROOT / name, tmp_path / "project" / copy)
    shutil.copy(ROOT / "launch.sh", tmp_path / "project")
    shutil.copy(ROOT / "requirements.txt", tmp_path / "project")
    with (tmp_path / "project/my_face/heads.py").open("a") as heads:
        heads.write('\nMARGINS["mine"] = CosFace\n')
    flags = ["--head", "mine", "--max-steps", 2, "--workers", 1]
    run("project/my_face/train.py", *flags, cwd=tmp_path)
    folder = tmp_path / "runs/my_face/cfg"
    assert "This is demo data" in (folder / "log.txt").read_text().splitlines()[0]
    assert checkpoint(folder)["task"] == "face"

    launch = ["project/launch.sh", "my_face", *flags, "--out", "a run"]
    run_command(launch, cwd=tmp_path, env={"PYTHON": sys.executable})
    assert_same_bits(checkpoint(tmp_path / "a run"), checkpoint(folder), *STATE)


def test_an_edit_of_the_augmentation_changes_the_loss(people, tmp_path):
    mine = copy_of("face", tmp_path, ("augmentation.py", ".take(pixels)", ".take(255 - pixels)"))
    flags = ["--data", people, "--lighting", 0.1, "--steps", 1, "--batch-size", 6, "--workers", 0]
    run(mine / "train.py", *flags, "--out", tmp_path / "edited")
    run("face/train.py", *flags, "--out", tmp_path / "stock")
    edited, stock = (history(tmp_path / name)[0]["loss"] for name in ("edited", "stock"))
    assert edited != pytest.approx(stock, rel=1e-3)


def test_several_sets_are_validated_and_real_data_gets_a_warning(people, tmp_path, caplog):
    other = shutil.copytree(people, tmp_path / "other", ignore=shutil.ignore_patterns("p[1-8]"))
    sets = ["--val-data", people, other, "--anyway", "--best-metric", "other/auc"]
    train_here("--data", people, *sets, "--steps", 1, "--out", tmp_path / "run")
    (row,) = history(tmp_path / "run", "val")
    assert (row[f"{people.name}/count"], row["other/count"]) == (220, 60)
    assert "small.py" in caplog.records[0].getMessage()


def test_a_run_starts_from_another_runs_backbone_and_head(people, trained, tmp_path):
    start = ["--init", trained, "--init-head", trained, "--max-steps", 0]
    train_here("--data", people, "--out", tmp_path, *start)
    assert_same_bits(checkpoint(tmp_path), torch.load(trained) | {"step": 0}, "model", "head")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "nowhere"], "No file or folder nowhere"),
        (["--data", "empty"], "empty has no subfolders"),
        (["--val-data", "nowhere.bin"], "No file or folder nowhere.bin"),
        (["--head", "arcfase"], "Did you mean arcface"),
        (["--head", "cosface", "--fixed-t", 0.3], "cosface has no t to fix"),
        (["--milestones", -1], "--milestones"),
        (["--accumulate", 24], "BN needs two"),
        (["--val-fraction", 0.95], "fewer than two"),
        (["--sample-rate", 0.5, "--no-sharded"], "needs the sharded head"),
        (["--lr", 1e30, "--steps", 6], "NaN or infinite"),
    ],
)
def test_bad_input_is_named(people, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        train_here("--data", people, *flags)


def test_the_defaults_are_the_papers_schedule():
    cfg = config_from_recipe(Config, ROOT / "face/configs/ms1mv2_ir101.py")
    assert cfg == Config()
    schedule = build_schedule(cfg, steps_per_epoch=100, total=2400)
    rates = [schedule(step) for step in (0, 999, 1000, 1799, 1800, 2200)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 1e-3, 1e-4])


@pytest.mark.slow
def test_a_batch_that_the_ranks_cannot_share_gets_one_message(tmp_path):
    output = run("face/train.py", "--batch-size", 50, "--out", tmp_path, ranks=3, succeeds=False)
    (message,) = our_errors(output)
    assert message.endswith("such as 48 or 51.")


@pytest.mark.guard
def test_sampling_resumes_exactly_on_three_ranks(tmp_path):
    flags = ["face/train.py", "--steps", 8, "--sample-rate", 0.3, "--batch-size", 24, "--out"]
    run(*flags, tmp_path / "straight", ranks=3)
    run(*flags, tmp_path / "resumed", "--max-steps", 3, ranks=3)
    run(*flags, tmp_path / "resumed", ranks=3)
    assert_same_bits(checkpoint(tmp_path / "resumed"), checkpoint(tmp_path / "straight"), *STATE)


@pytest.mark.slow
def test_the_demo_learns_on_eight_ranks(tmp_path):
    run_fresh("face/train.py", "--cfg", "face/cfg.py", "--out", tmp_path, ranks=8, timeout=1800)
    first, *_, last = (row["accuracy"] for row in history(tmp_path, "val"))
    assert summary(tmp_path)["status"] == "finished"
    assert last > max(0.9, first + 0.05)


@pytest.mark.slow
def test_the_small_recipe_verifies_unseen_real_people(real_data, tmp_path):
    orl, scores = real_data / "face/orl", tmp_path / "scores.json"
    recipe = ["--cfg", "face/configs/small.py"]
    run("face/train.py", *recipe, "--data", orl / "train", "--out", tmp_path, ranks=2, timeout=1800)
    last = tmp_path / "checkpoints/last.pt"
    run("face/evaluate.py", "--checkpoint", last, "--data", orl / "test", "--json", scores)
    assert json.loads(scores.read_text())["accuracy"] >= 0.90


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(ROOT.glob("face/configs/*_*.py")), ids=lambda p: p.stem)
def test_a_full_size_recipe_takes_a_step(people, tmp_path, recipe):
    train_here(
        "--cfg", recipe, "--data", people, "--batch-size", 4, "--max-steps", 1, "--out", tmp_path
    )
    assert history(tmp_path)[0]["loss"] > 0
    shutil.rmtree(tmp_path / "checkpoints")  # half a gigabyte


@pytest.mark.gpu
@pytest.mark.parametrize("more", [["--precision", "fp16"], ["--compile", "--sample-rate", 0.5]])
def test_training_on_a_gpu_learns(people, tmp_path, more):
    data = ["--data", people, "--val-data", people, "--out", tmp_path]
    train_here(*data, "--steps", 80, "--validate-every", 80, "--device", "cuda", *more)
    assert summary(tmp_path)["last"]["accuracy"] > 0.8


def test_a_run_records_that_auto_chose_bf16_and_resumes_exactly_in_it(
    people, tmp_path, monkeypatch
):
    for module in ("precision", "run"):
        monkeypatch.setattr(f"common.{module}.has_bf16", lambda _: True)

    def trained(name, *more):
        train_here("--data", people, "--steps", 4, "--out", tmp_path / name, *more)
        return checkpoint(tmp_path / name)

    straight = trained("straight")
    assert json.loads((tmp_path / "straight/config.json").read_text())["precision"] == "bf16"
    trained("resumed", "--max-steps", 2)
    monkeypatch.setattr("common.run.choose_precision", lambda *_: "fp32")  # a later release's rule
    assert_same_bits(trained("resumed"), straight, *STATE)
    with pytest.raises(AssertionError):
        assert_same_bits(trained("other"), straight, *STATE)
