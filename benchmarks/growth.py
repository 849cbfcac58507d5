"""Reading a list, preparing and predicting, each on some files and on ten times as many."""

import importlib
import logging
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from common.config import load_config, parse_flags
from common.formats.images import write_image
from common.formats.videos import write_video
from common.logs import log

from .measure import watch_memory

SIZES = {
    "list": {"face": 100_000, "relabel": 100_000, "htr": 2000, "deepfake": 2000, "video_ssl": 900},
    "prepare": {"face": 1000, "relabel": 300, "htr": 200, "deepfake": 100, "video_ssl": 40},
    "predict": {"face": 200, "relabel": 500, "htr": 50, "deepfake": 100, "video_ssl": 20},
}
"""The smaller number of files."""

_PAGE = (
    '<PcGts><Page imageFilename="a.png"><TextRegion><TextLine><Coords points="0,0 60,0 60,30"/>'
    "<TextEquiv><Unicode>a</Unicode></TextEquiv></TextLine></TextRegion></Page></PcGts>"
)


def measure_growth(task: str, work: str) -> list[tuple[float, float]]:
    """The seconds and the added MB at both sizes, each in a process of its own."""
    results = []
    for count in (SIZES[work][task], 10 * SIZES[work][task]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results.append(process.submit(_measure, task, work, count).result())
    return results


def _measure(task: str, work: str, count: int) -> tuple[float, float]:
    log.setLevel(logging.ERROR)
    torch.set_num_threads(1)
    build = {"list": _list, "prepare": _prepare, "predict": _predict}[work]
    with tempfile.TemporaryDirectory() as scratch:
        build(task, Path(scratch, "warm"), 4)()
        call = build(task, Path(scratch, "timed"), count)
        peak_mb, began = watch_memory(torch.device("cpu")), time.perf_counter()
        call()
        return time.perf_counter() - began, peak_mb()


def _sources(folder: Path, count: int, is_video: bool) -> list[Path]:
    """All have one name, which is the worst case for matching them."""
    rng, suffix = np.random.default_rng(0), ".mp4" if is_video else ".png"
    files = [folder / f"{('real', 'fake')[n % 2]}/{n}/a{suffix}" for n in range(count)]
    for file in files:
        frames = rng.integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
        write_video(file, frames) if is_video else write_image(file, frames[0])
    return files


def _list(task: str, folder: Path, count: int) -> Callable[[], Any]:
    """For htr, all but one of the images lack their transcript."""
    row = {"htr": "{n}.png", "deepfake": "{n}/a.png {label}", "video_ssl": "{n}/a.mp4 {label}"}
    rows = [row.get(task, "{label}/{n}.png {label}").format(n=n, label=n % 2) for n in range(count)]
    for name in [*(rows if task in row else rows[:1]), "0.txt"]:
        (file := folder / name.split()[0]).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("a")
    (listed := folder / "list.csv").write_text("\n".join(rows))
    module = {"face": "dataset", "relabel": "dataset", "htr": "formats.samples"}
    reader = importlib.import_module(f"{task}.{module.get(task, 'formats.selection')}")
    return {
        "face": lambda: reader.open_people(listed),
        "relabel": lambda: reader.open_images(listed),
        "htr": lambda: reader.open_samples(listed, skip_unreadable=True),
        "deepfake": lambda: reader.Selection().open_crops(listed),
        "video_ssl": lambda: reader.Selection().open(listed, None, reader.TRAINING),
    }[task]


def _prepare(task: str, folder: Path, count: int) -> Callable[[], Any]:
    """A fresh run, and another after a source has gone. A whole frame stands for a face."""
    files = _sources(folder / "data", count, task in ("deepfake", "video_ssl"))
    flags: list[object] = ["--data", folder / "data", "--out", folder / "out"]
    if task == "htr":
        files = [file.with_suffix(".xml") for file in files]
        for file in files:
            file.write_text(_PAGE)
    elif task == "relabel":
        flags += ["--teacher", _checkpoint(task, folder, "--data", folder / "data")]
    more = {"face": ["--align", "never", "--pack"], "video_ssl": ["--short-side", "32"]}
    flags += more.get(task, [])

    def twice() -> None:
        whole = mock.Mock(return_value=lambda pixels: [np.array([0.0, 0, 64, 64])])
        with mock.patch("deepfake.inference.tracking.face_finder", whole):
            _call(task, "prepare", flags)
            files[0].unlink()
            _call(task, "prepare", flags)

    return twice


def _predict(task: str, folder: Path, count: int) -> Callable[[], Any]:
    _sources(folder / "data", count, task == "video_ssl")
    flags: list[Any] = [
        "--checkpoint",
        _checkpoint(task, folder),
        "--json",
        folder / "results.json",
    ]
    flags += {"face": ["--align", "never"], "deepfake": ["--crop", "never"]}.get(task, [])
    return lambda: _call(task, "predict", [*flags, folder / "data"])


def _checkpoint(task: str, folder: Path, *flags: object) -> Path:
    script = importlib.import_module(f"{task}.train")
    arguments = map(str, [*flags, "--out", folder / "run", "--max-steps", 0, "--device", "cpu"])
    script.train(load_config(script.Config, script.demo_data, list(arguments)))
    return folder / "run/checkpoints/last.pt"


def _call(task: str, name: str, flags: list[Any]) -> None:
    script = importlib.import_module(f"{task}.{name}")
    getattr(script, name)(parse_flags(script.Options, list(map(str, flags))))
