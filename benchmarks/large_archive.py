"""Opening a tar of ImageNet's shape: `python benchmarks/large_archive.py`. It needs Linux."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import multiprocessing
import os
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from common.config import parse_flags
from common.formats.folders import read_bytes
from common.script import run_script
from common.workers import load_in_workers
from relabel.dataset import open_images

from .measure import process_mb, watch_memory


@dataclass(frozen=True)
class Options:
    """Time and memory of opening a tar of class tars, and what each loader worker adds."""

    classes: int = 1000
    images: int = 1280
    """In each class."""
    workers: int = 4


def _tar(files: dict[str, bytes]) -> bytes:
    """Without its end mark."""
    blocks = []
    for name, content in files.items():
        (header := tarfile.TarInfo(name)).size = len(content)
        blocks += [header.tobuf(), content, bytes(-len(content) % 512)]
    return b"".join(blocks)


def _open(path: Path, workers: int) -> str:
    peak_mb, began = watch_memory(torch.device("cpu")), time.perf_counter()
    files = open_images(path)
    said = f"{len(files):,} images in {time.perf_counter() - began:.2f} s and {peak_mb():.0f} MB"

    def load(samples: np.ndarray) -> tuple[int, float]:
        for sample in samples:
            assert int(read_bytes(files.path(sample))) == files.labels[sample]
        return os.getpid(), process_mb("Private_Dirty", "smaps_rollup")

    batches = np.array_split(np.random.default_rng(0).permutation(len(files)), 2000)
    for name, some in (("a batch", batches[:workers]), ("an epoch", batches)) if workers else ():
        own = dict(load_in_workers(load, iter(some), torch.device("cpu"), workers))
        said += f"; a worker's own memory after {name}: {max(own.values()):.0f} MB"
    return said


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        with (path := Path(scratch, "train.tar")).open("wb") as file:
            for label in range(options.classes):
                images = {f"n{label:08d}_{n}.JPEG": b"%d" % label for n in range(options.images)}
                file.write(_tar({f"n{label:08d}.tar": _tar(images) + bytes(1024)}))
            file.write(bytes(1024))
        for name, workers in (("Without an index", 0), ("With its index", options.workers)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(f"{name}: {process.submit(_open, path, workers).result()}.", flush=True)


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
