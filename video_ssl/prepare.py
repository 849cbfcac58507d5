"""Resize videos, and compute their optical flow."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import functools
import itertools
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from common.config import parse_flags
from common.distributed import is_main, object_from_main, process_group, world_size
from common.errors import name_some, require
from common.formats.folders import subfolders, walk_files
from common.formats.names import folder_name
from common.formats.splits import split_folders
from common.formats.videos import VIDEO_SUFFIXES, Video
from common.logs import log
from common.script import run_script
from common.scripts.options import PreparingOptions
from common.scripts.preparing import LONG_WAIT, Job, Outcome, Preparing, Work, report_skipped

from . import migrations
from .formats.catalogue import segment_name
from .formats.prepared import PreparedFolder, flow_seconds, write_flow, write_seekable
from .formats.selection import (
    TESTING,
    Selection,
    find_videos,
    refuse_merged_splits,
    sidecar_labels,
)
from .formats.split_files import read_split_file
from .options import FlowMethod, Split


@dataclass(frozen=True, kw_only=True)
class Options(PreparingOptions):
    """Write small videos that are quick to seek in, their flow, and the data set's split files.

    The same command continues the job, or follows changes in --data.
    Under torchrun the ranks share the videos.
    """

    data: Path
    """UCF101, HMDB51, Kinetics, or any folder of videos."""
    out: Path
    """The folder for videos/, videos_flow/ and splits/."""
    pack: bool = False
    """Write a few large tars in place of many files. Every script reads them as the folder."""
    split: Split = "all"
    """The split to prepare. A later call can add another to the same --out."""
    fold: int = 1
    """Which of UCF101's or HMDB51's three splits --split means."""
    split_files: Path | None = None
    """The folder of the data set's split files, if they are not in the data's."""
    short_side: Annotated[int, Field(ge=32)] = 256
    """The short side of the stored videos and flow, in pixels."""
    flow: Literal[FlowMethod, "none"] = "dis"
    """The flow's method. The paper's tvl1 is far slower, and needs OpenCV's contrib build."""
    segment_seconds: Annotated[float, Field(ge=0.1)] | None = None
    """Cut each recording into equal parts of about this length."""


_MANY_VIDEOS, _LONG_HOURS = 100, 12


