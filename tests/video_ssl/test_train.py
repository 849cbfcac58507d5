import json
import shutil

import cv2
import numpy as np
import pytest
import torch

from common.config import config_from_recipe, load_config
from common.errors import UserError
from common.formats.videos import write_video
from tests.processes import ROOT, assert_same_bits, checkpoint, history, run, run_fresh, summary
from video_ssl.finetune import finetune
from video_ssl.options import Config, FinetuneConfig
from video_ssl.train import build_schedule

from .conftest import SMALL, evaluate_here, predict_here, train_here

STATE = ("model", "queue", "optimizer")


@pytest.mark.guard
@pytest.mark.parametrize("view", ["flow", "difference"])
def test_three_ranks_resume_exactly_with_the_queue_and_on_another_number(view, videos, tmp_path):
    def flags(out, *more):
        options = ["--steps", 7, "--log-every", 1, "--queue-length", 20, "--learn-prototypes"]
        data = ["--data", videos, "--val-data", videos, "--reverse", 0.5, "--second-view", view]
        return [*SMALL, *data, *options, "--out", tmp_path / out, *more]

    run("video_ssl/train.py", *flags("straight"), ranks=3)
    run("video_ssl/train.py", *flags("resumed", "--max-steps", 4), ranks=3)
    shutil.copytree(tmp_path / "resumed", tmp_path / "on_one")
    run("video_ssl/train.py", *flags("resumed"), ranks=3)
    straight = checkpoint(tmp_path / "straight")
    assert_same_bits(checkpoint(tmp_path / "resumed"), straight, *STATE)
    assert history(tmp_path / "resumed") == history(tmp_path / "straight")
    assert straight["queue"]["embeddings"].shape[:3] == (2, 2, 18)

    before = checkpoint(tmp_path / "on_one")["queue"]["embeddings"]
    train_here(*flags("on_one", "--max-steps", 5))
    after = checkpoint(tmp_path / "on_one")["queue"]["embeddings"]
    assert torch.equal(after[:, :, 6:], before[:, :, :12])


@pytest.mark.parametrize("mode", ["rgb", "flow", "average", "mixed", "independent"])
def test_every_mode_trains_its_backbones_and_is_scored(videos, tmp_path, mode):
    flags = ["--data", videos, "--mode", mode, "--queue-length", 6, "--steps", 2, "--out", tmp_path]
    train_here(*flags, "--max-steps", 0)
    before = checkpoint(tmp_path)["model"]
    train_here(*flags)
    after = checkpoint(tmp_path)["model"]
    assert [name for name in before if torch.equal(before[name], after[name])] == ["prototypes"]
    backbones = {name.split(".")[1] for name in after if name.startswith("backbones")}
    assert backbones == ({mode} if mode in ("rgb", "flow") else {"rgb", "flow"})
    assert (
        0 <= evaluate_here(tmp_path / "checkpoints/last.pt", tmp_path, "--data", videos)["nmi"] <= 1
    )


def test_guidance_queue_and_prototypes_wait_for_their_epochs(videos, tmp_path):
    def losses(name, *flags):
        train_here(
            "--data", videos, "--epochs", 2, "--log-every", 1, "--out", tmp_path / name, *flags
        )
        return [row["loss"] for row in history(tmp_path / name)]

    plain = losses("plain", "--mode", "independent")
    epoch = len(plain) // 2
    for name, flags, first_change in (
        ("guided", ["--guidance-epoch", 1], epoch),
        ("queue", ["--mode", "independent", "--queue-length", 6, "--queue-epoch", 1], epoch + 1),
        ("learned", ["--mode", "independent", "--learn-prototypes"], epoch + 1),
    ):
        assert np.flatnonzero(np.not_equal(losses(name, *flags), plain))[0] == first_change
    lengths = checkpoint(tmp_path / "learned")["model"]["prototypes"].norm(dim=1)
    torch.testing.assert_close(lengths, torch.ones(5))


def test_a_run_starts_from_given_weights_and_prototypes(videos, trained, tmp_path):
    np.save(tmp_path / "p.npy", 3 * np.eye(5, 32))
    start = ["--init", trained, "--prototype-file", tmp_path / "p.npy", "--max-steps", 0]
    train_here("--data", videos, *start, "--out", tmp_path)
    expected = torch.load(trained)["model"] | {"prototypes": torch.eye(5, 32)}
    torch.testing.assert_close(dict(checkpoint(tmp_path)["model"]), dict(expected))


