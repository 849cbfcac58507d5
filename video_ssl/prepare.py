"""Resize videos, and compute their optical flow."""

import sys
from dataclasses import dataclass
from datetime import timedelta
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Literal

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from common.config import answer_help, parse_flags
from common.options import require_at_least
from common.script import run_script

from .options import FlowMethod


@dataclass(frozen=True, kw_only=True)
class Options:
    """Write small videos that are quick to seek in, their flow, and the data set's split files.

    The same command continues an interrupted job. Under torchrun the ranks share the videos.
    """

    data: Path
    """UCF101, HMDB51, Kinetics, or any folder of videos."""
    out: Path
    """The folder for videos/, videos_flow/ and splits/."""
    split_files: Path | None = None
    """The folder of the data set's split files, if they are not in the data's."""
    short_side: int = 256
    """The short side of the stored videos and flow, in pixels."""
    flow: Literal[FlowMethod, "none"] = "dis"
    """The flow's method. The paper's tvl1 is far slower, and needs OpenCV's contrib build."""
    segment_seconds: float | None = None
    """Cut each recording into equal parts of about this length."""

    def __post_init__(self) -> None:
        require_at_least(self, 32, "short_side")
        require_at_least(self, 0.1, "segment_seconds")


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

import itertools
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from common.distributed import gather_objects, is_main, process_group, rank, world_size
from common.errors import UnreadableSample, name_some, require
from common.files import copy_file, require_folder, write_text
from common.formats.prepared import claim_folder
from common.formats.videos import SEEKABLE_H264, VIDEO_SUFFIXES, Video, write_video
from common.logs import log
from common.progress import progress_bar

from .formats.catalogue import segment_name
from .formats.flow import FlowSettings, flow_estimator, write_flow
from .formats.selection import find_videos
from .formats.split_files import find_split_files, read_split_file


@dataclass(frozen=True)
class Preparation:
    out: Path
    short_side: int
    flow_method: str | None
    segment_seconds: float | None = None

    def run(self, data: Path, split_files: Path | None = None) -> None:
        """Write what `out` still lacks. Every rank must call it."""
        root, names = find_videos(data)
        stems = Counter(name.rpartition(".")[0] for name in names)
        twins = [stem for stem, count in stems.items() if count > 1]
        require(
            not twins,
            f"In {root}, files differ only in their ending: {name_some(twins)}. Rename one.",
        )
        require_folder(split_files or data)
        lists = find_split_files(split_files or data, fold=None)
        require(
            lists or not split_files, f"--split-files {split_files} holds none. Check the path."
        )
        for path in lists:
            read_split_file(path)  # a fault shows now, and not after days of work
        self.claim(data)
        for path in lists if is_main() else []:
            copy_file(path, self.out / "splits" / path.name)

        problems = {}
        for name in progress_bar(names[rank() :: world_size()], unit="video"):
            try:
                for path in self._resize(root / name, name.rpartition(".")[0]):
                    self.add_flow(path)
            except UnreadableSample as error:
                problems[name] = str(error)
        self._report(
            [why for each in gather_objects(problems) for why in each.values()], len(names)
        )

    def claim(self, data: Path) -> None:
        if self.flow_method:
            flow_estimator(self.flow_method)  # it may not be installed
        settings = {"short_side": self.short_side, "segment_seconds": self.segment_seconds}
        claim_folder(self.out / "videos", data, settings, VIDEO_SUFFIXES)
        if self.flow_method:
            flow = FlowSettings(self.flow_method, self.short_side)._asdict()
            claim_folder(self.out / "videos_flow", data, flow, VIDEO_SUFFIXES)

    def add_video(self, stem: str, frames: Iterable[np.ndarray], rate: Fraction | int) -> Path:
        path = self._path(stem)
        even = (frame[: len(frame) // 2 * 2, : frame.shape[1] // 2 * 2] for frame in frames)
        write_video(path, even, rate, options=SEEKABLE_H264 | {"crf": "20"})
        return path

    def add_flow(self, video: Path) -> None:
        """It is computed from the stored video, so that the two have the same frames."""
        path = self.out / "videos_flow" / video.relative_to(self.out / "videos")
        if self.flow_method and not path.exists():
            write_flow(video, path, self.flow_method)

    def _path(self, stem: str) -> Path:
        return self.out / "videos" / f"{stem}.mp4"

    def _resize(self, source: Path, stem: str) -> list[Path]:
        video, stems, length = Video(source, self.short_side), [stem], 1
        if self.segment_seconds:
            length = len(video)
            count = min(length, round(length / video.rate / self.segment_seconds))
            stems = [segment_name(stem, number) for number in range(count)] if count > 1 else stems

        def segment(frame_number: int) -> str:
            return stems[min(frame_number, length - 1) * len(stems) // length]

        if not all(self._path(each).exists() for each in stems):
            rate = max(Fraction(1), video.rate.limit_denominator(1001))
            for each, frames in itertools.groupby(video.frames(), lambda f: segment(f.number)):
                if not self._path(each).exists():
                    self.add_video(each, (frame.pixels for frame in frames), rate)
        return [path for path in map(self._path, stems) if path.exists()]

    def _report(self, problems: list[str], total: int) -> None:
        skipped = self.out / "skipped.txt"
        if is_main():
            write_text(skipped, "".join(f"{why}\n" for why in sorted(problems)))
        for why in sorted(problems)[:5]:
            log.warning(why)
        require(len(problems) < total, f"No video could be read. {skipped} says why.")
        if problems:
            log.warning(f"{len(problems):,} video(s) were left out. {skipped} names them all.")
        log.info(f"{total - len(problems):,} video(s) are ready. Train with --data {self.out}.")


def prepare(options: Options) -> None:
    method = None if options.flow == "none" else options.flow
    preparation = Preparation(options.out, options.short_side, method, options.segment_seconds)
    # The ranks wait for each other only at the end, perhaps for hours.
    with process_group("cpu", timeout=timedelta(days=2)):
        preparation.run(options.data, options.split_files)


if __name__ == "__main__":
    run_script(lambda: prepare(parse_flags(Options)))
