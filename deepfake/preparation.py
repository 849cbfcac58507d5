"""From videos to the training layout: a folder of one tracked face's crops for each video."""

import dataclasses
import shutil
from pathlib import Path

from common.distributed import barrier, gather_objects, is_main, rank, world_size
from common.errors import UnreadableSample, UserError, name_some, require
from common.files import write_text
from common.folders import walk_files
from common.images import IMAGE_SUFFIXES, write_image
from common.logs import log
from common.progress import progress_bar
from common.text import read_text
from common.videos import Video

from . import manifest
from .catalogue import Catalogue, Entry
from .manifest import CropSettings
from .tracking import FindFaces, Track, Tracker, crop_face, mask_coverage

_NOTE = "several_faces.txt"


def prepare_videos(
    videos: Catalogue, out: Path, settings: CropSettings, find_faces: FindFaces
) -> None:
    """Write the crops that `out` still lacks, and list the videos with no face or several."""
    everything = _claim_folder(videos, out, settings)
    problems = {}
    for entry in progress_bar(videos.entries[rank() :: world_size()], unit="video"):
        try:
            if not (out / entry.name).exists():
                _write_crops(entry, out / entry.name, settings, find_faces)
        except UnreadableSample as error:
            problems[entry.name] = str(error)
    problems = {name: why for theirs in gather_objects(problems) for name, why in theirs.items()}

    if is_main():
        _write_lists(everything, out, problems)
    if len(problems) == len(videos.entries):
        raise UserError(
            f"No video gave a face. {min(problems.values())} See {out / 'skipped.txt'}."
        )
    log.info(f"The faces of {len(videos.entries) - len(problems):,} videos are in {out}.")


def _claim_folder(videos: Catalogue, out: Path, settings: CropSettings) -> Catalogue:
    """Record the settings and videos in `out`, beside any that an earlier call prepared."""
    require(
        not out.resolve().is_relative_to(videos.root.resolve()),
        f"--out {out} lies in --data {videos.root}. Put it beside.",
    )
    wanted = dataclasses.replace(videos, crops=dataclasses.asdict(settings))
    if is_main():
        if (out / manifest.FILE).exists():
            before = manifest.read_manifest(out)
            made, asked = ((one.layout, one.compression, one.crops) for one in (before, wanted))
            require(made == asked, f"{out} holds {made}, not {asked}. Choose another --out.")
            entries = {entry.name: entry for entry in before.entries}
            for entry in wanted.entries:
                if entry.split or entry.name not in entries:
                    entries[entry.name] = entry
            wanted = wanted.with_entries(list(entries.values()))
        else:
            require(
                not (out.is_dir() and any(walk_files(out, IMAGE_SUFFIXES))),
                f"{out} already holds images that prepare.py did not make. Choose another --out.",
            )
        manifest.write_manifest(wanted, out)
    barrier()
    return wanted


def _write_crops(entry: Entry, folder: Path, settings: CropSettings, find_faces: FindFaces) -> None:
    video, tracker = Video(entry.path), Tracker(find_faces)
    for frame in video.frames(settings.every):
        tracker.look(frame)
    if not tracker.tracks:
        raise UnreadableSample(f"{entry.path} shows no face.")
    height, width = frame.pixels.shape[:2]
    track, reason = _choose(tracker.tracks, entry, settings.every, (width, height))

    # Decoding again is cheap beside detecting, and no video has to fit into memory.
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    for frame in video.frames(settings.every):
        if (box := track.boxes.get(frame.number)) is not None:
            crop = crop_face(frame.pixels, box, settings.scale, settings.size)
            write_image(draft / f"{frame.number:06d}.jpg", crop)
    if len(tracker.tracks) > 1:
        write_text(draft / _NOTE, f"{entry.path} shows {len(tracker.tracks)} faces; {reason}.\n")
    draft.rename(folder)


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
    skipped = sorted(name for name in reasons if name and not (out / name).exists())
    write_text(skipped_file, "".join(f"{name}\t{reasons[name]}\n" for name in skipped))
    notes = [out / entry.name / _NOTE for entry in videos.entries]
    crowded = [read_text(note) for note in notes if note.exists()]
    write_text(out / _NOTE, "".join(crowded))
    if crowded:
        log.info(f"{len(crowded):,} video(s) show several faces. {out / _NOTE} lists them.")
    if skipped:
        log.warning(
            f"{len(skipped):,} video(s) gave no crops: {name_some(skipped)}. "
            f"{skipped_file} says why."
        )