def test_unlabelled_videos_get_label_free_metrics_and_the_warnings(videos, tmp_path, caplog):
    (flat := tmp_path / "flat").mkdir()
    for number in range(8):  # copies of one video, which no training tells apart
        shutil.copy(videos / "videos/test/rising/rising_00.mp4", flat / f"{number}.mp4")
    still = ["--long-frames", 16, "--crop-size", 32, "--short-side", 32, 32, "--flip", 0]
    still += ["--color-jitter", 0, "--grey", 0, "--blur", 0, "--log-every", 1]
    data = ["--data", flat, "--val-fraction", 0.25, "--mode", "rgb", "--prototypes", 7]
    train_here(*data, *still, "--steps", 1, "--out", tmp_path)
    last = summary(tmp_path)["last"]
    assert (last["retrieval"], last["self_retrieval"], last["count"]) == (0.5, 0.5, 2)
    assert last["effective_rank"] == pytest.approx(1, abs=1e-3)
    assert "recall_at_1" not in last
    assert "fewer samples than there are prototypes (7)" in caplog.text

    long = [*data, *still, "--steps", 200, "--out", out := tmp_path / "long"]
    with pytest.raises(UserError, match=r"has collapsed: .* Step 50 is saved"):
        train_here(*long)
    assert checkpoint(out)["step"] == 50
    train_here(*long, "--anyway", "--max-steps", 52)


@pytest.mark.slow
def test_a_collapse_from_a_small_batch_names_the_fix_that_works(tmp_path):
    flags = ["video_ssl/train.py", "--cfg", "demo", "--steps", 60, "--batch-size"]
    log = run(*flags, 6, "--out", tmp_path / "small", ranks=2, succeeds=False)
    assert "has collapsed" in log and "raise --batch-size from 6" in log
    run(*flags, 24, "--out", tmp_path / "large", ranks=2)
    assert summary(tmp_path / "large")["last"]["recall_at_1"] > 0.8


def test_own_data_gets_the_small_recipe_unless_the_demo_s_is_named_or_begun(videos, tmp_path):
    def settings(*flags):
        cfg = load_config(Config, args=["--out", str(tmp_path), *map(str, flags)])
        return cfg.demo, cfg.color_jitter, cfg.batch_size

    (edited := tmp_path / "mine.py").write_text(
        f"base = {str(ROOT / 'video_ssl/cfg.py')!r}\ndata = {str(videos)!r}\nbatch_size = 6"
    )
    assert settings("--data", videos) == (False, 0, 24)
    assert settings("--cfg", edited) == (False, 0, 6)
    assert settings("--data", videos, "--cfg", "demo") == (True, 0.8, 24)
    train_here("--data", videos, "--steps", 1, "--out", tmp_path / "begun")
    assert settings("--data", videos, "--out", tmp_path / "begun")[:2] == (True, 0.8)


def test_flow_that_is_missing_or_of_another_method_is_named(videos, trained, tmp_path, caplog):
    shutil.copytree(videos, copy := tmp_path / "copy")
    flags = ["--data", copy, "--steps", 2, "--out", tmp_path / "run"]
    train_here(*flags, "--max-steps", 1)
    record = copy / "videos_flow/prepared.json"
    record.write_text(record.read_text().replace("dis", "tvl1"))
    with pytest.raises(UserError, match=r"dis flow .*, and is now .* tvl1 flow"):
        train_here(*flags)
    with pytest.raises(UserError, match=r"holds tvl1 flow.* --anyway"):
        evaluate_here(trained, tmp_path, "--data", copy)
    evaluate_here(trained, tmp_path, "--data", copy, "--anyway")
    assert "holds tvl1 flow at short side 32, and the model learns from dis flow" in caplog.text
    (copy / "videos_flow/train/rising/rising_01.mp4").unlink()
    with pytest.raises(UserError, match=r"1 of the videos .* train/rising/rising_01.*--mode rgb"):
        train_here(*flags)


def finetune_here(*flags):
    settings = ["--device", "cpu", "--batch-size", "6", "--warmup-epochs", "0"]
    finetune(load_config(FinetuneConfig, args=[*settings, *map(str, flags)]))


def test_fine_tuning_learns_resumes_exactly_and_names_classes(videos, trained, tmp_path):
    data = [
        "--data",
        videos,
        "--val-data",
        videos,
        "--validate-every",
        99,
        "--checkpoint-every",
        99,
    ]
    flags = ["--init", trained, *data, "--modality", "flow", "--steps", 20, "--lr", 0.02]
    finetune_here(*flags, "--out", tmp_path / "straight")
    finetune_here(*flags, "--out", tmp_path / "resumed", "--max-steps", 4)
    finetune_here(*flags, "--out", tmp_path / "resumed")
    stored = checkpoint(tmp_path / "straight")
    assert_same_bits(checkpoint(tmp_path / "resumed"), stored, "model", "optimizer")
    backbone, head = (group["lr"] for group in stored["optimizer"]["param_groups"])
    assert backbone == pytest.approx(head / 10)

    last = tmp_path / "straight/checkpoints/last.pt"
    metrics = evaluate_here(last, tmp_path, "--data", videos, "--crops", 1)
    assert metrics["top1"] == summary(tmp_path / "straight")["last"]["top1"] > 0.6
    assert evaluate_here(last, tmp_path, "--data", videos)["loss"] != metrics["loss"]  # three crops
    records = predict_here(last, tmp_path, videos / "videos/test")
    assert np.mean([f"/{each['class']}/" in each["file"] for each in records]) > 0.6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "videos/train/rising"], "has no labels"),
        (["--data", "videos/train", "--val-data", "videos/train"], "holds all of --data"),
    ],
)
def test_fine_tuning_needs_labels_and_unseen_videos(
    videos, trained, tmp_path, monkeypatch, flags, message
):
    monkeypatch.chdir(videos)
    with pytest.raises(UserError, match=message):
        finetune_here("--init", trained, "--out", tmp_path, *flags)


