import numpy as np
import pytest

from common.config import load_config
from common.formats.images import write_image
from face.demo import draw_face
from face.options import Config
from face.train import train


@pytest.fixture(scope="session")
def people(tmp_path_factory):
    """Eleven drawn people with five photos each: a number that no count of ranks divides."""
    folder, rng = tmp_path_factory.mktemp("people"), np.random.default_rng(0)
    for name in ["Ann Lee", *(f"p{number}" for number in range(10))]:
        traits = rng.random(14)
        for number in range(1, 6):
            write_image(folder / name / f"{name}_{number:04d}.jpg", draw_face(traits, rng))
    return folder


def train_here(*flags):
    """Run train.py's code in this process, with the demo's settings."""
    train(load_config(Config, args=["--device", "cpu", "--batch-size", "24", *map(str, flags)]))


@pytest.fixture(scope="session")
def trained(people, tmp_path_factory):
    """A checkpoint that has seen `people` for long enough to tell them apart."""
    out = tmp_path_factory.mktemp("trained")
    schedule = ["--steps", 50, "--validate-every", 50, "--checkpoint-every", 50]
    train_here("--data", people, "--val-data", people, "--anyway", "--out", out, *schedule)
    return out / "checkpoints" / "last.pt"
