"""Opening the training and validation sets, and making training samples."""

import cv2
import numpy as np

from common.data import Draw, require_every_class
from common.errors import require
from common.formats.folders import hiding
from common.formats.lists import fingerprint
from common.formats.splits import files_to_leave_out
from common.logs import log
from common.migrations import are_composed

from . import augmentation
from .formats.ijb import TemplateSet
from .formats.insightface import RecordFaces
from .formats.pairs import EvaluationSet, PairSet, open_evaluation_sets, pairs_from_people
from .formats.people import People, open_people
from .options import Config


class TrainingFaces:
    """Samples of uint8 pixels (112, 112, 3) and a label."""

    def __init__(self, people: People, shift: float, lighting: float, degrade: float) -> None:
        self.people, self.shift, self.lighting, self.degrade = people, shift, lighting, degrade
        self.fingerprint = fingerprint(people.labels)

    def __len__(self) -> int:
        return len(self.people.labels)

    def load(self, draw: Draw) -> tuple[np.ndarray, int]:
        pixels = self.people.faces[draw.sample]
        if draw.rng.random() < 0.5:
            pixels = cv2.flip(pixels, 1)
        if self.shift:
            right, down, zoom, angle = draw.rng.uniform(-self.shift, self.shift, 4)
            pixels = augmentation.move(pixels, right, down, zoom, angle)
        if self.lighting:
            contrast, brightness = draw.rng.uniform(-self.lighting, self.lighting, 2)
            pixels = augmentation.relight(pixels, contrast, brightness)
        if self.degrade:
            pixels = augmentation.degrade(pixels, self.degrade, draw.rng)
        return pixels, int(self.people.labels[draw.sample])


def open_data(cfg: Config, resumed: str | None) -> tuple[People, dict[str, EvaluationSet]]:
    """`resumed` are the people of the checkpoint that the run continues from."""
    assert cfg.data is not None
    with hiding(cfg.kept_apart):
        people = open_people(cfg.data, cfg.image_root, are_composed([resumed or ""]))
    people.faces.check_aligned()
    require(len(people.names) >= 2, f"{cfg.data} holds one person. Training needs two or more.")
    validation_sets = open_evaluation_sets(cfg.val_data, allow_missing=cfg.skip_unreadable)
    of_pairs = [each.faces for each in validation_sets.values() if isinstance(each, PairSet)]
    validated = (file for faces in of_pairs for file in faces.files())
    if cfg.kept_apart and (shared := files_to_leave_out(people.faces.files(), validated)):
        people = people.without(shared)
    if not isinstance(people.faces, RecordFaces):  # which is there whole or not at all
        require_every_class(people.names, people.labels, people.faces.__getitem__)
    if cfg.val_fraction:
        people, unseen = people.split(cfg.val_fraction)
        validation_sets["unseen"] = pairs_from_people(unseen, f"--val-fraction {cfg.val_fraction}")
        log.info(f"{len(unseen.names):,} people are kept back for validation.")
    only_ijb = {type(each) for each in validation_sets.values()} == {TemplateSet}
    require(
        not (only_ijb and cfg.best_metric.endswith("accuracy")),
        "IJB has no accuracy to pick best.pt by. Pass --best-metric tar_at_far_1e-4.",
    )
    if validation_sets and "tar_at_far_" in cfg.best_metric:
        needed = round(1 / float(cfg.best_metric.rpartition("_")[2]))
        require(
            any((~each.same).sum() >= needed for each in validation_sets.values()),
            f"--best-metric {cfg.best_metric} needs {needed:,} pairs of different people, and no "
            "validation set has as many. Choose a higher rate, or auc.",
        )
    log.info(f"Training on {len(people.labels):,} images of {len(people.names):,} people.")
    return people, validation_sets
