"""Fashion-MNIST, for ReLabel's experiments."""

import gzip
from pathlib import Path

import numpy as np

from common.errors import require

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
ITEMS = "t-shirt trouser pullover dress coat sandal shirt sneaker bag boot".split()  # noqa: SIM905


def read_fashion(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """The images (N, 28, 28) and labels of `train` or `t10k`."""
    paths = [folder / f"{split}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
    require(
        all(path.is_file() for path in paths),
        f"{folder} lacks Fashion-MNIST. Install Debian's dataset-fashion-mnist, or pass --data.",
    )
    images, labels = (np.frombuffer(gzip.decompress(p.read_bytes()), np.uint8) for p in paths)
    return images[16:].reshape(-1, 28, 28), labels[8:]
