import json

import cv2
import numpy as np
import pytest

from common.config import load_config, parse_flags
from common.formats.videos import write_video
from video_ssl import evaluate, predict, prepare
from video_ssl.demo import write_videos
from video_ssl.options import Config
from video_ssl.train import train

SMALL = ["--cfg", "demo", "--device", "cpu", "--batch-size", "6", "--prototypes", "5"]


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """The demo's kinds of motion, prepared, with 3 training videos and 1 test video of each."""
    folder = tmp_path_factory.mktemp("drawn") / "prepared"
    write_videos(folder, {"train": 3, "test": 1})
    return folder


def train_here(*flags):
    """Run train.py's code in this process, with the demo's settings."""
    train(load_config(Config, args=[*SMALL, *map(str, flags)]))


@pytest.fixture(scope="session")
def trained(videos, tmp_path_factory):
    """A guided checkpoint. It has not learnt much."""
    out = tmp_path_factory.mktemp("trained")
    train_here("--data", videos, "--val-data", videos, "--out", out, "--steps", 6)
    return out / "checkpoints" / "last.pt"


def _call(function, options, *flags):
    function(parse_flags(options, list(map(str, flags))))


def prepare_here(data, out, *flags):
    _call(
        prepare.prepare, prepare.Options, "--data", data, "--out", out, "--short-side", 32, *flags
    )
    return out


def evaluate_here(checkpoint, tmp_path, *flags):
    common = ["--checkpoint", checkpoint, "--device", "cpu", "--clips", 2]
    _call(evaluate.evaluate, evaluate.Options, *common, "--json", tmp_path / "m.json", *flags)
    return json.loads((tmp_path / "m.json").read_text())


def predict_here(checkpoint, tmp_path, *flags):
    common = ["--checkpoint", checkpoint, "--device", "cpu", "--clips", 2]
    _call(predict.predict, predict.Options, *common, "--json", tmp_path / "p.json", *flags)
    return json.loads((tmp_path / "p.json").read_text())


def write_pan(path, frames=12, size=(32, 40), step=(1, 0), seed=0, **options):
    """A smooth texture that moves `step` pixels right and down in each frame."""
    coarse = np.random.default_rng(seed).integers(256, size=(64, 64, 3), dtype=np.uint8)
    scene = cv2.resize(coarse, (384, 384), interpolation=cv2.INTER_CUBIC)
    moved = (np.roll(scene, (t * step[1], t * step[0]), (0, 1)) for t in range(frames))
    write_video(path, (np.ascontiguousarray(f[: size[0], : size[1]]) for f in moved), **options)
    return path
