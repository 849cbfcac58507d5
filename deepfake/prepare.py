"""Turn videos into tracked face crops."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from math import inf
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from common.config import parse_flags
from common.distributed import is_main, object_from_main, process_group
from common.errors import UnreadableSample, require
from common.files import write_text
from common.formats.folders import exists, holds_files
from common.formats.images import IMAGE_SUFFIXES, write_image
from common.formats.parquet import find_tables
from common.formats.text import read_text
from common.formats.videos import Frame, Video
from common.logs import log
from common.results import write_result
from common.script import run_script
from common.scripts.options import PreparingOptions
from common.scripts.preparing import LONG_WAIT, Job, Preparing, Work, report_skipped
from common.scripts.preparing.tables import convert_tables

from . import migrations
from .formats.catalogue import (
    MANIFEST,
    Catalogue,
    CropSettings,
    Entry,
    read_manifest,
    write_manifest,
)
from .formats.labels import class_folder
from .formats.selection import Selection
from .inference import tracking
from .inference.tracking import FindFaces, Track, Tracker, crop_face, mask_coverage
from .options import Compression


@dataclass(frozen=True, kw_only=True)
class Options(PreparingOptions):
    """Follow the main face through each video, and write its crops into a folder.

    The same command continues the job, or follows changes in --data.
    Under torchrun the ranks share the videos.
    """

    data: Path
    """FaceForensics++, Celeb-DF, DFDC, DeeperForensics, real/ and fake/ folders, or Parquet."""
    out: Path
    """The folder for the crops."""
    pack: bool = False
    """Write a few large tars in place of many files. Every script reads them as the folder."""
    split: str = "all"
    """The split to prepare: train, val, test or all."""
    split_files: Path | None = None
    """The folder of FaceForensics++'s train.json, val.json and test.json, if not in the data."""
    compression: Compression | None = None
    """FaceForensics++'s compression level. By default c23, or the only one present."""
    methods: tuple[str, ...] = ()
    """Prepare only these methods' fakes. By default all."""
    real_label: NonNegativeInt | None = None
    """Where labels are numbers: the one that stands for real."""
    real_only: bool = False
    """Prepare no fakes, as for train.py --self-blend."""
    scale: Annotated[float, Field(gt=0, le=10)] = 1.3
    """The side of a crop, in lengths of the face's box."""
    size: PositiveInt = 380
    """The side of a stored crop, in pixels."""
    every: PositiveInt = 1
    """Keep one frame of so many."""
    frames: PositiveInt | None = None
    """Keep this many evenly spaced frames of each video instead. DeepfakeBench keeps 32."""
    all_faces: bool = False
    """Also keep the other faces, for evaluate.py --most-suspicious-face. Training ignores them."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded from the model hub."""
    min_score: float = 0.7
    """The detector's confidence below which a face is ignored."""

    def __post_init__(self) -> None:
        require(self.every == 1 or not self.frames, "Use either --every or --frames.")
        super().__post_init__()


_NOTE, _SKIPPED = "several_faces.txt", "skipped.txt"
_FRAMES_AT_ONCE = 32
_FLEETING = 0.1
"""Another face that is seen for less than this share of the main one's frames is not kept."""


def prepare(options: Options) -> None:
    selection = Selection(
        split=options.split,
        split_files=options.split_files,
        compression=options.compression,
        methods=options.methods,
        real_only=options.real_only,
        real_label=options.real_label,
    )
    with process_group("cpu", timeout=LONG_WAIT):
        if tables := find_tables(options.data):
            log.info("The tables' images are taken as face crops, as they are.")
            convert_tables(
                tables,
                options.data,
                options.out,
                lambda label: class_folder(label, options.real_label, options.data),
                options.pack,
                options.remove_missing,
            )
            return
        found = selection.scan_videos(options.data)
        videos = selection.choose(found)
        log.info(f"Preparing {videos.describe()}.")
        find_faces = tracking.face_finder(options.detector, options.min_score)
        prepare_videos(options, videos, [entry.name for entry in found.entries], find_faces)


def prepare_videos(
    options: Options, videos: Catalogue, existing: Sequence[str], find_faces: FindFaces
) -> None:
    """Bring these videos' crops up to date, and list the videos with no face or several.

    `existing` names all videos of the data set, chosen or not. The crops of any other are removed.
    """
    out = options.out
    settings = CropSettings(**{f.name: getattr(options, f.name) for f in fields(CropSettings)})
    videos = replace(videos, crops=settings.stored())
    _check_folder(videos, out)
    entries, order = videos.entries, {name: place for place, name in enumerate(existing)}

    def make(index: int, draft: Path) -> None:
        entry = entries[index]
        _write_crops(entry, draft / entry.name, settings, find_faces, preparing.until_stopped)

    def update_manifest() -> Catalogue:
        """These videos, beside those that an earlier call prepared."""
        before = read_manifest(out).entries if (out / MANIFEST).exists() else []
        kept = {e.name: e for e in before if e.name in order or exists(e.path)}
        in_a_split = {name for name, entry in kept.items() if entry.split}
        kept |= {e.name: e for e in entries if e.split or e.name not in in_a_split}
        whole = videos.with_entries(sorted(kept.values(), key=lambda e: order.get(e.name, inf)))
        write_manifest(whole, out)
        return whole

    jobs = [Job(e.name, (e.path, e.mask) if e.mask else (e.path,)) for e in entries]
    older = functools.partial(migrations.unrecorded_crops, out, [job.name for job in jobs])
    work = Work(
        "video",
        jobs,
        make,
        IMAGE_SUFFIXES,
        find_older=older,
        spares=order.__contains__,
        pack=options.pack,
        in_threads=True,
    )
    with Preparing(out, videos.root, options.remove_missing) as preparing:
        if is_main() and not (out / MANIFEST).exists():
            update_manifest()
        problems = {entries[i].name: why for i, why in preparing.update(work).problems.items()}
        skipped = []
        if is_main():
            _list_crowded(whole := update_manifest(), out)
            skipped = _skipped_lines(whole, out, problems)
        is_all = len(problems) == len(entries)
        report_skipped(out / _SKIPPED, object_from_main(skipped), "video", is_all)
    log.info(f"The faces of {len(entries) - len(problems):,} videos are in {out}.")


