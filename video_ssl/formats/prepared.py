"""A prepared folder: small videos that are quick to seek in, and their flow."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from common.formats.prepared import record_settings
from common.formats.videos import SEEKABLE_H264, VIDEO_SUFFIXES, write_video

from .flow import FlowSettings, flow_estimator, write_flow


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
        if self.flow_method and not path.exists():
            write_flow(video, path, self.flow_method)


def write_seekable(path: Path, frames: Iterable[np.ndarray], rate: Fraction | int) -> None:
    even = (frame[: len(frame) // 2 * 2, : frame.shape[1] // 2 * 2] for frame in frames)
    write_video(path, even, rate, options=SEEKABLE_H264 | {"crf": "20"})
