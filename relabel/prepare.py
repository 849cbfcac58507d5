"""Make label maps with a teacher, or pack published ones."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from common.cluster import DeviceName
from common.config import parse_flags
from common.distributed import is_main, process_group, world_size
from common.errors import name_some, require
from common.formats.folders import is_folder, subfolders
from common.formats.images import open_image
from common.formats.lists import LabelledFiles
from common.formats.parquet import find_tables
from common.formats.prepared import refuse_out_in_data
from common.logs import log
from common.options import has_list, unless
from common.script import run_script
from common.scripts.options import PreparingOptions
from common.scripts.preparing import LONG_WAIT
from common.scripts.preparing.tables import convert_tables

from . import migrations
from .dataset import open_images
from .formats.classes import read_class_map
from .formats.label_files import has_labels
from .formats.label_maps import MapFiles, open_label_maps
from .formats.packing import stored_classes, stored_settings, write_packed_maps
from .formats.prompts import read_descriptions
from .labelling.crop_teacher import DEFAULT_GRIDS, CropTeacher, usual_teacher
from .labelling.cross_fitting import CrossFitted, assign_teachers, find_folds
from .labelling.map_report import report_on_maps, teacher_sharpness
from .labelling.patch_teacher import PatchTeacher, has_patches
from .teacher import Teacher, square
from .weights import Trained, load_trained, names_clip, prompts_of


@dataclass(frozen=True, kw_only=True)
class Options(PreparingOptions):
    """Write packed label maps for a training set, from --teacher or from --label-maps.

    With neither, convert the Parquet tables in --data into a folder for each class.
    The same command continues the job, or follows changes in --data.
    Under torchrun the ranks share the images.
    """

    data: Path
    """The training images: a subfolder for each class, `path label` lines, or a flat folder."""
    out: Path
    """The folder for the packed maps and their report."""
    pack: bool = False
    """Convert Parquet into a few large tars, in place of many files. Maps are always packed."""
    teacher: str | None = None
    """A checkpoint, a name such as timm/resnet18.a1_in1k, a folder with each --fold's run, or
    clip, which needs no training. clip/HUB_ID names another of open_clip's models."""
    classes: Path | None = None
    """Rows of `class` or `class, description`: CLIP's words, and unlabelled images' classes."""
    method: Literal["auto", "features", "crops"] = "auto"
    """Classify each location's features, or overlapping crops. auto takes features for CLIP and
    for a teacher that ends in average pooling, and keeps the method of an existing --out."""
    crops: tuple[PositiveInt, ...] = ()
    """For each N given, classify N × N crops. By default 4. It implies --method crops."""
    label_maps: Path | None = None
    """Published maps to pack as they are: a folder of CLASS/STEM.pt files."""
    class_map: Path | None = None
    """Rows of `folder teacher_class`, where the teacher's classes have other names."""
    size: PositiveInt | None = None
    """The side of the square that the teacher sees. By default its training size."""
    top_k: PositiveInt | None = None
    """Classes to keep at each location. By default 5, or all if there are fewer than 10."""
    temperature: Annotated[float, Field(gt=0, lt=1e6)] = 1.0
    """Divides the logits. Below 1, targets are sharper."""
    cfg: Path | None = None
    """A recipe that describes a teacher's bare weights."""
    label_file: Path | None = None
    """`image label` rows for --data. By default a flat folder's labels.txt or labels.csv."""
    image_root: Path | None = None
    """The folder that the paths in a list start from. By default the list's own."""
    skip_unreadable: bool = False
    """Give an unreadable image its folder's label, and name it, instead of stopping."""
    batch_size: PositiveInt = 32
    """Images or crops in one pass, on each rank."""
    workers: NonNegativeInt | None = None
    """Loader processes for each rank. By default its spare cores."""
    device: DeviceName = "auto"
    """Where to compute. auto takes a GPU if there is one."""

    def __post_init__(self) -> None:
        require(
            bool(self.teacher) != bool(self.label_maps)
            or (not self.teacher and find_tables(self.data)),
            "Pass either --teacher, to make maps, or --label-maps, to pack published ones.",
        )
        shaping = (self.class_map, self.size, self.top_k, self.temperature != 1)
        require(
            self.teacher or not any(shaping),
            "Published maps are packed as they are. Drop --class-map, --size, --top-k and "
            "--temperature, which belong to --teacher.",
        )
        require(not self.crops or self.method != "features", "--crops needs --method crops.")
        super().__post_init__()

    def unused(self) -> dict[str, str]:
        unused = unless(has_list(self.data), "a list as --data", "image_root")
        of_teacher = ("cfg", "skip_unreadable", "classes", "method", "crops", "precision")
        return unused | unless(self.teacher, "--teacher", *of_teacher)


def _read_squares(
    files: LabelledFiles, size: int, teacher_of: np.ndarray, samples: Sequence[int]
) -> tuple[Tensor, Tensor]:
    pixels = np.stack([square(open_image(files.path(i)), size) for i in samples])
    return torch.from_numpy(pixels), torch.from_numpy(teacher_of[samples])


def _read_published(files: LabelledFiles, maps: MapFiles, samples: Sequence[int]) -> Tensor:
    return torch.stack([maps.load(files.paths[sample]) for sample in samples])


