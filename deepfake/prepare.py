"""Turn videos into tracked face crops."""

import sys
from dataclasses import dataclass
from datetime import timedelta
from importlib.machinery import ModuleSpec
from pathlib import Path

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from common.errors import require
from common.flags import parse_flags
from common.logs import log
from common.options import require_at_least
from common.script import run_script

from .options import Compression


@dataclass(frozen=True, kw_only=True)
class Options:
    """Follow the main face through each video, and write its crops into a folder.

    The same command continues an interrupted job. Under torchrun the ranks share the videos.
    """

    data: Path
    """FaceForensics++, Celeb-DF, DFDC, DeeperForensics, or a folder with real/ and fake/."""
    out: Path
    """The folder for the crops."""
    split: str = "all"
    """The part to prepare: train, val, test or all."""
    split_files: Path | None = None
    """The folder of FaceForensics++'s train.json, val.json and test.json, if not in the data."""
    compression: Compression | None = None
    """FaceForensics++'s compression level. By default c23, or the only one present."""
    methods: tuple[str, ...] = ()
    """Prepare only these methods' fakes. By default all."""
    scale: float = 1.3
    """The side of a crop, in lengths of the face's box."""
    size: int = 380
    """The side of a stored crop, in pixels."""
    every: int = 1
    """Keep one frame of so many."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded from the model hub."""
    min_score: float = 0.7
    """The detector's confidence below which a face is ignored."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "size", "every")
        require(0 < self.scale <= 10, f"--scale is a factor such as 1.3, not {self.scale}.")


def prepare(options: Options) -> None:
    from common.distributed import process_group

    from .manifest import CropSettings
    from .preparation import prepare_videos
    from .selection import Selection
    from .tracking import face_finder

    selection = Selection(
        split=options.split,
        split_files=options.split_files,
        compression=options.compression,
        methods=options.methods,
    )
    settings = CropSettings(options.scale, options.size, options.every, options.min_score)
    # The ranks wait for each other only at the end, perhaps for hours.
    with process_group("cpu", timeout=timedelta(days=2)):
        videos = selection.open_videos(options.data)
        log.info(f"Preparing {videos.describe()}.")
        find_faces = face_finder(options.detector, options.min_score)
        prepare_videos(videos, options.out, settings, find_faces)


if __name__ == "__main__":
    run_script(lambda: prepare(parse_flags(Options)))
