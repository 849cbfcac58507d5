"""An edit of the augmentation, in a copied folder, changes the run."""

from tests.copies import copy_of
from tests.processes import history, run

INVERT = (
    "augmentation.py",
    "        if reach := ",
    "        pixels = 255 - pixels\n        if reach := ",
)


def test_inverting_the_pixels_in_the_augmentation_changes_the_loss(crops, tmp_path):
    def first_loss(folder, *edits):
        flags = ["--data", crops, "--batch-size", 6, "--steps", 1, "--workers", 0]
        run(copy_of("deepfake", folder, *edits) / "train.py", *flags, "--out", folder / "run")
        return history(folder / "run")[0]["loss"]

    assert first_loss(tmp_path / "edited", INVERT) != first_loss(tmp_path / "unedited")