def prepare(options: Options) -> None:
    with process_group(options.device, timeout=LONG_WAIT) as device:
        if tables := find_tables(options.data):
            require(
                not (options.teacher or options.label_maps),
                f"{options.data} is Parquet. Convert it first, with only --data and --out. "
                "Then give that folder as --data.",
            )
            convert_tables(
                tables, options.data, options.out, str, options.pack, options.remove_missing
            )
            return
        refuse_out_in_data(options.out, options.data)
        made = stored_classes(options.out)  # the maps' order of classes counts
        if options.label_maps and is_folder(options.label_maps):
            made = subfolders(options.label_maps)
        listed = options.teacher and options.classes
        files = open_images(
            options.data,
            options.image_root,
            options.label_file,
            migrations.composes_classes(made),
            (lambda: list(read_descriptions(listed, None))) if listed else None,
        )
        if not has_labels(files):
            log.info(f"The {len(files.classes):,} classes are {name_some(files.classes, 10)}.")
        sharpness = (make_maps if options.teacher else pack_maps)(options, files, device)
        if is_main():
            maps = open_label_maps(options.out)
            maps.match(files)
            report_on_maps(maps, files, options.out, sharpness)


def make_maps(options: Options, files: LabelledFiles, device: torch.device) -> float | None:
    """Returns the teacher's sharpness over all its classes, if the data has only some of them."""
    source = Path(str(options.teacher))
    sources = find_folds(source) if source.is_dir() else [source]
    teacher_of = assign_teachers(sources, files) if source.is_dir() else np.zeros(len(files), int)
    prompts = None
    if has_labels(files) or names_clip(source):  # unlabelled images need --classes with any teacher
        prompts = prompts_of(source, files.classes if has_labels(files) else None, options.classes)
    classifiers = [load_trained(each, options.cfg, prompts) for each in sources]
    first = classifiers[0]
    grids = _crop_grids(first, options)
    size = options.size or migrations.default_size(
        first.preprocessing.size, stored_settings(options.out), options.out
    )

    def teacher(classifier: Trained, outputs: list[list[int]] | None) -> Teacher:
        top_k, temperature = options.top_k, options.temperature
        if not grids:
            kind = PatchTeacher if has_patches(classifier.model) else Teacher
            return kind(classifier, device, outputs, size, top_k, temperature, options.precision)
        return CropTeacher(
            classifier, device, outputs, size, top_k, temperature, options.precision, grids
        )

    teachers = [teacher(one, _outputs(one, options, files)) for one in classifiers]
    batch_size = -(-options.batch_size // teachers[0].passes)
    log.info(f"Labelling {len(files):,} images at {size} pixels with {options.teacher}.")
    if is_main():
        _log_cost(
            teachers[0], len(files), batch_size if device.type == "cuda" else min(4, batch_size)
        )
    trained_on = None if source.is_dir() else first.cfg.data
    if trained_on and trained_on.resolve() == options.data.resolve():
        log.warning(
            "The teacher was trained on these images, so it has learnt their wrong labels. To "
            "find those, train one for each --fold, and give the runs' folder as --teacher."
        )

    write_packed_maps(
        options.out,
        files,
        CrossFitted(teachers).describe(),
        functools.partial(_read_squares, files, teachers[0].size, teacher_of),
        CrossFitted(teachers),
        device,
        batch_size,
        options.workers,
        source_of=files.root.joinpath,
        skip_unreadable=options.skip_unreadable,
        remove_missing=options.remove_missing,
    )
    if is_main() and first.classes.count > len(files.classes):
        return teacher_sharpness(teacher(first, None), first.classes.count, files)
    return None


def _crop_grids(classifier: Trained, options: Options) -> Sequence[int]:
    """Empty for maps from features."""
    stored = stored_settings(options.out)
    if options.crops or options.method == "features":
        return options.crops
    if "crops" in stored or options.method == "crops":
        return stored.get("crops", DEFAULT_GRIDS)
    return () if stored or usual_teacher(classifier) is not CropTeacher else DEFAULT_GRIDS


def _log_cost(teacher: Teacher, images: int, batch_size: int) -> None:
    blank = torch.zeros(min(batch_size, images), teacher.size, teacher.size, 3, dtype=torch.uint8)
    for _ in range(2):  # a GPU's first pass is slow; a long one tells enough
        start = time.perf_counter()
        teacher(blank).cpu()
        if (seconds := time.perf_counter() - start) > 3:
            break
    seconds /= len(blank)
    cheaper = ""
    if teacher.passes > 1:
        cheaper = " Fewer --crops cost less."
    log.info(
        f"An image takes {teacher.passes} pass(es) and about {seconds:.2g} s, so all of them take "
        f"{images * seconds / world_size() / 60:,.1f} minutes.{cheaper}"
    )


def _outputs(classifier: Trained, options: Options, files: LabelledFiles) -> list[list[int]]:
    if options.class_map:
        return read_class_map(options.class_map, classifier.classes, files.classes)
    fix = "Pass rows of `folder teacher_class` as --class-map, or train a teacher on this data."
    return [[one] for one in classifier.classes.match(files.classes, options.data, fix)]


def pack_maps(options: Options, files: LabelledFiles, device: torch.device) -> None:
    assert options.label_maps is not None
    require(is_folder(options.label_maps), f"--label-maps: no folder {options.label_maps}.")
    require(
        not options.out.resolve().is_relative_to(options.label_maps.resolve()),
        f"--out {options.out} lies in --label-maps {options.label_maps}. Put it beside.",
    )
    published = MapFiles(options.label_maps)
    published.match(files)
    write_packed_maps(
        options.out,
        files,
        {"published": published.checksum(len(files))},
        functools.partial(_read_published, files, published),
        torch.as_tensor,
        device,
        options.batch_size,
        options.workers,
        source_of=published.file_of,
        skip_unreadable=False,
        remove_missing=options.remove_missing,
    )


if __name__ == "__main__":
    run_script(lambda: prepare(parse_flags(Options)))
