import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import minimum_filter
from skimage.transform import SimilarityTransform

from common.errors import UserError
from common.formats.images import read_image, write_image
from common.scripts.detection import Detector
from face.formats.faces import TEMPLATE, align, similarity_transform
from face.formats.people import open_people
from face.prepare import Options, prepare
from tests.processes import run, run_fresh

from .test_evaluate import predictions


@given(st.integers(0, 1000))
def test_the_transform_equals_scikit_images(seed):
    points = np.random.default_rng(seed).uniform(0, 500, (5, 2))
    expected = SimilarityTransform.from_estimate(points, TEMPLATE).params[:2]
    np.testing.assert_allclose(similarity_transform(points, TEMPLATE), expected, atol=1e-8)


def test_a_large_face_is_shrunk_in_place_without_aliasing():
    pixels = np.zeros((1120, 1120, 3), np.uint8)
    pixels[:, 560::2] = 255  # the right half is stripes, too fine for the crop
    crop = align(pixels, (TEMPLATE + 0.5) * 10 - 0.5, antialias=True)
    assert crop[:, :55].max() == 0
    assert np.abs(crop[1:-1, 57:-1].astype(int) - 128).max() < 15


@given(st.floats(0, 6.3), st.floats(2.1, 5), st.integers(-900, 1400), st.integers(-900, 1400))
def test_shrinking_keeps_a_crop_of_a_smooth_photo_wherever_the_face_lies(angle, scale, x, y):
    down, across = np.mgrid[:500, :700]
    pixels = np.dstack([down / 2, across / 3, np.full_like(down, 255)]).astype(np.uint8)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    landmarks = scale * (TEMPLATE - 56) @ turn + (x / 2, y / 2)
    plain, shrunk = (align(pixels, landmarks, each).astype(int) for each in (False, True))
    is_inside = minimum_filter(plain[..., 2], 3, mode="nearest") == 255
    is_inside[[0, -1]] = is_inside[:, [0, -1]] = plain[..., 2].min() == 255
    assert np.abs(plain - shrunk)[..., :2][is_inside].max(initial=0) <= 2


@pytest.fixture(scope="module")
def yunet(real_data):
    return real_data / "face/face_detection_yunet_2023mar.onnx"


@pytest.fixture(scope="module")
def raw(real_data, tmp_path_factory):
    """Frames of a real video, as they are and as a large tilted photo, and two useless files."""
    folder = tmp_path_factory.mktemp("raw")
    with av.open(real_data / "video/carphone_pristine.mp4") as video:
        frames = [frame.to_image() for frame in video.decode(video=0)][::10]
    for number, frame in enumerate(frames):
        write_image(folder / f"driver/{number}.png", np.array(frame))
    tilted = frames[0].resize((2640, 2160), Image.Resampling.BICUBIC).rotate(15)
    write_image(folder / "driver/0.JPG", np.array(tilted))
    write_image(folder / "other/wall.jpg", np.full((90, 90), 128, np.uint8))
    (folder / "other/cut.jpg").write_bytes(b"\xff\xd8\xff")
    return folder


def test_real_faces_land_on_the_template(raw, yunet, tmp_path):
    prepare(Options(data=raw, out=tmp_path, detector=yunet))
    crops, detect = sorted(tmp_path.glob("driver/*")), Detector(yunet)
    assert len(crops) == len(list(raw.glob("driver/*"))) == 13
    for crop in crops:
        landmarks = detect(read_image(crop))[0].landmarks
        assert np.linalg.norm(landmarks - TEMPLATE, axis=1).mean() < 6, crop
    skipped = (tmp_path / "skipped.txt").read_text()
    assert "wall.jpg shows no face" in skipped
    assert "cut.jpg" in skipped


def test_predict_aligns_ordinary_photos(raw, yunet, trained, tmp_path):
    with pytest.raises(UserError, match=r"wall\.jpg shows no face"):
        predictions(trained, tmp_path, raw / "other/wall.jpg", detector=yunet)
    paths = raw / "driver/0.png", raw / "other", raw / "driver/0.JPG"
    (result,) = predictions(
        trained, tmp_path, *paths, detector=yunet, compare=True, skip_unreadable=True
    )
    assert result["same"]
    assert result["faces_in_photo"] == 1


def test_a_restart_writes_only_what_is_missing_and_keeps_the_pack_current(people, tmp_path):
    prepare(Options(data=people, out=tmp_path, align="never", pack=True))
    kept, lost = tmp_path / "p1/p1_0001.jpg", tmp_path / "p1/p1_0002.jpg"
    lost.unlink()
    kept.write_bytes((people / "p2/p2_0001.jpg").read_bytes())
    prepare(Options(data=people, out=tmp_path, align="never"))
    packed, original = open_people(tmp_path), open_people(people)
    np.testing.assert_array_equal(packed.labels, original.labels)
    assert packed.faces.source(10) == (people / "p2/p2_0001.jpg").read_bytes()
    assert np.abs(packed.faces[11].astype(int) - original.faces[11]).mean() < 2
    assert (tmp_path / "people.txt").read_text().splitlines() == original.names
    with pytest.raises(UserError, match="was prepared with"):
        prepare(Options(data=people, out=tmp_path, align="auto"))


def test_a_list_becomes_a_folder_for_each_label(people, tmp_path):
    (tmp_path / "list.txt").write_text("p1/p1_0001.jpg 7\np1/p1_0001.jpg 7\np2/p2_0001.jpg 9\n")
    prepare(
        Options(data=tmp_path / "list.txt", image_root=people, out=tmp_path / "out", align="auto")
    )
    found = open_people(tmp_path / "out")
    assert (found.names, found.labels.tolist()) == (["7", "9"], [0, 0, 1])


def test_originals_are_never_overwritten(people, tmp_path):
    with pytest.raises(UserError, match="lies in --data"):
        prepare(Options(data=people, out=people / "aligned"))
    with pytest.raises(UserError, match="already holds files"):
        prepare(Options(data=people / "p1", out=people / "p2"))


@pytest.mark.slow
def test_a_detector_that_cannot_be_had_names_the_flag(people, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(b"onnx")
    with pytest.raises(UserError, match=r"--detector: .*cut\.onnx is damaged"):
        prepare(Options(data=people, out=tmp_path / "out", detector=tmp_path / "cut.onnx"))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    flags = ["--data", people, "--out", tmp_path / "out"]
    _, line = run_fresh("face/prepare.py", *flags, succeeds=False, env=offline).splitlines()
    assert line.endswith("pass it as --detector.")


@pytest.mark.slow
def test_two_ranks_prepare_what_one_does(raw, yunet, tmp_path):
    flags = ["--data", raw, "--detector", yunet, "--pack"]
    run("face/prepare.py", *flags, "--out", tmp_path / "two", ranks=2)
    run("face/prepare.py", *flags, "--out", tmp_path / "one")
    for name in ("train.rec", "skipped.txt"):
        assert (tmp_path / "two" / name).read_bytes() == (tmp_path / "one" / name).read_bytes()
