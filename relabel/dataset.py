"""Training crops with their label maps, and labelled images for validation."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.data import Draw
from common.errors import require
from common.formats.folders import is_file, require_folder
from common.formats.images import IMAGE_SUFFIXES, StoredImage, open_image
from common.formats.lists import LabelledFiles, fingerprint, read_labelled_list, scan_class_folders
from common.logs import log
from common.seeds import Stream, generator

from .augmentation import Augmentation, Crop, centre_crop
from .formats.classes import ModelClasses
from .formats.label_files import is_flat, read_flat_folder
from .formats.label_maps import LabelMaps
from .model import Preprocessing


def open_images(
    path: Path, image_root: Path | None = None, label_file: Path | None = None
) -> LabelledFiles:
    """A folder for each class, a list of `path label` lines, or a flat folder with a label file."""
    if is_file(path):
        return read_labelled_list(path, IMAGE_SUFFIXES, image_root)
    require_folder(path)
    if is_flat(path):
        return read_flat_folder(path, label_file)
    if label_file:
        log.warning(f"--label-file is ignored for {path}, whose subfolders are its classes.")
    return scan_class_folders(path, IMAGE_SUFFIXES)


class Batch(NamedTuple):
    pixels: Tensor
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
        maps: LabelMaps | None = None,
    ) -> None:
        self.files, self.samples, self.augment, self.maps = files, samples, augment, maps
        self.fingerprint = fingerprint(files.labels[samples])
        if maps:
            self.fingerprint += f" and label maps {maps.checksum(len(files))}"

    def __len__(self) -> int:
        return len(self.samples)

    def load(self, draw: Draw) -> tuple[int, Crop]:
        sample = int(self.samples[draw.sample])
        return sample, self.augment(StoredImage(self.files.path(sample)), draw.rng)

    def collate(self, loaded: list[tuple[int, Crop]]) -> Batch:
        samples, crops = np.array([sample for sample, _ in loaded]), [crop for _, crop in loaded]
        pixels, boxes, light = (torch.from_numpy(np.stack(x)) for x in zip(*crops, strict=True))
        labels = torch.from_numpy(self.files.labels[samples]).long()
        # One read for the batch is several times as fast as one for each image.
        return Batch(pixels, light, labels, boxes, self.maps.read(samples) if self.maps else None)


@dataclass(frozen=True)
class CentreCrops:
    """Images for evaluation. `labels` are the model's class numbers."""

    paths: list[Path]
    labels: np.ndarray
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        size, fraction = self.preprocessing[:2]
        return centre_crop(open_image(self.paths[index]), size, fraction), int(self.labels[index])


def open_validation(
    path: Path,
    classes: ModelClasses,
    preprocessing: Preprocessing,
    image_root: Path | None = None,
    label_file: Path | None = None,
) -> CentreCrops:
    """Its classes are matched to the model's by name, so they may be a subset."""
    files = open_images(path, image_root, label_file)
    outputs = np.array(classes.match(files.classes, path, "Remove or rename them."))
    paths = [files.root / name for name in files.paths]
    return CentreCrops(paths, outputs[files.labels], preprocessing)


def hold_out(files: LabelledFiles, fraction: float) -> np.ndarray:
    """A mask of the images to validate on: about that share of each class, whatever the seed."""
    shuffled = generator(0, Stream.SPLIT).permutation(len(files))
    by_class = shuffled[np.argsort(files.labels[shuffled], kind="stable")]
    held = np.zeros(len(files), bool)
    held[by_class] = np.diff(np.floor(np.arange(len(files) + 1) * fraction + 0.5)) > 0
    require(
        0 < held.sum() < len(files),
        f"--val-fraction {fraction} of {len(files):,} images leaves one side empty. Change it.",
    )
    return held
