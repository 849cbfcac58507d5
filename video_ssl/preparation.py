"""From raw videos to the training layout: the same tree twice, as small videos and as flow."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from common.distributed import gather_objects, is_main, rank, world_size
from common.errors import UnreadableSample, name_some, require
from common.files import copy_file, write_text
from common.folders import require_folder
from common.logs import log
from common.prepared import claim_folder
from common.progress import progress_bar
from common.videos import SEEKABLE_H264, VIDEO_SUFFIXES, Video, write_video

from .catalogue import segment_name
from .flow import FlowSettings, flow_estimator, write_flow
from .selection import find_videos
from .split_files import find_split_files, read_split_file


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
