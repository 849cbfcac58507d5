"""From raw photos to the training layout: aligned crops, and those packed into RecordIO."""

import itertools
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from common.distributed import gather_objects, is_main, rank, world_size
from common.errors import UnreadableSample, UserError, require
from common.files import write_text
from common.folders import require_folder, walk_files
from common.images import IMAGE_SUFFIXES, write_image
from common.lists import read_labelled_list, scan_class_folders
from common.logs import log
from common.progress import progress_bar

from .faces import FaceFiles
from .photos import Photos
from .recordio import write_recordio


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
    taken: Counter[str] = Counter()
    crops = []
    for target in targets:
        stem = target.rpartition(".")[0]
        taken[stem.lower()] += 1
        crops.append(f"{stem}.jpg" if (n := taken[stem.lower()]) == 1 else f"{stem}~{n}.jpg")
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
