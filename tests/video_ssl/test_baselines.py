"""Other starts than our pretraining, two-stream classifiers, and protocols that cannot leak."""

import shutil

import numpy as np
import pytest
import torch
from torchvision.models import video as zoo

from common.config import load_config
from common.doubts import going_on
from common.errors import UserError
from common.files import write_json
from tests.processes import checkpoint
from video_ssl.dataset import EvaluationClips, views_of
from video_ssl.finetune import finetune
from video_ssl.formats.catalogue import Catalogue
from video_ssl.formats.selection import TESTING, TRAINING, Selection
from video_ssl.options import FinetuneConfig
from video_ssl.weights import load_trained

from .conftest import evaluate_here, predict_here, prepare_here, train_here, write_pan


def finetune_here(out, *flags):
    settings = ["--device", "cpu", "--batch-size", 6, "--steps", 2, "--out", out, *flags]
    finetune(load_config(FinetuneConfig, args=list(map(str, settings))))
    return out / "checkpoints/last.pt"


@pytest.mark.parametrize("name", ["r2plus1d_18", "s3d"])
def test_torchvisions_weights_give_torchvisions_logits(name, tmp_path, monkeypatch):
    theirs = getattr(zoo, name)()
    if name == "s3d":
        theirs.avgpool = torch.nn.AdaptiveAvgPool3d(1)  # its own needs 224 pixels
    pixels = torch.randint(256, (2, 1, 8, 32, 32, 3), dtype=torch.uint8)
    weights = {"r2plus1d_18": zoo.R2Plus1D_18_Weights, "s3d": zoo.S3D_Weights}[name].DEFAULT
    preset = weights.transforms()
    clips = ((pixels[:, 0] / 255 - torch.tensor(preset.mean)) / torch.tensor(preset.std)).movedim(
        4, 1
    )
    for layer in theirs.modules():  # statistics that fit, or the input would die out
        layer.momentum = 1.0
    theirs(clips)
    torch.save(theirs.state_dict(), tmp_path / "weights.pth")
    monkeypatch.setattr(
        type(weights), "get_state_dict", lambda *_, **__: torch.load(tmp_path / "weights.pth")
    )
    for source in (tmp_path / "weights.pth", name):
        trained = load_trained(source)
        torch.testing.assert_close(inputs := trained.model.normalize["rgb"](pixels[:, 0]), clips)
        clips_logits = trained.model(pixels)
        # In float32 the two orders of summing differ, by as much as the processor likes.
        logits = trained.model.double().head(trained.model.backbones["rgb"](inputs.double()))
        torch.testing.assert_close(logits, theirs.double().eval()(inputs.double()))
        assert (clips_logits - logits).norm() < 0.01 * logits.norm()
        assert trained.classes == weights.meta["categories"]


@pytest.mark.slow
def test_torchvisions_weights_serve_all_three_scripts(videos, tmp_path):
    torch.save(zoo.r2plus1d_18().state_dict(), weights := tmp_path / "weights.pth")
    part = videos / "videos/test"
    metrics = evaluate_here(weights, tmp_path, "--data", part)
    assert "recall_at_1" in metrics and "top1" not in metrics
    (row,) = predict_here(weights, tmp_path, next(part.rglob("*.mp4")))
    assert len(row["features"]) == 512 and row["class"] in load_trained(weights).classes
    tuned = finetune_here(tmp_path, "--init", weights, "--data", videos, "--batch-size", 2)
    assert load_trained(tuned).cfg.statistics == "kinetics"


def test_two_classifiers_from_scratch_and_their_mean(videos, tmp_path, caplog):
    flags = ["--scratch", "demo", "--data", videos, "--label-fraction", 0.34, "--modality"]
    rgb, flow = (finetune_here(tmp_path / name, *flags, name) for name in ("rgb", "flow"))
    assert "--label-fraction keeps 6 of them" in caplog.text
    assert {
        g["lr_scale"] for g in checkpoint(tmp_path / "rgb")["optimizer"]["param_groups"][:1]
    } == {1}
    alone = [evaluate_here(one, tmp_path, "--data", videos)["top1"] for one in (rgb, flow)]
    both = evaluate_here(rgb, tmp_path, "--data", videos, "--flow-checkpoint", flow)
    assert [both["top1"], both["flow_top1"]] == alone and "both_top1" in both

    video = next(videos.glob("videos/test/*/*.mp4"))
    (mean,) = predict_here(rgb, tmp_path, video, "--flow-checkpoint", flow)
    chances = 0
    for trained in map(load_trained, (rgb, flow)):
        views = views_of(trained.cfg, trained.model.modalities, 2, flow=trained.flow)
        (clips,) = EvaluationClips(Catalogue.of(video.parent, {video.name: ""}), views)[0].values()
        chances += trained.model(torch.from_numpy(clips)[None])[0].detach().softmax(0) / 2
    assert mean["class"] == trained.classes[chances.argmax()]
    assert mean["probability"] == pytest.approx(chances.max().item(), abs=1e-5)
    with pytest.raises(UserError, match="must be classifiers"):
        evaluate_here(flow, tmp_path, "--data", videos, "--flow-checkpoint", rgb)


def test_a_share_of_the_labels_holds_every_class_and_each_smaller_share(videos):
    whole = Selection().open(videos, None, TRAINING)
    small, large = (whole.share_of_each_class(share, seed=1) for share in (0.01, 0.67))
    assert np.bincount(small.labels).tolist() == [1] * 6 and len(large) == 12
    assert set(small.names) < set(large.names)


