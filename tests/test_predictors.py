"""Each task's `load_predictor`, weights from the hub, and exports that load back."""

import importlib
import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from common.config import parse_flags
from common.errors import UserError
from common.formats.held import HELD
from common.formats.images import write_image
from common.formats.videos import Video, write_video
from common.scripts.options import ExportOptions

from .processes import ROOT, TASKS
from .test_formats import STORED, train_as_stored

OPTIONS = {"deepfake": {"crop": "never"}, "face": {"align": "never"}}
PIXELS = np.random.default_rng(0).integers(256, size=(8, 40, 56, 3), dtype=np.uint8)


def stored(task):
    return ROOT / "tests/formats/v1" / task / "last.pt"


def predictor(task, checkpoint=None, **options):
    load = importlib.import_module(f"{task}.predict").load_predictor
    return load(checkpoint or stored(task), device="cpu", **OPTIONS.get(task, {}), **options)


def write_sample(task, folder):
    """A lossless file, and its pixels."""
    if task == "video_ssl":
        write_video(folder / "a.mkv", PIXELS, 25, "ffv1", "bgr0")
        return folder / "a.mkv", PIXELS
    write_image(folder / "a.png", PIXELS[0])
    return folder / "a.png", PIXELS[0]


def row_of_the_script(task, file):
    script, out = importlib.import_module(f"{task}.predict"), file.with_suffix(".json")
    flags = [text for k, v in OPTIONS.get(task, {}).items() for text in (f"--{k}", v)]
    flags += ["--checkpoint", stored(task), "--device", "cpu", "--json", out, file]
    script.predict(parse_flags(script.Options, list(map(str, flags))))
    (row,) = json.loads(out.read_text())
    return row


@pytest.mark.parametrize("task", TASKS)
def test_a_path_an_image_and_an_array_give_the_scripts_row_in_silence(
    task, tmp_path, capfd, caplog
):
    file, pixels = write_sample(task, tmp_path)
    expected = row_of_the_script(task, file)
    capfd.readouterr(), caplog.clear()
    predict = predictor(task)
    assert predict(file) == predict(str(file)) == expected
    assert predict([file, file]) == [expected] * 2 and predict([]) == []
    assert predict(pixels) == expected | {"file": None}
    if task != "video_ssl":
        assert predict(Image.open(file)) == expected | {"file": None}
    assert [row["file"] for row in predict([pixels, file])] == [None, str(file)]
    assert capfd.readouterr() == ("", "") and not caplog.records


@pytest.mark.parametrize("task", TASKS)
def test_bad_input_raises_our_error(task, tmp_path):
    predict = predictor(task)
    (broken := write_sample(task, tmp_path)[0]).write_text("broken")
    for given, message in [
        (tmp_path / "gone.jpg", "gone.jpg"),
        (broken, broken.name),
        (tmp_path, "is a folder"),
        (PIXELS[0] / 255, "float64 .* Give uint8"),
        (PIXELS[0].transpose(2, 0, 1), r"\(3, 40, 56\)"),
        (7, "not int"),
    ]:
        with pytest.raises(UserError, match=message) as caught:
            predict(given)
        assert "--skip-unreadable" not in str(caught.value)
    with pytest.raises(UserError, match="Did you mean batch_size"):
        predictor(task, batchsize=1)
    with pytest.raises(UserError, match=r"run predict\.py"):
        predictor(task, plots="here")


def test_images_and_videos_are_not_mistaken_for_each_other():
    with pytest.raises(UserError, match=r"np\.stack"):
        predictor("video_ssl")(list(PIXELS))
    with pytest.raises(UserError, match=r"list\(array\)"):
        predictor("relabel")(PIXELS)
    assert len(predictor("deepfake")(PIXELS[[0] * 11])["faces"][0]["frames"]) == 3


@pytest.mark.parametrize("task", TASKS)
def test_an_export_on_the_hub_predicts_as_its_checkpoint_and_starts_a_run(
    task, tmp_path, monkeypatch
):
    script = importlib.import_module(f"{task}.export")
    options = getattr(script, "Options", ExportOptions)
    script.export(options(checkpoint=stored(task), out=tmp_path / "net.safetensors"))

    def download(repository, file, repo_type, revision):
        assert (repository, file, revision) == ("lab/model", "v/net.safetensors", "abc")
        return tmp_path / "net.safetensors"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    address, (file, _) = "hf://lab/model@abc/v/net.safetensors", write_sample(task, tmp_path)
    assert predictor(task, address)(file) == predictor(task)(file)
    with pytest.raises(UserError, match=r"Cannot get hf://lab/other/net\.pt"):
        predictor(task, "hf://lab/other/net.pt")
    with pytest.raises(UserError, match="Write hf://OWNER/REPO/FILE"):
        predictor(task, "hf://lab/model")
    train_as_stored(task, tmp_path / "run", "--init", address, "--max-steps", 1)
    assert "tensors from hf:" in (tmp_path / "run/log.txt").read_text()


