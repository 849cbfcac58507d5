"""What a release offered and nothing here uses any more. `__init__.py` keeps it importable."""

import shutil
from pathlib import Path

from common.preparing import Preparing

from . import prepare
from .alignment import Photos


def write_crops(photos: Photos, crops: list[str], out: Path) -> None:
    """Write the crops that `out` still lacks, and list the photos that gave none."""
    with Preparing(out, out) as preparing:
        prepare.update_crops(preparing, photos, crops, removes=False)


def copy_pair_lists(data: Path, out: Path) -> None:
    for listed in data.glob("[pP]airs*.txt") if data.is_dir() else []:
        shutil.copyfile(listed, out / listed.name)
