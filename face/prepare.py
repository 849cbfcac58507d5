"""Turn raw photos into aligned crops, and pack them."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from common.config import parse_flags
from common.distributed import is_main, process_group
from common.errors import require
from common.files import UniqueNames
from common.formats.folders import is_file, is_folder, require_folder, top_files, walk_files
from common.formats.images import IMAGE_SUFFIXES, write_image
from common.formats.lists import read_labelled_list, scan_class_folders
from common.formats.names import folder_name
from common.formats.parquet import find_tables
from common.formats.prepared import record_settings
from common.formats.sidecars import read_sidecars
from common.logs import log, progress_bar
from common.options import has_list, unless
from common.results import require_replaceable, write_result
from common.script import run_script
from common.scripts.options import PreparingOptions
from common.scripts.preparing import LONG_WAIT, Job, Preparing, Work, report_skipped
from common.scripts.preparing.tables import convert_tables

from . import migrations
from .formats.insightface import write_recordio
from .inference.photos import Align, Aligner, Photos


@dataclass(frozen=True, kw_only=True)
class Options(PreparingOptions):
    """Find, align and crop the main face of each photo.

    The same command continues the job, or follows changes in --data.
    Under torchrun the ranks share the photos.
    """

    data: Path
    """A folder of photos, with a subfolder for each person; `path label` lines; or Parquet."""
    out: Path
    """The folder for the 112 × 112 crops."""
    pack: bool = False
    """Also pack the crops into OUT/train.rec, which is quicker on a network file system."""
    align: Align = "always"
    """Whether to find and align the face. auto keeps a 112 × 112 crop that is aligned."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded from the model hub."""
    min_score: float = 0.7
    """The detector's confidence below which a face is ignored."""
    image_root: Path | None = None
    """The folder that the paths in a list start from. By default the list's own."""

    def unused(self) -> dict[str, str]:
        unused = unless(has_list(self.data), "a list as --data", "image_root")
        return unused | unless(self.align != "never", "aligning", "detector", "min_score")


def prepare(options: Options) -> None:
    data, out = options.data, options.out
    with process_group("cpu", timeout=LONG_WAIT):
        if tables := find_tables(data):
            data = out / ".photos"  # hidden, so that nothing takes them for crops
            convert_tables(
                tables, options.data, data, pack=True, remove_missing=options.remove_missing
            )
        root, paths, crops = find_photos(data, options.image_root)
        record_settings(out, data, {"align": options.align}, (*IMAGE_SUFFIXES, ".rec"))
        photos = Photos(paths, Aligner(options.align, options.detector, options.min_score), root)
        with Preparing(out, data, options.remove_missing) as preparing:
            update_crops(preparing, photos, crops)
            # With its pairs.txt, the aligned folder can be evaluated as it is.
            texts = top_files(data, (".txt",)) if is_folder(data) else []
            preparing.copy(
                "pair list", {n: data / n for n in texts if n.lower().startswith("pairs")}
            )
            # Training prefers train.rec, so one that exists must not fall behind the folders.
            people = out / "train" if tables and (out / "train").is_dir() else out
            packed = people / "train.rec", people / "train.idx"
            if is_main() and (options.pack or any(map(Path.exists, packed))):
                pack(people, preparing.until_stopped)


def find_photos(data: Path, image_root: Path | None) -> tuple[Path, list[str], list[str]]:
    """Of a folder tree or a list: the root, the photos' paths from it, and their crops' paths."""
    if is_file(data):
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
        if beside := read_sidecars(data, IMAGE_SUFFIXES, required=False):
            paths, people = list(beside[0]), list(map(folder_name, beside[2]))
            targets = [f"{people[n]}/{Path(p).name}" for p, n in zip(paths, beside[1], strict=True)]

    # a.png beside a.jpg, or one name twice in a list, must not become one crop.
    unique = UniqueNames()
    crops = [f"{unique(target.rpartition('.')[0])}.jpg" for target in targets]
    return root, paths, crops


def update_crops(preparing: Preparing, photos: Photos, crops: list[str]) -> None:
    """Bring the crops up to date, and list the photos that gave none."""
    out, aligner = preparing.out, photos.aligner
    recipe = "" if aligner.when == "never" else f"score {aligner.min_score}"

    def make(index: int, draft: Path) -> int:
        write_image(draft / crops[index], photos[index])
        return len(photos.detections.pop(index, []))

    work = Work(
        "photo",
        [Job(crop, (photos.name(index),), recipe) for index, crop in enumerate(crops)],
        make,
        IMAGE_SUFFIXES,
        find_older=lambda index: migrations.find_unrecorded_crop(out, crops[index]),
        in_threads=True,
    )
    records, problems, _ = preparing.update(work)
    skipped = list(problems.values())
    report_skipped(out / "skipped.txt", skipped, "photo", is_all=len(skipped) == len(photos))
    log.info(f"{len(photos) - len(skipped):,} faces are in {out}.")
    if crowded := sum(record.facts > 1 for record in records.values()):
        log.info(f"{crowded:,} photos show several faces: the central one is kept.")


def pack(out: Path, watch: Callable[[Iterable], Iterable] = iter) -> None:
    """Pack the people's folders in `out` into `train.rec`, with their names in `people.txt`."""
    files = scan_class_folders(out, IMAGE_SUFFIXES, migrations.pack_composes_names(out))
    names = "".join(f"{name}\n" for name in files.classes)
    if _is_packed(out, names, [*files.paths, *{path.rpartition("/")[0] for path in files.paths}]):
        log.info(f"{out / 'train.rec'} is up to date.")
        return

    def people() -> Iterator[Iterator[bytes]]:
        rows = progress_bar(zip(files.labels, files.paths, strict=True), total=len(files))
        for _, theirs in itertools.groupby(watch(rows), key=lambda row: row[0]):
            yield ((out / path).read_bytes() for _, path in theirs)

    migrations.claim_list_of_people(out)
    require_replaceable([out / "people.txt"])
    count = write_recordio(out, people())
    write_result(out / "people.txt", names, is_report=True)
    log.info(f"Packed {count:,} faces of {len(files.classes):,} people into {out / 'train.rec'}.")


def _is_packed(out: Path, names: str, paths: list[str]) -> bool:
    """Whether it has these people, and is newer than every crop and every folder of crops."""
    try:
        times = [(out / name).stat().st_mtime_ns for name in ("train.rec", "train.idx")]
        is_same = (out / "people.txt").read_bytes() == names.encode(errors="backslashreplace")
        return is_same and all((out / path).stat().st_ctime_ns < min(times) for path in paths)
    except OSError:
        return False


if __name__ == "__main__":
    run_script(lambda: prepare(parse_flags(Options)))
