"""Turn raw photos into aligned crops, and pack them."""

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
from common.script import run_script


@dataclass(frozen=True, kw_only=True)
class Options:
    """Find, align and crop the main face of each photo.

    The same command continues an interrupted job. Under torchrun the ranks share the photos.
    """

    data: Path
    """A folder of photos, with a subfolder for each person, or a list of `path label` lines."""
    out: Path
    """The folder for the 112 × 112 crops."""
    pack: bool = False
    """Also pack the crops into OUT/train.rec, which is quicker on a network file system."""
    align: Literal["auto", "always", "never"] = "always"
    """Whether to find and align the face. auto does, unless the image is 112 × 112."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded from the model hub."""
    min_score: float = 0.7
    """The detector's confidence below which a face is ignored."""
    image_root: Path | None = None
    """The folder that the paths in a list start from. By default the list's own."""


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

import itertools
import shutil
from collections.abc import Iterator

from common.distributed import gather_objects, is_main, process_group, rank, world_size
from common.errors import UnreadableSample, UserError, require
from common.files import UniqueNames, require_folder, walk_files, write_text
from common.formats.images import IMAGE_SUFFIXES, write_image
from common.formats.lists import read_labelled_list, scan_class_folders
from common.formats.prepared import claim_folder
from common.logs import log
from common.progress import progress_bar

from .alignment import Photos
from .formats.faces import FaceFiles
from .formats.recordio import write_recordio


def prepare(options: Options) -> None:
    # The ranks wait for each other only at the end, perhaps for hours.
    with process_group("cpu", timeout=timedelta(days=2)):
        files, crops = find_photos(options.data, options.image_root)
        claim_folder(options.out, options.data, {"align": options.align}, (*IMAGE_SUFFIXES, ".rec"))
        photos = Photos(files, options.align, options.detector, options.min_score)
        write_crops(photos, crops, options.out)
        if is_main():
            copy_pair_lists(options.data, options.out)
            # Training prefers train.rec, so one that exists must not fall behind the folders.
            if options.pack or (options.out / "train.rec").exists():
                pack(options.out)


def find_photos(data: Path, image_root: Path | None) -> tuple[FaceFiles, list[str]]:
    """The photos in a folder tree or a list, and for each the relative path of its crop."""
    if data.is_file():
        listed = read_labelled_list(data, IMAGE_SUFFIXES, image_root)
        root, paths = listed.root, list(listed.paths)
        people = [name.replace("/", "_").lstrip(".") or "_" for name in listed.classes]
        targets = [
            f"{people[label]}/{Path(path).name}"
            for label, path in zip(listed.labels, paths, strict=True)
        ]
    else:
        require_folder(data)
        root, paths = data, list(walk_files(data, IMAGE_SUFFIXES))
        require(paths, f"{data} holds no photos. Give a folder with a folder for each person.")
        targets = paths

    # a.png beside a.jpg, or one name twice in a list, must not become one crop.
    unique = UniqueNames()
    crops = [f"{unique(target.rpartition('.')[0])}.jpg" for target in targets]
    return FaceFiles(root, paths), crops


def write_crops(photos: Photos, crops: list[str], out: Path) -> None:
    """Write the crops that `out` still lacks, and list the photos that gave none."""
    problems: dict[int, str] = {}
    kept = crowded = 0
    for index in progress_bar(range(rank(), len(photos), world_size()), unit="photo"):
        if (out / crops[index]).exists():
            kept += 1
            continue
        try:
            write_image(out / crops[index], photos[index])
        except UnreadableSample as error:
            problems[index] = str(error)
        crowded += len(photos.detections.pop(index, [])) > 1

    all_problems, all_kept, all_crowded = zip(
        *gather_objects((problems, kept, crowded)), strict=True
    )
    skipped = [why for _, why in sorted(itertools.chain(*(p.items() for p in all_problems)))]
    if is_main():
        write_text(out / "skipped.txt", "".join(f"{why}\n" for why in skipped))
    if len(skipped) == len(photos):
        raise UserError(f"No photo gave a face. {skipped[0]} {out / 'skipped.txt'} names the rest.")
    log.info(f"{len(photos) - len(skipped):,} faces are in {out}; {sum(all_kept):,} were already.")
    if sum(all_crowded):
        log.info(f"{sum(all_crowded):,} photos show several faces: the large, central one is kept.")
    if skipped:
        log.warning(f"{len(skipped):,} photos gave no face. {out / 'skipped.txt'} says why.")


def copy_pair_lists(data: Path, out: Path) -> None:
    """Take `pairs.txt` along, so that the aligned folder can be evaluated as it is."""
    for listed in data.glob("[pP]airs*.txt") if data.is_dir() else []:
        shutil.copyfile(listed, out / listed.name)


def pack(out: Path) -> None:
    """Pack the people's folders in `out` into `train.rec`, with their names in `people.txt`."""
    files = scan_class_folders(out, IMAGE_SUFFIXES)

    def people() -> Iterator[Iterator[bytes]]:
        rows = progress_bar(zip(files.labels, files.paths, strict=True), total=len(files))
        for _, theirs in itertools.groupby(rows, key=lambda row: row[0]):
            yield ((out / path).read_bytes() for _, path in theirs)

    count = write_recordio(out, people())
    write_text(out / "people.txt", "".join(f"{name}\n" for name in files.classes))
    log.info(f"Packed {count:,} faces of {len(files.classes):,} people into {out / 'train.rec'}.")


if __name__ == "__main__":
    run_script(lambda: prepare(parse_flags(Options)))
