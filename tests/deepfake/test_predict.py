import json

import cv2
import numpy as np
import pytest

from common.config import parse_flags
from common.errors import UserError
from common.formats.images import read_image, write_image
from common.scripts.detection import Detector
from deepfake.predict import Options, predict

from .conftest import GREEN, RED, evaluate_here, squares, train_here, write_squares


def predict_here(checkpoint, tmp_path, *flags):
    arguments = ["--checkpoint", checkpoint, "--json", tmp_path / "out.json", *flags]
    predict(parse_flags(Options, list(map(str, arguments))))
    return json.loads((tmp_path / "out.json").read_text())


def test_every_face_gets_its_own_scores_and_picture(trained, tmp_path, square_detector):
    both = [(10, 16, RED), (60, 40, GREEN)]
    write_squares(tmp_path / "in/a.mp4", *both, frames=6)
    write_image(tmp_path / "in/a.png", next(squares(both[1])))
    flags = ["--every", 2, "--batch-size", 4, "--plots", tmp_path / "plots", tmp_path / "in"]
    video, image = predict_here(trained, tmp_path, *flags)
    small, large = sorted(video["faces"], key=lambda face: face["frames"][0]["box"])
    assert [(each["frame"], each["time"]) for each in small["frames"]] == [
        (0, 0),
        (2, 0.08),
        (4, 0.16),
    ]
    assert [each["box"][0] for each in large["frames"]] == [60, 64, 68]
    assert large["probability"] == pytest.approx(
        np.mean([f["probability"] for f in large["frames"]])
    )
    assert small["probability"] != large["probability"]
    assert image["file"].endswith("a.png")
    pictures = sorted(picture.name for picture in (tmp_path / "plots").glob("*.png"))
    assert pictures == ["a_face1.png", "a_face2.png", "a~2_face1.png"]


def test_by_default_five_frames_a_second_are_looked_at(trained, tmp_path, square_detector):
    video = write_squares(tmp_path / "a.mp4", (10, 30, RED), frames=13)
    (face,) = predict_here(trained, tmp_path, video)[0]["faces"]
    assert [each["frame"] for each in face["frames"]] == [0, 5, 10]


def test_crops_score_as_they_do_in_evaluation_without_a_detector(trained, crops, tmp_path, capsys):
    _, rows = evaluate_here(trained, tmp_path, "--data", crops)
    results = predict_here(trained, tmp_path, crops / rows[0]["video"])
    scores = [result["faces"][0]["probability"] for result in results]
    assert np.mean(scores) == pytest.approx(float(rows[0]["score"]), abs=1e-6)
    predict(parse_flags(Options, ["--checkpoint", str(trained), results[0]["file"]]))
    assert f"000.jpg  face 1  fake {scores[0]:.3f}" in capsys.readouterr().out


def test_a_network_without_attention_names_the_method(crops, tmp_path):
    train_here(
        "--data", crops, "--network", "backbone", "--classes", 3, "--steps", 1, "--out", tmp_path
    )
    flags = ["--plots", tmp_path, crops / "real/p00/000.jpg"]
    (face,) = predict_here(tmp_path / "checkpoints/last.pt", tmp_path, *flags)[0]["faces"]
    assert face["probability"] == pytest.approx(face["classes"]["lips"] + face["classes"]["swap"])
    assert read_image(tmp_path / "000_face1.png").size


def test_files_without_a_verdict_are_named_and_the_rest_kept(
    trained, tmp_path, square_detector, caplog
):
    write_squares(tmp_path / "in/empty.mp4")
    write_squares(tmp_path / "in/good.mp4", (10, 20, RED))
    (tmp_path / "in/broken.mp4").write_text("not a video")
    with pytest.raises(UserError, match=r"broken\.mp4, .*empty\.mp4.*--skip-unreadable"):
        predict_here(trained, tmp_path, tmp_path / "in")
    assert "empty.mp4 shows no face" in caplog.text
    kept = json.loads((tmp_path / "out.json").read_text())
    assert [result["file"] for result in kept] == [str(tmp_path / "in/good.mp4")]
    assert predict_here(trained, tmp_path, "--skip-unreadable", tmp_path / "in") == kept


def test_the_face_is_followed_through_a_real_video(trained, real_data, yunet, tmp_path):
    video = real_data / "video/carphone_pristine.mp4"
    (face,) = predict_here(trained, tmp_path, "--detector", yunet, "--every", 1, video)[0]["faces"]
    assert [each["frame"] for each in face["frames"]] == list(range(120))
    boxes = np.array([each["box"] for each in face["frames"]])
    assert np.abs(np.diff(boxes, axis=0)).max() < 12


def test_a_small_face_is_found_beside_a_large_one(trained, real_data, yunet, tmp_path):
    face = read_image(min((real_data / "deepfake/orl_swaps/train/real").glob("*/*.jpg")))
    photo = np.full((720, 1280, 3), 90, np.uint8)
    photo[100:600, 100:600] = cv2.resize(face, (500, 500))
    photo[300:348, 1000:1048] = cv2.resize(face, (48, 48), interpolation=cv2.INTER_AREA)
    write_image(tmp_path / "two.png", photo)
    assert len(Detector(yunet)(photo)) == 1  # the search for a portrait's face misses it
    faces = predict_here(trained, tmp_path, "--detector", yunet, tmp_path / "two.png")[0]["faces"]
    assert [face["frames"][0]["box"][0] > 900 for face in faces] == [False, True]
