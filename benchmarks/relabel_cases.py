"""The relabel task's benchmarks, at ImageNet's sizes."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.formats.lists import LabelledFiles
from common.formats.names import PackedStrings
from relabel.augmentation import random_box
from relabel.formats.label_maps import FORMAT_VERSION, IMAGES, MANIFEST, MAPS, open_label_maps
from relabel.formats.packing import write_packed_maps
from relabel.label_pooling import pool_labels

from .measure import Case
from .relabel_plain import pool_densely

BATCH, CLASSES, TOP_K, GRID, IMAGENET_SIZE = 256, 1000, 5, 15, 1_281_167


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


def relabel_open(device: torch.device, scratch: Path) -> Case:
    """Opening 1.28 million packed maps and finding each image's, against a dictionary of names."""
    files = _files(scratch, IMAGENET_SIZE)
    shape = (TOP_K, GRID, GRID)
    layout = [("logits", "f4", shape), ("classes", "u2", shape)]
    # A sparse file of 8.6 GB, whose maps are zero but for the few that the check reads.
    records = np.lib.format.open_memmap(scratch / MAPS, "w+", layout, (len(files),))
    probes = np.arange(0, len(files), 100_000)
    records["logits"][len(files) - 1 - probes, 0, 0, 0] = probes
    del records
    (scratch / IMAGES).write_text("".join(f"{name}\n" for name in reversed(list(files.paths))))
    manifest = {"format_version": FORMAT_VERSION, "classes": files.classes, "probes": {}}
    (scratch / MANIFEST).write_text(json.dumps(manifest))

    def dictionary() -> list[float]:
        row_of = {name: row for row, name in enumerate((scratch / IMAGES).read_text().splitlines())}
        rows = np.array([row_of[name] for name in files.paths])
        return np.load(scratch / MAPS, mmap_mode="r")[rows[probes]]["logits"][:, 0, 0, 0].tolist()

    def ours() -> list[float]:
        maps = open_label_maps(scratch)
        maps.match(files)
        return maps.read(probes)[:, 0, 0, 0, 0].tolist()

    def check(expected: list[float], actual: list[float]) -> None:
        assert actual == expected == probes.tolist()

    return Case(dictionary, ours, check, repeats=3)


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


def _files(root: Path, count: int) -> LabelledFiles:
    classes = [f"n{number:08d}" for number in range(CLASSES)]
    labels = (np.arange(count) * CLASSES // count).astype(np.int32)
    names = (f"{classes[label]}/{classes[label]}_{n}.JPEG" for n, label in enumerate(labels))
    return LabelledFiles(root, PackedStrings(names), labels, classes)


CASES = [relabel_pooling]
CPU_CASES = [relabel_open]
