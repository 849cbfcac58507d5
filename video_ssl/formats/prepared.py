"""A prepared folder: small videos that are quick to seek in, and their optical flow."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from common.errors import UnreadableSample, UserError
from common.files import refuse_newer_format
from common.formats.folders import exists, find_beside, is_folder
from common.formats.names import archive_stem, is_archive
from common.formats.prepared import FORMAT_VERSION, record_settings
from common.formats.text import read_text
from common.formats.videos import SEEKABLE_H264, VIDEO_SUFFIXES, Video, write_video

LIMIT, UNIT_SIDE = 20, 256
"""Bytes span ±LIMIT pixels a frame, measured in a picture whose short side is UNIT_SIDE."""


class FlowSettings(NamedTuple):
    method: str = "dis"
    short_side: int = UNIT_SIDE
    """Of the frames that it is computed from."""

    def __str__(self) -> str:
        return f"{self.method} flow at short side {self.short_side}"


def flow_estimator(method: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A function from two RGB frames to the motion from one to the next: uint8 (H, W, 2)."""
    if method == "dis":
        algorithm = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    elif optflow := getattr(cv2, "optflow", None):
        algorithm = optflow.DualTVL1OpticalFlow_create()
    else:
        raise UserError(
            "TV-L1 flow needs OpenCV's contrib build. Replace opencv-python-headless with "
            "opencv-contrib-python-headless, or prepare with --flow dis."
        )

    def estimate(frame: np.ndarray, following: np.ndarray) -> np.ndarray:
        first, second = (cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in (frame, following))
        motion = algorithm.calc(first, second, None) * (UNIT_SIDE / min(first.shape))  # type: ignore[call-overload]
        return np.rint((motion.clip(-LIMIT, LIMIT) / LIMIT + 1) * 127.5).astype(np.uint8)

    return estimate


def write_flow(
    video: Path, path: Path, method: str, watch: Callable[[Iterable], Iterable] = iter
) -> None:
    """Store a video's flow as a video with x in red and y in green. Frame t leads to t + 1."""
    estimate, source = flow_estimator(method), Video(video)
    frames = (frame.pixels for frame in watch(source.frames()))
    pairs = itertools.pairwise([next(frames)] * 2 if len(source) == 1 else frames)
    flows = (estimate(*pair) for pair in pairs)
    padded = (np.dstack([flow, np.zeros_like(flow[..., 0])]) for flow in flows)
    # In RGB, since a detour through YUV would mix x with y.
    write_video(path, padded, source.rate, "libx264rgb", "rgb24", SEEKABLE_H264 | {"crf": "14"})


def flow_seconds(sample: Sequence[Path], short_side: int, method: str) -> float:
    """How long the flow of such a video takes on average, judged by one frame of each."""
    estimate, seconds = flow_estimator(method), []
    for video in (Video(path, short_side) for path in sample):
        with contextlib.suppress(UnreadableSample):
            pair = video.read([0, min(1, len(video) - 1)])
            start = time.process_time()
            estimate(*pair)
            seconds.append((time.process_time() - start) * len(video))
    return sum(seconds) / max(1, len(seconds))


def find_flow(videos: Path) -> tuple[Path | None, FlowSettings | None]:
    """The folder parallel to `videos`, under some `NAME_flow/`, and its record if it has one."""
    for start in (videos.absolute(), videos.resolve()):
        for folder in (start, *start.parents)[:-1]:
            name = archive_stem(folder.name) if is_archive(folder.name) else folder.name
            if (parallel := find_beside(folder, f"{name}_flow")) and is_folder(parallel):
                return parallel / start.relative_to(folder), _read_record(parallel)
    return None, None


def _read_record(folder: Path) -> FlowSettings | None:
    if not exists(path := folder / "prepared.json"):
        return None
    try:
        record = json.loads(read_text(path))
        refuse_newer_format(path, record["format_version"], FORMAT_VERSION)
        return FlowSettings(str(record["method"]), int(record["short_side"]))
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Remove {folder}, and run prepare.py again.") from None


@dataclass(frozen=True)
class PreparedFolder:
    out: Path
    short_side: int
    flow_method: str | None
    segment_seconds: float | None = None

    def claim(self, data: Path) -> None:
        if self.flow_method:
            flow_estimator(self.flow_method)  # it may not be installed
        settings = {"short_side": self.short_side, "segment_seconds": self.segment_seconds}
        record_settings(self.out / "videos", data, settings, VIDEO_SUFFIXES)
        if self.flow_method:
            flow = FlowSettings(self.flow_method, self.short_side)._asdict()
            record_settings(self.out / "videos_flow", data, flow, VIDEO_SUFFIXES)

    def add_video(self, stem: str, frames: Iterable[np.ndarray], rate: Fraction | int) -> Path:
        write_seekable(path := self.out / f"videos/{stem}.mp4", frames, rate)
        return path

    def add_flow(self, video: Path) -> None:
        path = self.out / "videos_flow" / video.relative_to(self.out / "videos")
        assert self.flow_method
        write_flow(video, path, self.flow_method)


def write_seekable(path: Path, frames: Iterable[np.ndarray], rate: Fraction | int) -> None:
    even = (frame[: len(frame) // 2 * 2, : frame.shape[1] // 2 * 2] for frame in frames)
    write_video(path, even, rate, options=SEEKABLE_H264 | {"crf": "20"})
