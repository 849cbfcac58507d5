import numpy as np
import pytest
import torch

from common.config import load_config
from common.formats.images import write_image
from relabel.options import Config
from relabel.train import train

COLORS = {"blue": (0, 0, 255), "dark green": (0, 160, 0), "red": (255, 0, 0), "white": (255,) * 3}


def train_here(*flags):
    """Run train.py's code in this process, with the demo's settings."""
    train(load_config(Config, args=["--device", "cpu", "--batch-size", "24", *map(str, flags)]))


def write_quarters(folder, seed=0):
    """Wide images of four coloured quarters, named for the top left one, and their true maps."""
    rng, palette = np.random.default_rng(seed), np.array(list(COLORS.values()), np.uint8)
    for label, name in enumerate(COLORS):
        for number in range(8):
            quarters = rng.integers(4, size=(2, 2))
            quarters[0, 0] = label
            pixels = palette[quarters].repeat(24, 0).repeat(40, 1)
            write_image(folder / "train" / name / f"v1.{number}.png", pixels)
            cells = torch.from_numpy(quarters.repeat(6, 0).repeat(10, 1))
            values, classes = (
                (10.0 * torch.nn.functional.one_hot(cells, 4)).movedim(2, 0).topk(2, 0)
            )
            (folder / "maps" / name).mkdir(parents=True, exist_ok=True)
            torch.save(torch.stack([values, classes]), folder / "maps" / name / f"v1.{number}.pt")
    return folder


@pytest.fixture(scope="session")
def quarters(tmp_path_factory):
    return write_quarters(tmp_path_factory.mktemp("quarters"))


@pytest.fixture(scope="session")
def trained(quarters, tmp_path_factory):
    """A checkpoint that has learnt the four colours through ReLabel."""
    out = tmp_path_factory.mktemp("trained")
    data = ["--data", quarters / "train", "--label-maps", quarters / "maps", "--out", out]
    every = ["--validate-every", 50, "--checkpoint-every", 50]
    train_here(
        *data,
        "--val-data",
        quarters / "train",
        "--anyway",
        "--steps",
        50,
        "--image-size",
        16,
        *every,
    )
    return out / "checkpoints" / "last.pt"
