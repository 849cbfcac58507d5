"""Training crops with their label maps, and labelled images for validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.data import Draw, require_every_class
from common.errors import name_some, require
from common.formats.folders import find_entry, hiding, is_file, is_folder, require_folder
from common.formats.images import IMAGE_SUFFIXES, StoredImage, open_image
from common.formats.lists import LabelledFiles, fingerprint, read_labelled_list, scan_class_folders
from common.formats.splits import files_to_leave_out
from common.logs import log
from common.metrics import name_sets
from common.options import flag
from common.seeds import Stream, generator

from . import migrations
from .augmentation import Augmentation, Crop, Preprocessing, augmentation_of
from .formats.classes import ModelClasses
from .formats.label_files import has_labels, is_flat, read_flat_folder
from .formats.label_maps import LabelMaps, open_label_maps, refuse_stale_maps
from .options import Config


def preprocessing_of(cfg: Config) -> Preprocessing:
    return Preprocessing(
        cfg.input_size, cfg.crop_fraction, *cfg.scaling, cfg.crop_mode, cfg.interpolation
    )


def open_images(
    path: Path,
    image_root: Path | None = None,
    label_file: Path | None = None,
    compose: bool = True,
    classes: Callable[[], list[str]] | None = None,
) -> LabelledFiles:
    """A folder for each class, a list of `path label` lines, or any folder with a label file.

    `classes` gives those of a flat folder that has no labels. Without it, that is refused.
    """
    if is_file(path):
        require(not label_file, f"{path} is a list, with labels of its own. Drop --label-file.")
        return read_labelled_list(path, IMAGE_SUFFIXES, image_root)
    require_folder(path)
    label_file = label_file or find_entry(path, "val_annotations.txt")  # Tiny ImageNet's
    if label_file or is_flat(path):
        return read_flat_folder(path, label_file, classes)
    return scan_class_folders(path, IMAGE_SUFFIXES, compose)


class Batch(NamedTuple):
    pixels: Tensor
    jitter: Tensor
    light: Tensor
    labels: Tensor
    boxes: Tensor
    maps: Tensor | None


class TrainingCrops:
    """Random crops of the images `samples`, with their maps if there are any."""

    def __init__(
        self,
        files: LabelledFiles,
        samples: np.ndarray,
        augment: Augmentation,
        maps: LabelMaps | None,
    ) -> None:
        self.files, self.samples, self.augment, self.maps = files, samples, augment, maps
        self.fingerprint = fingerprint(files.labels[samples])
        if maps:
            self.fingerprint += f" and label maps {maps.checksum(len(files))}"

    def __len__(self) -> int:
        return len(self.samples)

    def file(self, index: int) -> Path:
        return self.files.path(int(self.samples[index]))

    def left_out(self) -> list[str]:
        """The names of the data set's other images."""
        others = np.setdiff1d(np.arange(len(self.files)), self.samples)
        return [self.files.paths[sample] for sample in others.tolist()]

    def load(self, draw: Draw) -> tuple[int, Crop]:
        sample = int(self.samples[draw.sample])
        return sample, self.augment(StoredImage(self.files.path(sample)), draw.rng)

    def collate(self, loaded: list[tuple[int, Crop]]) -> Batch:
        samples, crops = np.array([sample for sample, _ in loaded]), [crop for _, crop in loaded]
        fields = zip(*crops, strict=True)
        pixels, boxes, jitter, light = (torch.from_numpy(np.stack(each)) for each in fields)
        labels = torch.from_numpy(self.files.labels[samples]).long()
        # One read for the batch is several times as fast as one for each image.
        maps = self.maps.read(samples) if self.maps else None
        return Batch(pixels, jitter, light, labels, boxes, maps)


@dataclass(frozen=True)
class CentreCrops:
    """Images for evaluation. `labels` are the model's class numbers."""

    paths: list[Path]
    labels: np.ndarray
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.preprocessing.crop(open_image(self.paths[index])), int(self.labels[index])


