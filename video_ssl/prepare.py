"""Resize videos, and compute their optical flow."""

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
from common.options import require_at_least
from common.script import run_script

from .options import FlowMethod


@dataclass(frozen=True, kw_only=True)
class Options:
    """Write small videos that are quick to seek in, their flow, and the data set's split files.

    The same command continues an interrupted job. Under torchrun the ranks share the videos.
    """

    data: Path
    """UCF101, HMDB51, Kinetics, or any folder of videos."""
    out: Path
    """The folder for videos/, videos_flow/ and splits/."""
    split_files: Path | None = None
    """The folder of the data set's split files, if they are not in the data's."""
    short_side: int = 256
    """The short side of the stored videos and flow, in pixels."""
    flow: Literal[FlowMethod, "none"] = "dis"
    """The flow's method. The paper's tvl1 is far slower, and needs OpenCV's contrib build."""
    segment_seconds: float | None = None
    """Cut each recording into equal parts of about this length."""

    def __post_init__(self) -> None:
        require_at_least(self, 32, "short_side")
        require_at_least(self, 0.1, "segment_seconds")


def prepare(options: Options) -> None:
    from common.distributed import process_group

    from .preparation import Preparation

    method = None if options.flow == "none" else options.flow
    preparation = Preparation(options.out, options.short_side, method, options.segment_seconds)
    # The ranks wait for each other only at the end, perhaps for hours.
    with process_group("cpu", timeout=timedelta(days=2)):
        preparation.run(options.data, options.split_files)


if __name__ == "__main__":
    run_script(lambda: prepare(parse_flags(Options)))
