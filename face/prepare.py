"""Turn raw photos into aligned crops, and pack them."""

import sys
from dataclasses import dataclass
from datetime import timedelta
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Literal

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from common.flags import parse_flags
from common.script import run_script


@dataclass(frozen=True, kw_only=True)
class Options:
    """Find, align and crop the main face of each photo.

    The same command continues an interrupted job. Under torchrun the ranks share the photos.
    """

    data: Path
    """A folder of photos, with a subfolder for each person, or a list of `path label` lines."""
    out: Path
    """The folder for the 112 × 112 crops."""
    pack: bool = False
    """Also pack the crops into OUT/train.rec, which is quicker on a network file system."""
    align: Literal["auto", "always", "never"] = "always"
    """Whether to find and align the face. auto does, unless the image is 112 × 112."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded from the model hub."""
    min_score: float = 0.7
    """The detector's confidence below which a face is ignored."""
    image_root: Path | None = None
    """The folder that the paths in a list start from. By default the list's own."""


def prepare(options: Options) -> None:
    from common.distributed import is_main, process_group
    from common.images import IMAGE_SUFFIXES
    from common.prepared import claim_folder

    from .photos import Photos
    from .preparation import copy_pair_lists, find_photos, pack, write_crops

    # The ranks wait for each other only at the end, perhaps for hours.
    with process_group("cpu", timeout=timedelta(days=2)):
        files, crops = find_photos(options.data, options.image_root)
        claim_folder(options.out, options.data, {"align": options.align}, (*IMAGE_SUFFIXES, ".rec"))
        photos = Photos(files, options.align, options.detector, options.min_score)
        write_crops(photos, crops, options.out)
        if is_main():
            copy_pair_lists(options.data, options.out)
            # Training prefers train.rec, so one that exists must not fall behind the folders.
            if options.pack or (options.out / "train.rec").exists():
                pack(options.out)


if __name__ == "__main__":
    run_script(lambda: prepare(parse_flags(Options)))
