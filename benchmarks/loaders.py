"""A task's training loader on one core. Both sides end where ours does: at batches of uint8."""

import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from common.config import load_config
from common.data import Draw, StepLoader
from common.run import Run
from common.seeds import Stream, generator

from .measure import Case


class _Built(Exception):
    """Ends train.py once its loader exists."""


def use_one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # the video scaler has threads too
    torch.set_num_threads(1)
    cv2.setNumThreads(0)


def training_loader(task: str, scratch: Path, *flags: object) -> StepLoader:
    """The loader that train.py builds for these flags, working in this process on one core."""
    use_one_core()
    script, built = importlib.import_module(f"{task}.train"), []

    class LoaderOnly(Run):
        def loader(self, *arguments: Any) -> StepLoader:
            built.append(super().loader(*arguments))
            raise _Built

    flags += ("--out", scratch / "run", "--device", "cpu", "--workers", 0)
    try:
        with mock.patch.object(script, "Run", LoaderOnly):
            script.train(load_config(script.Config, args=list(map(str, flags))))
    except _Built:
        pass
    return built[0]


def loader_case(
    loader: StepLoader, plain_sample: Callable[[Draw], Any], check: Callable[[Any, Any], None]
) -> Case:
    """An epoch. For the check, the baseline makes the first batch again from our random draws."""
    batches = list(loader.sampler.micro_batches(0, loader.steps_per_epoch))
    rng = np.random.default_rng(0)

    def plain() -> None:
        for slots in batches:
            default_collate([plain_sample(Draw(sample, 0, rng)) for _, _, sample in slots])

    def ours() -> None:
        for _ in loader.steps(0, loader.steps_per_epoch):
            pass

    def check_first_batch(*_: None) -> None:
        draws = (Draw(i, 0, generator(0, Stream.SAMPLE, 0, at)) for _, at, i in batches[0])
        check(default_collate(list(map(plain_sample, draws))), next(loader.steps(0, 1))[0])

    return Case(plain, ours, check_first_batch, repeats=21)


def read_and_flip(file: str, rng: np.random.Generator) -> Any:
    pixels: Any = cv2.imread(file, cv2.IMREAD_COLOR_RGB)
    return cv2.flip(pixels, 1) if rng.random() < 0.5 else pixels


def assert_same_pixels(expected: Tensor, actual: Tensor, levels: float) -> None:
    """Batches of uint8 differ by at most this many levels, on average in each sample."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    differences = (actual.float() - expected).abs().flatten(1).mean(1)
    assert differences.max() <= levels, differences


def photo(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Noise with detail at every scale, which compresses about as a photograph does."""
    pixels = np.full((height, width, 3), 128, np.float32)
    for cell, strength in ((96, 40), (24, 20), (6, 12), (2, 6)):
        noise = rng.standard_normal((height // cell + 2, width // cell + 2, 3 if cell > 9 else 1))
        layer = cv2.resize(noise.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
        pixels += strength * np.atleast_3d(layer)
    return pixels.clip(0, 255).astype(np.uint8)


def film(rng: np.random.Generator, length: int, height: int, width: int) -> Iterator[np.ndarray]:
    """A turning photo. A pan's flow is constant, and BN would magnify its rounding errors."""
    scene = photo(rng, height, width)
    for number in range(length):
        turn = cv2.getRotationMatrix2D((width / 2, height / 2), number, 1)
        yield cv2.warpAffine(scene, turn, (width, height), borderMode=cv2.BORDER_REFLECT)
