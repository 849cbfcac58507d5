"""An edit of the augmentation or the data set, in a copied folder, changes the run."""

import pytest

from tests.copies import copy_of
from tests.processes import history, run

INVERSIONS = {
    "Augmentation.__call__": (
        "augmentation.py",
        "return Crop(pixels,",
        "return Crop(255 - pixels,",
    ),
    "TrainingCrops.load": (
        "dataset.py",
        "        return sample, self.augment(StoredImage(self.files.path(sample)), draw.rng)",
        "        crop = self.augment(StoredImage(self.files.path(sample)), draw.rng)\n"
        "        return sample, crop._replace(pixels=255 - crop.pixels)",
    ),
    "recolor": ("augmentation.py", "blend(pixels.float(),", "blend(255 - pixels.float(),"),
}


def first_loss(quarters, folder, *edits):
    flags = ["--data", quarters / "train", "--label-maps", quarters / "maps", "--batch-size", 8]
    flags += ["--steps", 1, "--workers", 0, "--out", folder / "run"]
    run(copy_of("relabel", folder, *edits) / "train.py", *flags)
    return history(folder / "run")[0]["loss"]


@pytest.fixture(scope="module")
def unedited(quarters, tmp_path_factory):
    return first_loss(quarters, tmp_path_factory.mktemp("unedited"))


@pytest.mark.parametrize("place", INVERSIONS)
def test_inverting_the_pixels_changes_the_loss(place, unedited, quarters, tmp_path):
    assert first_loss(quarters, tmp_path, INVERSIONS[place]) != unedited
