"""Turn videos into tracked face crops."""

import sys
from dataclasses import dataclass
from datetime import timedelta
from importlib.machinery import ModuleSpec
from pathlib import Path

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from common.config import answer_help, parse_flags
from common.errors import require
from common.logs import log
from common.options import require_at_least
from common.outputs import FOLDER, check_outputs
from common.script import run_script

from .options import Compression


@dataclass(frozen=True, kw_only=True)
class Options:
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
    """The part to prepare: train, val, test or all."""
    split_files: Path | None = None
    """The folder of FaceForensics++'s train.json, val.json and test.json, if not in the data."""
    compression: Compression | None = None
    """FaceForensics++'s compression level. By default c23, or the only one present."""
    methods: tuple[str, ...] = ()
    """Prepare only these methods' fakes. By default all."""
    scale: float = 1.3
    """The side of a crop, in lengths of the face's box."""
    size: int = 380
    """The side of a stored crop, in pixels."""
    every: int = 1
    """Keep one frame of so many."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded from the model hub."""
    min_score: float = 0.7
    """The detector's confidence below which a face is ignored."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "size", "every")
        require(0 < self.scale <= 10, f"--scale is a factor such as 1.3, not {self.scale}.")
        check_outputs(self, {"out": FOLDER})


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from math import inf

from common.distributed import is_main, process_group
from common.errors import UnreadableSample, UserError, name_some
from common.files import write_text
from common.formats.folders import exists, walk_files
from common.formats.images import IMAGE_SUFFIXES, write_image
from common.formats.parquet import find_tables
from common.formats.text import read_text
from common.formats.videos import Frame, Video
from common.preparing import Job, Preparing, Work
from common.preparing.tables import convert_tables

from . import tracking
from .formats import manifest
from .formats.catalogue import Catalogue, Entry
from .formats.labels import class_folder
from .formats.manifest import CropSettings
from .formats.selection import Selection
from .tracking import FindFaces, Track, Tracker, crop_face, mask_coverage

_NOTE = "several_faces.txt"


def prepare(options: Options) -> None:
    selection = Selection(
        split=options.split,
        split_files=options.split_files,
        compression=options.compression,
        methods=options.methods,
    )
    settings = CropSettings(options.scale, options.size, options.every, options.min_score)
    # The ranks wait for each other only at the end, perhaps for hours.
    with process_group("cpu", timeout=timedelta(days=2)):
        if tables := find_tables(options.data):
            log.info("The tables' images are taken as face crops, as they are.")
            convert_tables(tables, options.data, options.out, class_folder, options.pack)
            return
        found = selection.scan_videos(options.data)
        videos = selection.choose(found)
        log.info(f"Preparing {videos.describe()}.")
        find_faces = tracking.face_finder(options.detector, options.min_score)
        existing = [entry.name for entry in found.entries]
        prepare_videos(videos, options.out, settings, find_faces, existing, options.pack)


def prepare_videos(
    videos: Catalogue,
    out: Path,
    settings: CropSettings,
    find_faces: FindFaces,
    existing: Sequence[str] | None = None,
    pack: bool = False,
) -> None:
    """Bring these videos' crops up to date, and list the videos with no face or several.

    `existing` names all videos of the data set, chosen or not. The crops of any other are removed.
    """
    videos = dataclasses.replace(videos, crops=dataclasses.asdict(settings))
    _check_folder(videos, out)
    entries, order = videos.entries, {name: place for place, name in enumerate(existing or ())}

    def spares(name: str) -> bool:
        return existing is None or name in order

    def make(index: int, draft: Path) -> None:
        entry = entries[index]
        _write_crops(entry, draft / entry.name, settings, find_faces, preparing.until_stopped)

    def find_older(index: int) -> list[str]:
        name = entries[index].name
        files = walk_files(out / name, IMAGE_SUFFIXES) if (out / name).is_dir() else ()
        return [f"{name}/{file}" for file in files]

    def write_manifest() -> Catalogue:
        """These videos, beside those that an earlier call prepared."""
        before = manifest.read_manifest(out).entries if (out / manifest.FILE).exists() else []
        kept = {e.name: e for e in before if spares(e.name) or exists(e.path)}
        kept |= {e.name: e for e in entries if e.split or not getattr(kept.get(e.name), "split", 0)}
        whole = videos.with_entries(sorted(kept.values(), key=lambda e: order.get(e.name, inf)))
        manifest.write_manifest(whole, out)
        return whole

    jobs = [Job(e.name, (e.path, e.mask) if e.mask else (e.path,)) for e in entries]
    with Preparing(out, videos.root) as preparing:
        if is_main():
            write_manifest()
        work = Work(
            "video", jobs, make, IMAGE_SUFFIXES, find_older=find_older, spares=spares, pack=pack
        )
        problems = {entries[i].name: why for i, why in preparing.update(work).problems.items()}
        if is_main():
            _write_lists(write_manifest(), out, problems)
    if len(problems) == len(entries):
        raise UserError(
            f"No video gave a face. {min(problems.values())} See {out / 'skipped.txt'}."
        )
    log.info(f"The faces of {len(entries) - len(problems):,} videos are in {out}.")


def _check_folder(wanted: Catalogue, out: Path) -> None:
    require(
        not out.resolve().is_relative_to(wanted.root.resolve()),
        f"--out {out} lies in --data {wanted.root}. Put it beside.",
    )
    if (out / manifest.FILE).exists():
        before = manifest.read_manifest(out)
        made, asked = ((one.layout, one.compression, one.crops) for one in (before, wanted))
        require(made == asked, f"{out} holds {made}, not {asked}. Choose another --out.")
    else:
        require(
            not (out.is_dir() and any(walk_files(out, IMAGE_SUFFIXES))),
            f"{out} already holds images that prepare.py did not make. Choose another --out.",
        )


def _write_crops(
    entry: Entry,
    folder: Path,
    settings: CropSettings,
    find_faces: FindFaces,
    watch: Callable[[Iterable[Frame]], Iterable[Frame]],
) -> None:
    video, tracker = Video(entry.path), Tracker(find_faces)
    for frame in watch(video.frames(settings.every)):
        tracker.look(frame)
    if not tracker.tracks:
        raise UnreadableSample(f"{entry.path} shows no face.")
    height, width = frame.pixels.shape[:2]
    track, reason = _choose(tracker.tracks, entry, settings.every, (width, height))

    # Decoding again is cheap beside detecting, and no video has to fit into memory.
    for frame in watch(video.frames(settings.every)):
        if (box := track.boxes.get(frame.number)) is not None:
            crop = crop_face(frame.pixels, box, settings.scale, settings.size)
            write_image(folder / f"{frame.number:06d}.jpg", crop)
    if len(tracker.tracks) > 1:
        write_text(folder / _NOTE, f"{entry.path} shows {len(tracker.tracks)} faces; {reason}.\n")


def _choose(
    tracks: list[Track], entry: Entry, every: int, size: tuple[int, int]
) -> tuple[Track, str]:
    if entry.mask is None:
        return max(tracks, key=lambda track: track.prominence), "the most prominent is kept"
    coverage = mask_coverage(tracks, Video(entry.mask).frames(every), size)
    if not coverage.any():  # any face would be a real one with a fake's label
        raise UnreadableSample(f"{entry.path} shows no face where {entry.mask} marks one.")
    return tracks[coverage.argmax()], "the one under the mask is kept"


def _write_lists(videos: Catalogue, out: Path, problems: dict[str, str]) -> None:
    """Both lists cover the whole folder, and not only this call."""
    skipped_file = out / "skipped.txt"
    lines = read_text(skipped_file).splitlines() if skipped_file.exists() else []
    reasons = dict(line.partition("\t")[::2] for line in lines) | problems
    names = sorted(entry.name for entry in videos.entries)
    skipped = [name for name in names if name in reasons and not exists(out / name)]
    write_text(skipped_file, "".join(f"{name}\t{reasons[name]}\n" for name in skipped))
    notes = [out / entry.name / _NOTE for entry in videos.entries]
    crowded = [read_text(note) for note in notes if exists(note)]
    write_text(out / _NOTE, "".join(crowded))
    if crowded:
        log.info(f"{len(crowded):,} video(s) show several faces. {out / _NOTE} lists them.")
    if skipped:
        log.warning(
            f"{len(skipped):,} video(s) gave no crops: {name_some(skipped)}. "
            f"{skipped_file} says why."
        )


if __name__ == "__main__":
    run_script(lambda: prepare(parse_flags(Options)))
