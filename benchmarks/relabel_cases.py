"""The relabel task's benchmarks, at ImageNet's sizes."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.formats.lists import LabelledFiles
from relabel.augmentation import random_box
from relabel.formats.packing import write_packed_maps
from relabel.label_pooling import pool_labels

from .measure import Case
from .relabel_plain import pool_densely

BATCH, CLASSES, TOP_K, GRID = 256, 1000, 5, 15


def relabel_pooling(device: torch.device, scratch: Path) -> Case:
    """A batch's targets, against `roi_align` on the dense map."""
    rng = np.random.default_rng(0)
    boxes = torch.tensor([random_box(500, 375, 0.08, rng) for _ in range(BATCH)])
    boxes, maps = (boxes / torch.tensor([500, 375] * 2)).to(device), random_maps().to(device)

    return Case(
        lambda: pool_densely(maps, boxes, CLASSES),
        lambda: pool_labels(maps, boxes, CLASSES),
        torch.testing.assert_close,
        repeats=21,
    )


def pack(out: Path, files: LabelledFiles, load: Callable[[list[int]], Tensor]) -> None:
    write_packed_maps(
        out,
        files,
        {},
        load,
        torch.as_tensor,
        torch.device("cpu"),
        batch_size=32,
        workers=None,
        source_of=files.root.joinpath,
        skip_unreadable=False,
        remove_missing=True,
    )


def random_maps() -> Tensor:
    logits, classes = (3 * torch.randn(BATCH, CLASSES, GRID, GRID)).topk(TOP_K, 1)
    return torch.stack([logits, classes.float()], 1)


CASES = [relabel_pooling]
