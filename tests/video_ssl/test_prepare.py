import shutil
import wave

import cv2
import numpy as np
import pytest

from common.errors import UserError
from common.formats.videos import Video, write_video
from tests.common.test_videos import remux
from tests.processes import history, run
from video_ssl.formats.prepared import flow_estimator
from video_ssl.formats.selection import TESTING, Selection

from .conftest import evaluate_here, predict_here, prepare_here, train_here, write_pan


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def lengths(folder):
    return {path.stem: len(Video(path)) for path in folder.rglob("*.mp4")}


def test_odd_videos_work_and_broken_ones_are_named(tmp_path, trained, caplog):
    raw = tmp_path / "raw"
    write_pan(raw / "one frame.mp4", 1)
    write_pan(raw / "odd.size.mkv", 5, size=(37, 71))
    write_pan(raw / "tall.avi", 5, size=(90, 34), codec="mpeg4")
    steady = write_pan(tmp_path / "steady.mp4", 6, rate=8, options={"bf": "0"})
    remux(steady, raw / "variable.mp4", stamp=lambda pts: pts * pts // 2048)
    whole = remux(write_pan(steady, 40), tmp_path / "whole.mp4", movflags="faststart").read_bytes()
    (raw / "cut.mp4").write_bytes(whole[: len(whole) * 3 // 4])
    (raw / "empty.mp4").touch()
    with wave.open(str(raw / "sound.mp4"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))

    out = prepare_here(raw, tmp_path / "out")
    assert lengths(out / "videos") == {"one frame": 1, "odd.size": 5, "tall": 5, "variable": 6}
    assert lengths(out / "videos_flow") == {"one frame": 1, "odd.size": 4, "tall": 4, "variable": 5}
    for name in ("cut", "empty", "sound"):
        assert f"{name}.mp4 " in (out / "skipped.txt").read_text()
        assert f"{name}.mp4 " in caplog.text
    train_here("--data", out, "--steps", 1, "--reverse", 0.5, "--out", tmp_path / "run")
    assert history(tmp_path / "run")[0]["loss"] > 0

    with pytest.raises(UserError, match=r"cut\.mp4 .*--skip-unreadable"):
        predict_here(trained, tmp_path, raw)
    for modality in ("rgb", "flow"):
        records = predict_here(trained, tmp_path, "--skip-unreadable", "--modality", modality, raw)
        assert [np.linalg.norm(each["features"]) for each in records] == pytest.approx([1] * 4)
    metrics = evaluate_here(trained, tmp_path, "--data", raw, "--skip-unreadable")
    assert (metrics["count"], metrics["skipped"]) == (4, 3)


def test_segments_hold_every_frame_once_and_a_restart_fills_the_gaps(tmp_path):
    source = write_pan(tmp_path / "raw/talk.mp4", 31, rate=10)
    write_pan(tmp_path / "raw/brief.mp4", 4, rate=10)
    out = prepare_here(tmp_path / "raw", tmp_path / "out", "--segment-seconds", 1)
    parts = {"talk.part0000": 11, "talk.part0001": 10, "talk.part0002": 10}
    assert lengths(out / "videos") == {"brief": 4, **parts}
    joined = [frame.pixels for p in parts for frame in Video(out / f"videos/{p}.mp4").frames()]
    errors = np.abs(np.array(joined, int) - Video(source).read(range(31))).mean((1, 2, 3))
    assert errors.max() < 10  # the next frame differs by twice that

    whole, untouched = contents(out), (out / "videos/talk.part0000.mp4").stat().st_mtime_ns
    for name in ("videos/talk.part0001", "videos_flow/talk.part0001", "videos_flow/brief"):
        (out / f"{name}.mp4").unlink()
    assert contents(prepare_here(tmp_path / "raw", out, "--segment-seconds", 1)) == whole
    assert (out / "videos/talk.part0000.mp4").stat().st_mtime_ns == untouched
    with pytest.raises(UserError, match="was prepared with"):
        prepare_here(tmp_path / "raw", out)


def test_split_files_travel_and_flow_can_be_added_later(tmp_path):
    raw = tmp_path / "raw"
    for name in ("A/v_A_g01_c01", "A/v_A_g08_c01", "B/v_B_g01_c01"):
        write_pan(raw / f"UCF-101/{name}.avi", 3, codec="mpeg4")
    (lists := tmp_path / "lists").mkdir()
    (lists / "testlist01.txt").write_bytes(b"A/v_A_g01_c01.avi\r\nB/v_B_g01_c01.avi\r\n")
    out = prepare_here(raw, tmp_path / "out", "--split-files", lists, "--flow", "none")
    for path in (out, out / "videos", out / "splits/testlist01.txt"):
        videos = Selection().open(path, None, TESTING)
        assert (len(videos), videos.classes) == (2, ["A", "B"])
    with pytest.raises(UserError, match=r"2 of the videos .* have no flow"):
        videos.with_flow("")
    prepare_here(raw, out)
    assert videos.with_flow("").flow == ("dis", 32)


def test_files_that_would_overwrite_each_other_are_refused(tmp_path):
    write_pan(tmp_path / "raw/a.mp4", 1)
    write_pan(tmp_path / "raw/a.mkv", 1)
    with pytest.raises(UserError, match="differ only in their ending: a"):
        prepare_here(tmp_path / "raw", tmp_path / "out")


def test_tv_l1_finds_the_motion_or_names_the_build_that_it_needs(tmp_path):
    if hasattr(cv2, "optflow"):
        flow = flow_estimator("tvl1")(*Video(write_pan(tmp_path / "a.mp4", 2)).read([0, 1]))
        assert np.median(flow, (0, 1)) == pytest.approx([127.5 * (1 + 8 / 20), 127.5], abs=5)
    else:
        with pytest.raises(UserError, match="opencv-contrib-python-headless"):
            flow_estimator("tvl1")


def test_the_real_videos_go_through_preparing_training_and_predicting(real_data, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    for name in ("bikes.mp4", "carphone_pristine.mp4", "tree.avi"):
        shutil.copy(real_data / "video" / name, raw)
    flags = ["--short-side", 64, "--segment-seconds", 4]
    out = prepare_here(raw, tmp_path / "out", *flags)
    assert sum(lengths(out / "videos").values()) == 250 + 120 + 68
    train_here("--data", out, "--val-fraction", 0.3, "--steps", 2, "--out", tmp_path / "run")
    last = tmp_path / "run/checkpoints/last.pt"
    records = predict_here(last, tmp_path, "--gallery", out, "--plots", tmp_path, raw)
    assert len(records) == 3
    for record in records:  # a raw video is nearest to its own prepared copy
        stem = record["file"].rpartition("/")[2].split(".")[0]
        assert f"videos/{stem}." in record["neighbours"][0]["file"]


@pytest.mark.slow
def test_two_ranks_prepare_what_one_does(videos, tmp_path):
    shutil.copytree(videos / "videos/test", raw := tmp_path / "raw")
    flags = ["--data", raw, "--out", tmp_path / "two", "--short-side", 32]
    run("video_ssl/prepare.py", *flags, ranks=2)
    assert contents(tmp_path / "two") == contents(prepare_here(raw, tmp_path / "one"))


def test_a_strip_that_no_encoder_takes_is_named_and_the_rest_is_done(tmp_path):
    write_pan(tmp_path / "raw/good.mp4", 2)
    write_video(tmp_path / "raw/strip.mp4", np.zeros((2, 16, 1400, 3), np.uint8))
    out = prepare_here(tmp_path / "raw", tmp_path / "out", "--short-side", 256)
    assert lengths(out / "videos") == {"good": 2}
    assert "strip.mp4 is 1400 × 16" in (out / "skipped.txt").read_text()


def test_stale_flow_goes_even_if_none_is_asked_for(tmp_path):
    write_pan(tmp_path / "raw/a.mp4", 3), write_pan(tmp_path / "raw/b.mp4", 3)
    out = prepare_here(tmp_path / "raw", tmp_path / "out")
    write_pan(tmp_path / "raw/b.mp4", 5)
    assert lengths(prepare_here(tmp_path / "raw", out, "--flow", "none") / "videos_flow") == {
        "a": 2
    }
