"""Numbers computed by running the papers' released code on a CPU.

Weights are not stored: `fill.py` makes them from their published names, listed in `keys/`.
"""

from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parent


def numbers(task):
    return dict(np.load(FOLDER / f"{task}.npz"))


def published_keys(name):
    """An empty state dict with the names and shapes of the authors' checkpoint."""
    state = {}
    for line in (FOLDER / "keys" / f"{name}.txt").read_text().splitlines():
        key, shape = line.split()
        dtype = torch.int64 if key.endswith("num_batches_tracked") else torch.float32
        state[key] = torch.zeros(
            [] if shape == "-" else list(map(int, shape.split("x"))), dtype=dtype
        )
    return state


def assert_matches(actual, expected, tolerance=1e-4):
    """Equal to within `tolerance` of the largest expected value."""
    actual, expected = (torch.as_tensor(each).detach().double() for each in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max())