@pytest.fixture
def ucf(tmp_path):
    """Its lists lie beside it. Fold n tests group n."""
    names = {g: [f"{c}/v_{c}_g0{g}_c01.avi" for c in ("Jump", "Run")] for g in (1, 2, 3)}
    (lists := tmp_path / "ucfTrainTestlist").mkdir()
    for fold, tested in names.items():
        for name in tested:
            write_pan(tmp_path / "UCF-101" / name, 6, seed=fold)
        trained = [name for group in names if group != fold for name in names[group]]
        (lists / f"trainlist0{fold}.txt").write_text("".join(f"{n} 1\n" for n in trained))
        (lists / f"testlist0{fold}.txt").write_text("\n".join(tested))
    return tmp_path / "UCF-101"


def test_evaluation_takes_the_checkpoints_fold_and_warns_of_another(ucf, tmp_path, caplog):
    train_here("--data", ucf, "--fold", 2, "--mode", "rgb", "--steps", 1, "--out", tmp_path / "run")
    last = tmp_path / "run/checkpoints/last.pt"
    assert evaluate_here(last, tmp_path, "--data", ucf)["count"] == 2
    assert "was trained on" not in caplog.text
    prepared = prepare_here(ucf, tmp_path / "prepared", "--flow", "none")
    assert evaluate_here(last, tmp_path, "--data", prepared, "--fold", 1)["trained_on"]
    assert "trained on 2 of the 2 videos" in caplog.text and "Use --fold 2" in caplog.text
    shutil.rmtree(ucf)
    with pytest.raises(UserError, match=r"--fold 3 scores.* --anyway"):
        evaluate_here(last, tmp_path, "--data", prepared, "--fold", 3)
    evaluate_here(last, tmp_path, "--data", prepared, "--fold", 3, "--anyway")
    assert "--fold 3 scores videos that it was trained on" in caplog.text


def test_a_run_from_before_the_lists_were_found_keeps_all_its_videos(ucf, tmp_path, caplog):
    out = tmp_path / "run"
    flags = ["--data", ucf, "--mode", "rgb", "--steps", 2, "--out", out]
    train_here(*flags, "--no-find-lists", "--max-steps", 1)
    stored = checkpoint(out)
    del stored["config"]["find_lists"]
    torch.save(stored, last := out / "checkpoints/last.pt")
    write_json(out / "config.json", {"config": stored["config"]})
    evaluate_here(last, tmp_path, "--data", ucf)
    assert "trained on 2 of the 2 videos" in caplog.text
    train_here(*flags)
    assert checkpoint(out)["step"] == 2 and caplog.text.count("Training on 6 videos") == 2
    assert "keeps the --find-lists False" in caplog.text
    train_here(*flags, "--out", tmp_path / "new")
    assert "Training on 4 videos" in caplog.text


def test_ucf101_without_its_lists_is_not_passed_off_as_the_standard(ucf, tmp_path, caplog):
    shutil.rmtree(tmp_path / "ucfTrainTestlist")
    with pytest.raises(UserError, match=r"the standard one.* --anyway"):
        assert len(Selection().open(ucf, None, TESTING)) == 6
    with going_on(True):
        assert len(Selection().open(ucf, None, TESTING)) == 6
    assert "no figure on it is the standard one" in caplog.text


def test_one_split_is_prepared_and_another_joins_it(ucf, tmp_path):
    for split, count in (("test", 2), ("train", 6), ("test", 6)):
        out = prepare_here(ucf, tmp_path / "out", "--split", split)
        assert [len(list(out.glob(f"{n}/*/*.mp4"))) for n in ("videos", "videos_flow")] == [
            count
        ] * 2


def test_a_long_job_is_announced(ucf, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("video_ssl.prepare._MANY_VIDEOS", 2)
    prepare_here(ucf, tmp_path / "quick")
    assert "CPU hours" not in caplog.text
    monkeypatch.setattr("video_ssl.prepare.flow_seconds", lambda *_: 36_000)
    prepare_here(ucf, tmp_path / "slow")
    assert "6 videos takes 60 CPU hours" in caplog.text


IDS = [f"-_cdEfGhIj{n}" for n in range(4)]
TABLE = "label,youtube_id,time_start,time_end,split\n" + "".join(
    f"{'ab'[n % 2]},{name},0,10,train\n" for n, name in enumerate(IDS)
)


def test_kinetics_takes_the_good_copies(tmp_path):
    names = [f"train/{name}_000000_000010.mp4" for name in IDS]
    good = names[0].replace("train", "replacement/replacement_for_corrupted_k400")
    for name in (*names, good):
        write_pan(tmp_path / name, 1)
    (tmp_path / "train.csv").write_text(TABLE)
    assert list(Selection().open(tmp_path, None, TRAINING).names) == [good, *names[1:]]


def test_kinetics_files_may_be_named_by_their_ids(tmp_path, caplog):
    for name in IDS:
        write_pan(tmp_path / f"train/{name}.mp4", 1)
    (tmp_path / "train.csv").write_text(TABLE)
    assert Selection().open(tmp_path, None, TRAINING).labels.tolist() == [0, 1, 0, 1]
    assert "ignored" not in caplog.text


def test_kinetics_as_mmaction_keeps_it_raw_and_prepared(tmp_path):
    for part, numbers in (("train", range(6)), ("val", range(6, 10))):
        for n in numbers:
            write_pan(tmp_path / f"k/videos_{part}/aB-dEfGhIj{n}.mp4", 2)
        rows = "".join(f"aB-dEfGhIj{n}.mp4 {n % 2}\n" for n in numbers)
        (tmp_path / f"k/kinetics400_{part}_list_videos.txt").write_text(rows)
    for data in (tmp_path / "k", prepare_here(tmp_path / "k", tmp_path / "out", "--flow", "none")):
        parts = [Selection().open(data, None, usual) for usual in (TRAINING, TESTING)]
        assert [(len(part), part.classes) for part in parts] == [(6, ["0", "1"]), (4, ["0", "1"])]
