"""Each task's `load_predictor`, weights from the hub, and exports that load back."""

import importlib
import json

import numpy as np
import pytest
from PIL import Image

from common.config import parse_flags
from common.errors import UserError
from common.formats.images import write_image
from common.formats.videos import write_video
from common.scripts.options import ExportOptions

from .processes import ROOT, TASKS
from .test_formats import train_as_stored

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
    assert len(predictor("deepfake")(PIXELS[[0, 0, 0]])["faces"][0]["frames"]) == 3


@pytest.mark.parametrize("task", TASKS)
def test_an_export_on_the_hub_predicts_as_its_checkpoint_and_starts_a_run(
    task, tmp_path, monkeypatch
):
    script = importlib.import_module(f"{task}.export")
    options = getattr(script, "Options", ExportOptions)
    script.export(options(checkpoint=stored(task), out=tmp_path / "net.safetensors"))

    def download(repository, file, revision):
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