@pytest.mark.parametrize("task", TASKS)
def test_a_bad_item_is_named_by_its_place_or_gets_a_row_of_its_own(task, tmp_path):
    file, pixels = write_sample(task, tmp_path)
    (broken := file.with_stem("broken")).write_text("broken")
    for items, message in [([file, broken], r"inputs\[1\]: .*broken"), ([7], r"inputs\[0\]: Give")]:
        with pytest.raises(UserError, match=message):
            predictor(task)(items)
    good, bad, empty, last = predictor(task, skip_unreadable=True)(
        [file, broken, Image.new("RGB", (0, 0)), pixels]
    )
    assert good == predictor(task)(file) and last == good | {"file": None}
    assert bad["file"] == str(broken) and "inputs[1]" in bad["error"]
    assert empty == {"file": None, "error": "inputs[2]: The image is empty."}


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_is_read_or_refused(mode):
    grey = Image.fromarray(PIXELS[0, ..., 0] // 51 * 51)
    if mode.startswith("I;16"):
        order = ">" if mode.endswith("B") else "<"
        image = Image.frombytes(
            mode, grey.size, (np.asarray(grey, "u2") * 257).astype(f"{order}u2").tobytes()
        )
    else:
        image = grey.convert(
            {"La": "LA", "RGBa": "RGBA", "PA": "P", "LAB": "RGB"}.get(mode, mode)
        ).convert(mode)
    if mode in ("I", "F"):
        with pytest.raises(UserError, match="convert it to 8 bits"):
            predictor("relabel")(image)
        return
    expected = predictor("relabel")(image.convert("L") if mode == "1" else grey)
    assert predictor("relabel")(image)["probabilities"] == pytest.approx(
        expected["probabilities"], abs=0.01
    )


def test_threads_get_the_serial_results(real_data):
    detector = real_data / "face/face_detection_yunet_2023mar.onnx"
    load = importlib.import_module("face.predict").load_predictor
    predict = load(stored("face"), device="cpu", detector=detector)
    files = sorted((real_data / "face/orl/test").glob("*/*_0001.jpg"))[:4]
    photos = [
        Image.open(file).resize((200 + 40 * n, 240 + 40 * n)) for n, file in enumerate(files)
    ] * 4
    with ThreadPoolExecutor(4) as threads:
        assert len(files) == 4 and list(threads.map(predict, photos)) == list(map(predict, photos))
    with pytest.raises(UserError, match=r"^inputs\[1\] shows no face"):
        predict([photos[0], np.zeros((200, 200), np.uint8)])
    assert not logging.getLogger("vision_recipes").disabled


def test_a_copy_of_an_unfinished_gallery_is_refused(tmp_path):
    known = shutil.copytree(STORED / "face/data", tmp_path / "known")
    photo = min(known.glob("*/*.jpg"))
    (known / "z.jpg").write_text("broken")
    with pytest.raises(UserError, match=r"z\.jpg"):
        predictor("face", gallery=known, batch_size=1)(photo)
    with pytest.raises(UserError, match="lacks photos"):
        predictor("face", gallery=shutil.copy(known / ".gallery.npz", tmp_path / "a.npz"))(photo)
    (known / "z.jpg").unlink()
    person = predictor("face", gallery=known, threshold=1.0)(photo)["person"]
    again = shutil.copy(known / ".gallery.npz", tmp_path / "b.npz")
    assert (
        predictor("face", gallery=again, threshold=1.0)(photo)["person"]
        == person
        == photo.parent.name
    )


@pytest.mark.parametrize("task", TASKS)
def test_an_array_touches_no_disk(task, monkeypatch):
    predict, pixels = predictor(task), PIXELS if task == "video_ssl" else PIXELS[0]
    expected = predict(pixels)
    monkeypatch.setattr("tempfile.tempdir", "/dev/null/none")
    assert predict(pixels) == expected and not HELD


def test_windows_and_the_whole_video_share_one_decoding(tmp_path, monkeypatch):
    write_video(file := tmp_path / "long.mp4", np.tile(PIXELS, (12, 1, 1, 1)))
    decoded, decode = [], Video._decode

    def counted(*arguments, **options):
        for frame in decode(*arguments, **options):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(Video, "_decode", counted)
    assert len(predictor("video_ssl", window=1, window_step=0.25)(file)["windows"]) > 8
    assert 90 <= len(decoded) <= 98
