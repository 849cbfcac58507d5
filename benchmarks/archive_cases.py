"""Training from a tar or a zip, against the folder that it was made from."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.data import StepLoader
from common.formats import archive_index
from common.formats.images import write_image
from common.formats.videos import SEEKABLE_H264, write_video

from .loaders import film, photo, training_loader
from .measure import Case


def _case(task: str, scratch: Path, kind: str, repeats: int, *flags: object) -> Case:
    """An epoch from the page cache, on one core."""
    archive = shutil.make_archive(str(scratch / "packed"), kind, scratch, "data")
    folder = training_loader(task, scratch / "a", "--data", scratch / "data", *flags)
    packed = training_loader(task, scratch / "b", "--data", archive, *flags)
    known = dict(archive_index._mounts)

    def epoch(loader: StepLoader) -> Any:
        archive_index._mounts.clear()  # or the folder would pay for each lookup
        archive_index._mounts.update(known if loader is packed else {})
        for batches in loader.steps(0, loader.steps_per_epoch):
            last = batches
        return last

    def check(expected: Any, actual: Any) -> None:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    return Case(lambda: epoch(folder), lambda: epoch(packed), check, repeats)


def _images(scratch: Path, count: int, height: int, width: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        write_image(scratch / f"data/{number % 64}/{number}.jpg", photo(rng, height, width))


def face_from_tar(device: torch.device, scratch: Path) -> Case:
    _images(scratch, 2048, 112, 112)
    return _case("face", scratch, "tar", 41, "--cfg", "small", "--batch-size", 64)


def face_from_zip(device: torch.device, scratch: Path) -> Case:
    _images(scratch, 2048, 112, 112)
    return _case("face", scratch, "zip", 41, "--cfg", "small", "--batch-size", 64)


def relabel_from_tar(device: torch.device, scratch: Path) -> Case:
    _images(scratch, 256, 375, 500)
    flags = "--cfg", "imagenet_resnet50_single", "--model", "tiny", "--batch-size", 32
    return _case("relabel", scratch, "tar", 21, *flags)


def video_from_tar(device: torch.device, scratch: Path) -> Case:
    rng = np.random.default_rng(0)
    for number in range(8):  # above a megabyte, a member is read in pieces
        frames, options = film(rng, 250, 256, 340), SEEKABLE_H264 | {"crf": "20"}
        write_video(scratch / f"data/{number}.mp4", frames, options=options)
    flags = "--cfg", "small", "--mode", "rgb", "--batch-size", 4, "--cache-megabytes", 0
    return _case("video_ssl", scratch, "tar", 21, *flags)


CPU_CASES = [face_from_tar, face_from_zip, relabel_from_tar, video_from_tar]
