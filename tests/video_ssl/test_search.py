"""The saved gallery, searching by time, and an image encoder as the model."""

import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
import timm
import torch
from PIL import Image

from common.errors import UserError
from common.formats.videos import Video, write_video
from video_ssl.dataset import views_of
from video_ssl.options import Config
from video_ssl.predict import load_predictor
from video_ssl.weights import load_model, load_trainable

from ..common.test_videos import damage, record, seen  # noqa: F401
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
    flags += ["--clips", 4]  # as many as a window holds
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


def test_an_image_encoder_takes_frames_by_the_video_s_length():
    views = views_of(Config(), ["rgb"], None)
    numbers = [[clip.numbers.item() for clip in views.clips_of(n)] for n in (1, 48, 600, 10**6)]
    assert numbers[:2] == [[0] * 4, [6, 18, 30, 42]]
    assert [len(each) for each in numbers] == [4, 4, 10, 32]


def test_words_find_what_open_clip_finds(small_clip, tmp_path):
    import open_clip

    (gallery := tmp_path / "gallery").mkdir()
    model, _, transform = open_clip.create_model_and_transforms(small_clip)
    tokens, expected = open_clip.get_tokenizer(small_clip)(["a person falls"]), {}
    for number, length in enumerate((3, 30, 400)):
        pixels = np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)
        write_video(file := gallery / f"{number}.mkv", [pixels] * length, 25, "ffv1", "bgr0")
        with torch.no_grad():
            image, text, *_ = model.eval()(transform(Image.fromarray(pixels))[None], tokens)
        expected[str(file)] = pytest.approx(float(image @ text.T), abs=1e-4)
    name, flags = f"clip/{small_clip}", ["--gallery", gallery, "--precision", "fp32"]
    (row,) = predict_here(name, tmp_path, *flags, "--text", "a person falls", "--plots", tmp_path)
    assert {hit["file"]: hit["cosine"] for hit in row["neighbours"]} == expected
    moments = load_predictor(name, gallery=gallery, window=4, top=9, precision="fp32")
    hits = moments.search("a person falls")["neighbours"]
    assert len(hits) >= 4 and all(hit["cosine"] == expected[hit["file"]] for hit in hits)
    for text, message in (("word " * 20, "is longer than"), (" ", "is empty")):
        with pytest.raises(UserError, match=message):
            predict_here(name, tmp_path, *flags, "--text", text)


def test_only_clip_reads_words(trained, videos, tmp_path):
    with pytest.raises(UserError, match="reads no words"):
        predict_here(trained, tmp_path, "--gallery", videos, "--text", "a disc")


def test_windows_follow_a_variable_frame_rate(trained, tmp_path):
    stamps = [*range(100), *range(100, 500, 5)]  # 4 seconds at 25 frames a second, then 16 at 5
    (row,) = predict_here(
        trained, tmp_path, record(tmp_path / "a.mkv", "ffv1", stamps), "--window", 4
    )
    spans = np.array([(each["start"], each["end"]) for each in row["windows"]])
    assert spans[:-1, 0] == pytest.approx(np.arange(len(spans) - 1))
    assert np.diff(spans) == pytest.approx(4, abs=0.2) and spans[-1, 1] > 19.8


def test_a_long_trimmed_recording_is_decoded_about_once(trained, seen, tmp_path):  # noqa: F811
    path = record(tmp_path / "a.mp4", "libx264", range(1500), trim=5)
    predict_here(trained, tmp_path, path, "--window", 4)
    assert 1495 <= len(seen) < 1.25 * 1495


def test_a_gallery_has_transport_streams_and_a_damaged_recording(trained, tmp_path, caplog):
    (gallery := tmp_path / "gallery").mkdir()
    camera = record(gallery / "camera.ts", "libx264", range(60))
    shutil.copy(camera, gallery / "camcorder.M2TS")
    damage(record(gallery / "damaged.mp4", "libx264", range(100)), [21])
    flags = ["--gallery", gallery, "--window", 4, "--workers", 0]
    (row,) = predict_here(trained, tmp_path, camera, *flags)
    assert len({hit["file"] for hit in row["neighbours"]}) == 3
    assert "damaged.mp4 has 1 damaged packet" in caplog.text
