"""Who gets a name: not strangers, and no face that cannot be judged."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

from common.checkpoint import download_from_hub
from common.errors import UserError
from common.scripts.detection import Detector
from face.inference.gallery import Gallery
from face.inference.naming import settle_threshold
from face.metrics import unit_length
from face.predict import load_predictor
from face.prepare import Options, prepare
from face.weights import Trained
from tests.processes import ROOT


def drawn(rng, people, photos, likeness):
    """Directions of photos, around their people's, which share `likeness` with everybody's."""
    centres = rng.normal(size=(people, 1, 64)) + likeness
    around = centres + 0.5 * rng.normal(size=(people, photos, 64))
    return unit_length(around.reshape(-1, 64)).astype(np.float32).reshape(people, photos, 64)


@pytest.mark.parametrize("likeness", [0, 1, 3])
@pytest.mark.parametrize("photos", [1, 3])
@pytest.mark.parametrize(("people", "draws"), [(5, 60), (50, 10), (500, 2)])
def test_few_strangers_get_a_name_however_alike_faces_are(people, draws, photos, likeness):
    rng, named, right = np.random.default_rng(0), [], []
    for _ in range(draws):
        known, strangers = drawn(rng, people, photos + 1, likeness), drawn(rng, 500, 1, likeness)
        names = [f"p{n // photos}" for n in range(people * photos)]
        gallery = Gallery(names, names, known[:, 1:].reshape(-1, 64))
        threshold = settle_threshold(gallery, 0.01, None)
        for shares, asked in ((named, strangers), (right, known)):
            shares.append(2 - 2 * (asked[:, 0] @ gallery.directions.T).max(1) < threshold)
    assert np.mean(named) <= 0.02
    assert likeness or people < 50 or np.mean(right) > 0.97


def test_a_few_people_need_a_measured_threshold(caplog):
    names = ["a", "a", "b", "b"]
    gallery = Gallery(names, names, drawn(np.random.default_rng(0), 2, 2, 0).reshape(-1, 64))
    assert settle_threshold(gallery, 0.01, None) is None
    assert settle_threshold(gallery, 0.01, Trained(None, None, 0.9)) == pytest.approx(0.9)
    assert "4 of 4 enrolled photos are named rightly" in caplog.text


@pytest.fixture(scope="module")
def sface(real_data):
    pytest.importorskip("onnxruntime")
    folder = real_data / "face"
    detector = folder / "face_detection_yunet_2023mar.onnx"
    return lambda **more: load_predictor(folder / "sface_int8.onnx", detector=detector, **more)


@pytest.fixture(scope="module")
def portraits(real_data):
    """Two photos of each of 30 people."""
    folders = sorted((real_data / "face/orl/train").iterdir())
    files = (sorted(folder.iterdir())[:2] for folder in folders)
    return [[Image.open(f).convert("RGB").resize((224, 224)) for f in own] for own in files]


def enrol(folder, photos):
    folder.mkdir(exist_ok=True)
    for number, photo in enumerate(photos):
        photo.save(folder / f"p{number}.png")
    return folder


CHANGES = {
    "upright": lambda photo: photo,
    **{f"{a} degrees": lambda photo, a=a: photo.rotate(a) for a in (90, 180, 270)},
    "loose, at 112": lambda photo: ImageOps.expand(photo, 70, "gray").resize((112, 112)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_known_are_named_and_no_stranger(change, sface, portraits, tmp_path):
    firsts, seconds = ([CHANGES[change](own[n]) for own in portraits] for n in (0, 1))
    name = sface(gallery=enrol(tmp_path, firsts[:15]), threshold=1.0)
    assert [row["person"] for row in name(firsts[15:])] == [None] * 15
    assert sum(row["person"] == f"p{n}" for n, row in enumerate(name(seconds[:15]))) >= 13


def test_sface_names_a_few_people_by_its_measured_thresholds(sface, portraits, tmp_path):
    right = wrong = 0
    for first in range(0, 30, 5):
        known = enrol(tmp_path / str(first), [own[0] for own in portraits[first : first + 5]])
        names = [row["person"] for row in sface(gallery=known)([own[1] for own in portraits])]
        right += sum(names.pop(first) == f"p{n}" for n in range(5))
        wrong += sum(name is not None for name in names)
    assert right >= 0.97 * 30 and wrong <= 0.02 * 150


def test_a_turned_face_keeps_its_place_in_the_photo(sface, portraits):
    photo = ImageOps.expand(portraits[0][0], (10, 30, 90, 0), "gray")
    upright, turned = sface()([photo, photo.rotate(90, expand=True)])
    x, y = np.transpose(upright["landmarks"])
    np.testing.assert_allclose(turned["landmarks"], np.transpose([y, photo.width - x]), atol=1)


@pytest.mark.parametrize("blur", [ImageFilter.GaussianBlur(5), ImageFilter.BoxBlur((15, 0))])
def test_a_blurred_face_is_neither_enrolled_nor_named(blur, sface, portraits, tmp_path):
    sharp = [own[0] for own in portraits[:6]]
    enrol(tmp_path, [sharp[0].filter(blur), *sharp[1:]])
    (row,) = sface(gallery=tmp_path, threshold=3.9, top=9)([sharp[1].filter(blur)])
    assert row["person"] is None and row["flaw"]
    assert sorted(match["person"] for match in row["matches"]) == [f"p{n}" for n in range(1, 6)]
    assert sface(gallery=tmp_path, threshold=3.9, anyway=True)(sharp[1].filter(blur))["person"]


def test_a_crop_that_is_aligned_stays_as_it_is(sface, real_data, tmp_path):
    detector = real_data / "face/face_detection_yunet_2023mar.onnx"
    prepare(Options(data=real_data / "face/orl/train/s01", out=tmp_path, detector=detector))
    crops = sorted(tmp_path.glob("*.jpg"))
    exact = load_predictor(real_data / "face/sface_int8.onnx", align="never")(crops)
    ours, exact = (np.array([row["embedding"] for row in rows]) for rows in (sface()(crops), exact))
    assert (ours == exact).all(1).mean() >= 0.8  # the detector would move a few
    assert (ours * exact).sum(1).min() > 0.363  # and those stay the same person, by SFace's rule
    noise = np.random.default_rng(0).integers(256, size=(112, 112), dtype=np.uint8)
    assert "no face was found" in sface()(noise)["flaw"]


@pytest.mark.parametrize(("side", "is_central"), [(170, True), (330, False)])
def test_the_main_face_is_the_central_one_unless_far_smaller(side, is_central, sface, portraits):
    photo = Image.new("RGB", (760, 340), "gray")
    photo.paste(portraits[0][0].resize((112, 112)), (314, 114))
    photo.paste(portraits[1][0].resize((side, side)), (426, 170 - side // 2))
    row = sface()(photo)
    assert row["faces_in_photo"] == 2 and (row["box"][0] < 400) == is_central


def test_skipping_reaches_the_gallery(sface, portraits, tmp_path):
    enrol(tmp_path, [portraits[0][0], Image.new("RGB", (200, 200), "gray")])
    assert sface(gallery=tmp_path, skip_unreadable=True)(portraits[0][1])["person"] == "p0"
    with pytest.raises(UserError, match=r"p1\.png shows no face"):
        sface(gallery=tmp_path)(portraits[0][1])


def test_sface_comes_from_the_hub_and_is_checked(real_data, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    served, asked = shutil.copy(real_data / "face/sface_int8.onnx", tmp_path), []

    def download(repository, file, repo_type, revision):
        asked.append((repository, file))
        return served

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for fetch in (lambda: load_predictor("sface"), Detector):
        with pytest.raises(UserError, match="its SHA-256 is not"):
            fetch()
    assert asked[0] == ("opencv/face_recognition_sface", "face_recognition_sface_2021dec.onnx")

    pointer = json.loads((ROOT / "face/trained/sface.json").read_text())
    pointer["sha256"] = hashlib.sha256(Path(served).read_bytes()).hexdigest()
    assert download_from_hub(Path(pointer["address"]), pointer["sha256"]) == Path(served)
    (tmp_path / "sface.json").write_text(json.dumps(pointer))
    named = {"sface": tmp_path / "sface.json"}
    monkeypatch.setattr("common.checkpoint._named_weights", lambda: named)
    crop = min((real_data / "face/orl/train/s01").iterdir())
    shutil.copy(crop, tmp_path / "Ann.jpg")
    row = load_predictor("sface", align="never", gallery=tmp_path)(crop)
    assert (row["person"], row["threshold"]) == ("Ann", pytest.approx(1.274))
    assert pytest.importorskip("tools.package")._task_of(Path("sface")) == "face"
