"""An edit of the augmentation, in a copied folder, changes the run."""

import pytest

from tests.copies import copy_of, readme_edits
from tests.processes import history, run

from .conftest import SMALL

INVERT = (
    "augmentation.py",
    "        return pixels.view(clips.shape)",
    "        return 255 - pixels.view(clips.shape)",
)


def first_loss(folder, edits, *flags):
    mine = copy_of("video_ssl", folder, *edits)
    run(mine / "train.py", *SMALL, *flags, "--steps", 1, "--workers", 0, "--out", folder / "run")
    return history(folder / "run")[0]["loss"]


@pytest.mark.parametrize(
    "flags",
    [
        [],
        pytest.param(["--color-jitter", 0, "--grey", 0, "--blur", 0], marks=pytest.mark.guard),
    ],
)
def test_inverting_the_pixels_in_recolor_changes_the_loss(flags, videos, tmp_path):
    flags = [*flags, "--data", videos]
    assert first_loss(tmp_path / "a", [INVERT], *flags) != first_loss(tmp_path / "b", [], *flags)


@pytest.mark.guard
def test_the_readmes_own_color_change_is_applied(videos, tmp_path):
    edits = readme_edits("video_ssl")[2]
    never_shown = ("augmentation.py", "255 - clips)", "clips)")  # with the same draws
    applied = first_loss(tmp_path / "a", edits, "--data", videos)
    assert applied != first_loss(tmp_path / "b", [*edits, never_shown], "--data", videos)