def _check_folder(wanted: Catalogue, out: Path) -> None:
    require(
        not out.resolve().is_relative_to(wanted.root.resolve()),
        f"--out {out} lies in --data {wanted.root}. Put it beside.",
    )
    if (out / MANIFEST).exists():
        before = read_manifest(out)
        made, asked = ((one.layout, one.compression, one.crops) for one in (before, wanted))
        require(made == asked, f"{out} holds {made}, not {asked}. Choose another --out.")
    else:
        require(
            not (out.is_dir() and holds_files(out, IMAGE_SUFFIXES)),
            f"{out} already holds images that prepare.py did not make. Choose another --out.",
        )


def _write_crops(
    entry: Entry,
    folder: Path,
    settings: CropSettings,
    find_faces: FindFaces,
    watch: Callable[[Iterable[Frame]], Iterable[Frame]],
) -> None:
    tracker = Tracker(find_faces)
    numbers: dict[Track, int] = {}

    def draft_of(track: Track, frame: int) -> Path:
        return folder / f"{frame:06d}.track{numbers.setdefault(track, len(numbers))}.jpg"

    # Whose crops stay is known only at the end, and all of them may not fit into memory.
    for frame in watch(_chosen_frames(entry.path, settings)):
        for track in tracker.look(frame):
            crop = crop_face(frame.pixels, track.last_box, settings.scale, settings.size)
            write_image(draft_of(track, frame.number), crop)
    if not tracker.tracks:
        raise UnreadableSample(f"{entry.path} shows no face.")
    height, width = frame.pixels.shape[:2]
    main, reason = _choose(tracker.tracks, entry, settings, (width, height))
    others = [
        track
        for track in tracker.tracks
        if settings.all_faces and track is not main
        if len(track.boxes) >= _FLEETING * len(main.boxes)
    ]
    endings = {main: ".jpg"} | {track: f".face{n}.jpg" for n, track in enumerate(others, 2)}

    for track, number in [(each, number) for each in tracker.tracks for number in each.boxes]:
        if track in endings:
            draft_of(track, number).rename(folder / f"{number:06d}{endings[track]}")
        else:
            draft_of(track, number).unlink()
    if len(tracker.tracks) > 1:
        write_text(folder / _NOTE, f"{entry.path} shows {len(tracker.tracks)} faces; {reason}.\n")


def _chosen_frames(path: Path, settings: CropSettings) -> Iterator[Frame]:
    if not (count := settings.frames):
        return Video(path).frames(settings.every)

    def spaced(length: int) -> set[int]:
        return set(np.linspace(0, length - 1, count, dtype=int).tolist())

    video = Video(path, likely=spaced)
    return _frames_at(video, spaced(len(video)))


def _frames_at(video: Video, wanted: Iterable[int]) -> Iterator[Frame]:
    numbers, times = sorted(set(wanted)), video.times()
    for start in range(0, len(numbers), _FRAMES_AT_ONCE):
        some = numbers[start : start + _FRAMES_AT_ONCE]
        for number, pixels in zip(some, video.read(some), strict=True):
            yield Frame(number, float(times[number]), pixels)


def _choose(
    tracks: list[Track], entry: Entry, settings: CropSettings, size: tuple[int, int]
) -> tuple[Track, str]:
    if entry.mask is None:
        return max(tracks, key=lambda track: track.prominence), "the most prominent is kept"
    mask = Video(entry.mask)
    shown = (number for track in tracks for number in track.boxes if number < len(mask))
    masks = _frames_at(mask, shown) if settings.frames else mask.frames(settings.every)
    coverage = mask_coverage(tracks, masks, size)
    if not coverage.any():  # any face would be a real one with a fake's label
        raise UnreadableSample(f"{entry.path} shows no face where {entry.mask} marks one.")
    return tracks[coverage.argmax()], "the one under the mask is kept"


def _skipped_lines(videos: Catalogue, out: Path, problems: dict[str, str]) -> list[str]:
    """They cover the whole folder, and not only this call."""
    lines = read_text(out / _SKIPPED).splitlines() if (out / _SKIPPED).exists() else []
    reasons = dict(line.partition("\t")[::2] for line in lines) | problems
    names = sorted(entry.name for entry in videos.entries)
    return [f"{n}\t{reasons[n]}" for n in names if n in reasons and not exists(out / n)]


def _list_crowded(videos: Catalogue, out: Path) -> None:
    notes = [out / entry.name / _NOTE for entry in videos.entries]
    crowded = [read_text(note) for note in notes if exists(note)]
    write_result(out / _NOTE, "".join(crowded), is_report=True)
    if crowded:
        log.info(f"{len(crowded):,} video(s) show several faces. {out / _NOTE} lists them.")


if __name__ == "__main__":
    run_script(lambda: prepare(parse_flags(Options)))
