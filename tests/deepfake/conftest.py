import csv
import json

import cv2
import numpy as np
import pytest

from common.config import load_config, parse_flags
from common.formats.videos import write_video
from deepfake.demo import write_videos
from deepfake.evaluate import Options, evaluate
from deepfake.options import Config
from deepfake.train import train


@pytest.fixture(scope="session")
def crops(tmp_path_factory):
    """Seven drawn people, each real and faked in two ways, with three frames a video."""
    folder = tmp_path_factory.mktemp("drawn") / "crops"
    write_videos(folder, 7, 3, np.random.default_rng(0))
    return folder


def train_here(*flags):
    """Run train.py's code in this process, with the demo's settings."""
    settings = ["--device", "cpu", "--batch-size", "6", "--frames-per-video", "1"]
    train(load_config(Config, args=[*settings, *map(str, flags)]))


@pytest.fixture(scope="session")
def trained(crops, tmp_path_factory):
    """A checkpoint whose scores differ from frame to frame. It has not learnt much."""
    out = tmp_path_factory.mktemp("trained")
    train_here("--data", crops, "--out", out, "--steps", 12, "--checkpoint-every", 12)
    return out / "checkpoints" / "last.pt"


def evaluate_here(checkpoint, tmp_path, *flags):
    """The metrics, and the rows of the CSV."""
    outputs = ["--json", tmp_path / "scores.json", "--csv", tmp_path / "scores.csv"]
    arguments = ["--checkpoint", checkpoint, "--device", "cpu", *outputs, *flags]
    evaluate(parse_flags(Options, list(map(str, arguments))))
    with (tmp_path / "scores.csv").open(encoding="utf-8") as file:
        return json.loads((tmp_path / "scores.json").read_text()), list(csv.DictReader(file))


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("deepfake.metrics.RESAMPLES", 200)


RED, GREEN, WHITE = (220, 30, 30), (30, 220, 30), (255, 255, 255)


def squares(*faces, frames=4):
    """Frames in which squares of (left, side, colour) move right. They stand in for faces."""
    for number in range(frames):
        pixels = np.zeros((64, 128, 3), np.uint8)
        for left, side, colour in faces:
            pixels[16 : 16 + side, left + 2 * number : left + 2 * number + side] = colour
        yield pixels


def write_squares(path, *faces, frames=4):
    write_video(path, squares(*faces, frames=frames), options={"preset": "ultrafast"})
    return path


def find_squares(pixels):
    _, _, boxes, _ = cv2.connectedComponentsWithStats((pixels.max(2) > 128).astype(np.uint8))
    return [box[:4].astype(float) for box in boxes[1:] if box[4] > 50]


@pytest.fixture
def square_detector(monkeypatch):
    """The scripts find squares where they would find faces, so no detector's weights are needed."""
    monkeypatch.setattr("deepfake.inference.tracking.face_finder", lambda *_: find_squares)


@pytest.fixture(scope="session")
def yunet(real_data):
    return real_data / "face/face_detection_yunet_2023mar.onnx"
