"""The saved gallery, searching by time, and an image encoder as the model."""

import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
import timm
import torch

from common.errors import UserError
from common.formats.videos import Video, write_video
from video_ssl.weights import load_model, load_trainable

from .conftest import evaluate_here, predict_here, write_pan


def test_a_gallery_is_embedded_once_and_follows_its_videos(trained, videos, tmp_path, caplog):
    gallery = shutil.copytree(videos / "videos/test", tmp_path / "gallery")
    query = next(videos.glob("videos/train/*/*"))

    def search(*flags, gallery=gallery):
        caplog.clear()
        (row,) = predict_here(trained, tmp_path, query, "--gallery", gallery, "--top", 99, *flags)
        return row, caplog.text.partition("Embedding ")[2][:1]

    (first, embedded), again = search(), search()
    assert embedded == "6" and again == (first, "")
    features = {row["file"]: row["features"] for row in predict_here(trained, tmp_path, gallery)}
    for hit in first["neighbours"]:
        assert hit["cosine"] == pytest.approx(
            np.dot(first["features"], features[hit["file"]]), abs=1e-5
        )

    shutil.copy(query, gallery / "same.mp4")
    (gallery / "torn.mp4").write_bytes(b"x")
    with pytest.raises(UserError, match=r"torn\.mp4 .*--skip-unreadable"):
        search()
    for _ in range(2):
        row, embedded = search("--skip-unreadable")
        assert embedded == "1" and row["neighbours"][0]["file"] == str(gallery / "same.mp4")
    saved = shutil.copy(gallery / ".gallery.npz", tmp_path / "copy.npz")
    assert search(gallery=saved)[0]["neighbours"][0]["file"] == "same.mp4"
    with pytest.raises(UserError, match="another model"):
        search("--modality", "flow", gallery=saved)
    assert search("--skip-unreadable", "--window", 0.2)[1] == "8"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_hit_names_the_seconds_of_its_moment(workers, trained, tmp_path):
    parts = [Video(write_pan(tmp_path / f"{n}.mp4", 10, seed=n)).read(range(10)) for n in range(5)]
    write_video(tmp_path / "long.mkv", np.concatenate(parts), 20, "ffv1", "bgr0")
    write_video(tmp_path / "query.mkv", parts[3], 20, "ffv1", "bgr0")
    flags = ["--window", 0.5, "--window-step", 0.1, "--workers", workers, "--plots", tmp_path]
    queries = [tmp_path / "query.mkv", tmp_path / "long.mkv"]
    short, long = predict_here(trained, tmp_path, *queries, "--gallery", queries[1], *flags)
    best = short["neighbours"][0]
    assert (best["start"], best["end"], best["cosine"]) == (1.5, 2.0, pytest.approx(1, abs=1e-5))
    spans = sorted((hit["start"], hit["end"]) for hit in short["neighbours"])
    assert len(spans) > 2 and np.diff(np.ravel(spans)).min() >= 0
    assert [each["start"] for each in long["windows"]] == pytest.approx(np.arange(21) / 10)
    assert long["windows"][15]["features"] == pytest.approx(short["features"], abs=1e-5)


def test_times_follow_a_variable_frame_rate(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=16, height=16)
        for tenth in (5, 6, 7, 30, 31):
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            frame.pts, frame.time_base = tenth, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    assert Video(tmp_path / "a.mkv").times()[:-1] == pytest.approx([0, 0.1, 0.2, 2.5, 2.6])


def test_an_image_encoder_is_averaged_over_the_frames(videos, tmp_path):
    encoder = timm.create_model("test_resnet", num_classes=0).eval()
    timm.models._hub.save_for_hf(encoder, tmp_path, safe_serialization=True)
    name, clips = f"local-dir:{tmp_path}", torch.randn(2, 3, 4, 32, 32)
    expected = torch.stack([encoder(frames) for frames in clips.unbind(2)]).mean(0)
    torch.testing.assert_close(load_model(name)(clips), expected)
    assert evaluate_here(name, tmp_path, "--data", videos, "--cfg", "demo")["count"] == 6
    query = next(videos.glob("videos/test/*/*"))
    (row,) = predict_here(name, tmp_path, query, "--gallery", query)
    assert row["neighbours"][0]["cosine"] == pytest.approx(1, abs=1e-5)
    with pytest.raises(UserError, match="is an image encoder"):
        load_trainable(name)