def open_validation_sets(
    paths: Sequence[Path],
    classes: ModelClasses,
    preprocessing: Preprocessing,
    image_root: Path | None,
    label_file: Path | None,
) -> dict[str, CentreCrops]:
    """Their classes are matched to the model's by name, so they may be a subset.

    The label file is for the flat folders among them, or if there is none, for all folders.
    """
    folders = [path for path in paths if label_file and not is_file(path)]
    labelled = [path for path in folders if is_folder(path) and is_flat(path)] or folders or paths
    if label_file and paths:
        log.info(f"{label_file} gives the labels of {name_some(labelled)}.")
    sets = {}
    for name, path in name_sets(paths).items():
        files = open_images(path, image_root, label_file if path in labelled else None)
        outputs = np.array(classes.match(files.classes, path, "Remove or rename them."))
        images = [files.root / image for image in files.paths]
        sets[name] = CentreCrops(images, outputs[files.labels], preprocessing)
    return sets


def open_data(
    cfg: Config, resumed: list[str] | None
) -> tuple[TrainingCrops, dict[str, CentreCrops]]:
    """`resumed` are the classes of the checkpoint that the run continues from."""
    assert cfg.data is not None
    require(
        cfg.label_maps or cfg.targets != "relabel",
        f"{cfg.cfg} trains with ReLabel. Pass --label-maps, or --targets single.",
    )
    maps = open_label_maps(cfg.label_maps) if cfg.label_maps and cfg.targets != "single" else None
    compose = migrations.composes_classes(maps.classes if maps else resumed)
    label_file = None if cfg.val_data else cfg.label_file
    with hiding(cfg.kept_apart):
        files = open_images(
            cfg.data, cfg.image_root, label_file, compose, maps.classes.copy if maps else None
        )
    for name in () if has_labels(files) else ("val_fraction", "fold", "own_label"):
        require(
            not getattr(cfg, name),
            f"{cfg.data} has no labels, which {flag(name)} needs. Drop it. "
            "Labelled images to validate on go in --val-data.",
        )
    require(len(files.classes) >= 2, f"{cfg.data} holds one class. Training needs two or more.")
    if maps:
        maps.match(files)
        refuse_stale_maps(maps.folder, files)

    classes, preprocessing = ModelClasses(files.classes, len(files.classes)), preprocessing_of(cfg)
    validation_sets = open_validation_sets(
        cfg.val_data, classes, preprocessing, None, cfg.label_file
    )
    unseen = (path for each in validation_sets.values() for path in each.paths)
    shared = files_to_leave_out(files.full_paths(), unseen) if cfg.kept_apart else []
    if has_labels(files):
        usable = np.delete(np.arange(len(files)), shared)
        require_every_class(
            files.classes,
            files.labels[usable],
            lambda sample: StoredImage(files.path(usable[sample])).decode(scale=0.1),
        )
    held = hold_out(files, cfg.val_fraction) if cfg.val_fraction else np.zeros(len(files), bool)
    if cfg.fold:
        held = in_fold(files, cfg.fold, cfg.folds)
    if held.any():
        paths = [files.path(sample) for sample in np.flatnonzero(held).tolist()]
        validation_sets["unseen"] = CentreCrops(paths, files.labels[held], preprocessing)

    augment = augmentation_of(cfg, has_maps=maps is not None)
    held[shared] = True
    crops = TrainingCrops(files, np.flatnonzero(~held), augment, maps)
    labels = f"the label maps in {cfg.label_maps}" if maps else "single labels"
    labels += "" if has_labels(files) else " and no labels of their own"
    log.info(f"Training on {len(crops):,} images of {classes.count:,} classes, with {labels}.")
    return crops, validation_sets


def _shuffled_by_class(files: LabelledFiles) -> np.ndarray:
    shuffled = generator(0, Stream.SPLIT).permutation(len(files))
    return shuffled[np.argsort(files.labels[shuffled], kind="stable")]


def in_fold(files: LabelledFiles, fold: int, folds: int) -> np.ndarray:
    """A mask of one of several parts, counted from 1, which share each class evenly."""
    require(folds <= len(files), f"--folds {folds} is more than the {len(files)} images. Lower it.")
    held = np.zeros(len(files), bool)
    held[_shuffled_by_class(files)[fold - 1 :: folds]] = True
    return held


def hold_out(files: LabelledFiles, fraction: float) -> np.ndarray:
    """A mask of the images to validate on: about that share of each class, whatever the seed."""
    held = np.zeros(len(files), bool)
    counts = np.floor(np.arange(len(files) + 1) * fraction + 0.5)
    held[_shuffled_by_class(files)] = np.diff(counts) > 0
    require(
        0 < held.sum() < len(files),
        f"--val-fraction {fraction} of {len(files):,} images leaves one side empty. Change it.",
    )
    return held