def test_the_defaults_are_the_papers_recipe():
    cfg = config_from_recipe(Config, ROOT / "video_ssl/configs/ucf101.py")
    schedule, peak = build_schedule(cfg, steps_per_epoch=14, total=7000), 0.15 * 640**0.5
    rates = [0.3, (0.3 + peak) / 2, peak, (peak + 0.0006) / 2, 0.0006]
    assert [schedule(step) for step in (0, 70, 140, 3570, 7000)] == pytest.approx(rates)


@pytest.mark.slow
def test_the_demo_learns_to_retrieve_unseen_videos(tmp_path):
    def recall():
        data = json.loads((tmp_path / "config.json").read_text())["config"]["data"]
        flags = ["--data", data, "--clips", 10]
        return evaluate_here(tmp_path / "checkpoints/last.pt", tmp_path, *flags)["recall_at_1"]

    run("video_ssl/train.py", "--out", tmp_path, "--max-steps", 0)
    untrained = recall()
    run("video_ssl/train.py", "--out", tmp_path, ranks=2)
    assert recall() >= untrained + 0.2


@pytest.mark.slow
def test_the_demo_runs_on_eight_ranks(tmp_path):
    run_fresh(
        "video_ssl/train.py", "--cfg", "video_ssl/cfg.py", "--steps", 3, "--out", tmp_path, ranks=8
    )
    assert summary(tmp_path)["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["ucf101", "ucf101_s3d", "kinetics400", "unlabelled", "small"])
def test_a_full_size_network_takes_a_step(videos, tmp_path, recipe):
    # The paper's clips would need 30 GB on a CPU.
    brief = ["--batch-size", 2, "--long-frames", 8, "--short-frames", 8, "--short-clips", 1]
    flags = ["--cfg", ROOT / f"video_ssl/configs/{recipe}.py", "--data", videos, *brief]
    train_here(*flags, "--max-steps", 1, "--out", tmp_path)
    assert history(tmp_path)[0]["loss"] > 0
    shutil.rmtree(tmp_path / "checkpoints")


def test_a_run_keeps_the_precision_that_it_started_with_before_a_correction(videos, tmp_path):
    recipe = tmp_path / "mine.py"
    demo, paper = (ROOT / f"video_ssl/configs/{name}.py" for name in ("demo", "ucf101"))

    def precision(out, steps, *flags):
        flags += ("--cfg", recipe, "--data", videos, "--max-steps", steps)
        train_here(*flags, "--out", tmp_path / out)
        return checkpoint(tmp_path / out)["config"]["precision"]

    recipe.write_text(f"{demo.read_text()}keep_every = 100\n")  # as the paper's recipe was
    assert precision("old", 1) == "auto"
    recipe.write_text(f"{demo.read_text()}base = '{paper}'\n")
    assert precision("old", 2) == "auto"
    assert "keeps the --precision auto that it started" in (tmp_path / "old/log.txt").read_text()
    assert precision("moved", 3, "--resume", tmp_path / "old/checkpoints/last.pt") == "auto"
    assert precision("new", 1) == "fp32"
    with pytest.raises(UserError, match="--precision was auto and is now fp32"):
        precision("old", 3, "--precision", "fp32")
    recipe.write_text(f"{recipe.read_text()}precision = 'fp32'\n")
    with pytest.raises(UserError, match="--precision was auto and is now fp32"):
        precision("old", 3)


@pytest.mark.slow
def test_footage_from_one_camera_is_learnt_by_default_and_jitter_is_blamed(tmp_path):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:64, :64]
    room = cv2.resize(rng.integers(110, 160, (4, 4, 3), np.uint8), (64, 64))
    for number in range(120):  # a faint spot moves a little, as lips do
        rows = 32 + 2 * np.sin(rng.uniform(0, 6) + rng.uniform(0.2, 1) * np.arange(12))
        spots = (15 * np.exp(-((x - 32) ** 2 + (y - row) ** 2) / 40) for row in rows)
        frames = [(room - spot[..., None]).astype(np.uint8) for spot in spots]
        write_video(tmp_path / f"videos/{number}.mp4", frames)
    flags = ["video_ssl/train.py", "--data", tmp_path / "videos", "--second-view", "difference"]
    run(*flags, "--max-steps", 150, "--out", tmp_path / "default")
    assert history(tmp_path / "default", "train")[-1]["loss"] < np.log(24) - 0.1
    log = run(*flags, "--cfg", "demo", "--out", tmp_path / "demo", ranks=3, succeeds=False)
    assert log.count("has collapsed") == 1 and "colour jitter" in log