@dataclass(frozen=True)
class Preparation:
    options: Options
    folder: PreparedFolder

    def run(self) -> None:
        """Bring --out up to date. Every rank must call it."""
        options, data, split = self.options, self.options.data, self.options.split
        root, names = find_videos(data)
        labels = sidecar_labels(root)  # they become class folders
        stems = Counter(_stem(name, labels.get(name)) for name in names)
        twins = [stem for stem, count in stems.items() if count > 1]
        require(
            not twins,
            f"In {root}, files differ only in their ending: {name_some(twins)}. Rename one.",
        )
        selection = Selection(options.fold, options.split_files, skip_missing=True)
        lists = selection.official_files(data, names, fold=None)
        for path in lists:
            read_split_file(path)  # a fault shows now, and not after days of work
        if not (lists or split_folders(subfolders(root))):  # or the prepared folder keeps them
            refuse_merged_splits(data, names)
        wanted = set(names if split == "all" else selection.open(data, split, TESTING).names)
        sources = {stem: root / n for stem, n in zip(stems, names, strict=True) if n in wanted}
        self.folder.claim(data)
        if self.folder.flow_method and is_main():
            self._warn_of_cost(list(sources.values()), self.folder.flow_method)
        with Preparing(options.out, data, options.remove_missing) as preparing:
            videos = self._update_videos(preparing, [*sources.values()], [*sources], stems)
            preparing.copy("split file", {f"splits/{path.name}": path for path in lists})
            flows = self._update_flow(preparing, videos)
            problems = sorted([*videos.problems.values(), *flows.problems.values()])
            ready = len(sources) - len(videos.problems)
            report_skipped(options.out / "skipped.txt", problems, "video", is_all=not ready)
            log.info(f"{ready:,} video(s) are ready. Train with --data {options.out}.")

    def _warn_of_cost(self, sources: list[Path], method: str) -> None:
        if len(sources) < _MANY_VIDEOS:
            return
        hours = flow_seconds(
            sources[:: max(1, len(sources) // 10)], self.options.short_side, method
        )
        hours *= len(sources) / 3600
        if hours / world_size() > _LONG_HOURS:
            quicker = "" if method == "dis" else "--flow dis, "
            log.warning(
                f"By a sample, the flow of all {len(sources):,} videos takes {hours:,.0f} CPU "
                f"hours, which {world_size()} rank(s) share. Consider more ranks, {quicker}a "
                "smaller --short-side, or one --split."
            )

    def _update_videos(
        self, preparing: Preparing, sources: list[Path], stems: list[str], existing: Container[str]
    ) -> Outcome:
        def make(index: int, draft: Path) -> None:
            video = Video(sources[index], self.options.short_side)
            names = self._files_of(video, stems[index])
            length = len(video) if len(names) > 1 else 1
            rate = max(Fraction(1), video.rate)
            for name, frames in itertools.groupby(
                preparing.until_stopped(video.frames()),
                lambda frame: names[min(frame.number, length - 1) * len(names) // length],
            ):
                write_seekable(draft / name, (frame.pixels for frame in frames), rate)

        def files_of(index: int) -> list[str]:
            return self._files_of(Video(sources[index]), stems[index])

        work = Work(
            "video",
            [Job(stem, (source,)) for stem, source in zip(stems, sources, strict=True)],
            make,
            VIDEO_SUFFIXES,
            "videos",
            find_older=functools.partial(migrations.unrecorded_files, self.options.out, files_of),
            spares=existing.__contains__,  # those of another --split
            pack=self.options.pack,
            in_threads=True,
        )
        return preparing.update(work)

    def _files_of(self, video: Video, stem: str) -> list[str]:
        count = 1
        if self.options.segment_seconds:
            count = min(len(video), round(len(video) / video.rate / self.options.segment_seconds))
        stems = [segment_name(stem, number) for number in range(count)] if count > 1 else [stem]
        return [f"videos/{each}.mp4" for each in stems]

    def _update_flow(self, preparing: Preparing, videos: Outcome) -> Outcome:
        """It is computed from the stored videos, so that the two have the same frames."""
        checksums = {n: c for record in videos.records.values() for n, c in record.files.items()}
        names = walk_files(self.options.out / "videos", VIDEO_SUFFIXES) if is_main() else ()
        jobs = object_from_main([Job(n, (), str(checksums.get(f"videos/{n}"))) for n in names])
        files = [f"videos_flow/{job.name}" for job in jobs]

        def make(index: int, draft: Path) -> None:
            assert self.folder.flow_method
            video = self.options.out / "videos" / jobs[index].name
            write_flow(
                video, draft / files[index], self.folder.flow_method, preparing.until_stopped
            )

        work = Work(
            "flow video",
            jobs,
            make if self.folder.flow_method else None,
            VIDEO_SUFFIXES,
            "videos_flow",
            find_older=functools.partial(
                migrations.unrecorded_files, self.options.out, lambda index: [files[index]]
            ),
            is_derived=True,
            in_threads=True,
            pack=self.options.pack,
        )
        return preparing.update(work)


def _stem(name: str, label: str | None) -> str:
    folder, slash, file = name.rpartition(".")[0].rpartition("/")
    return folder + slash + (f"{folder_name(label)}/" if label else "") + file


def prepare(options: Options) -> None:
    method = None if options.flow == "none" else options.flow
    folder = PreparedFolder(options.out, options.short_side, method, options.segment_seconds)
    with process_group("cpu", timeout=LONG_WAIT):
        Preparation(options, folder).run()


if __name__ == "__main__":
    run_script(lambda: prepare(parse_flags(Options)))
