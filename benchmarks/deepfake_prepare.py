"""What preparing a video of faces costs: every frame searched at every size, as now, and 32 frames.

The sample plays a real clip forwards and backwards for 500 frames, at a data set's size.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import itertools
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import cv2

from common.config import parse_flags
from common.formats.videos import Video, write_video
from common.script import run_script
from deepfake import prepare
from deepfake.formats.selection import Selection
from deepfake.inference.tracking import face_finder


@dataclass(frozen=True, kw_only=True)
class Options:
    """Time prepare.py's work on one core, without its start."""

    video: Path
    """A clip of a face."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded."""
    size: tuple[int, int] = (1280, 720)
    """The sample's width and height."""


def main(options: Options) -> None:
    cv2.setNumThreads(1)
    clip = [cv2.resize(frame.pixels, options.size) for frame in Video(options.video).frames()]
    finder = face_finder(options.detector, 0.7)
    cases = {
        "every frame at every size": (None, lambda pixels: finder(pixels)),
        "the default": (None, finder),
        "--frames 32": (32, finder),
    }
    with tempfile.TemporaryDirectory() as scratch:
        frames = itertools.islice(itertools.cycle(clip + clip[::-1]), 500)
        write_video(Path(scratch, "in/real/a.mp4"), frames, options={"crf": "23"})
        videos, first = Selection().scan_videos(data := Path(scratch, "in")), None
        for name, (count, find_faces) in cases.items():
            start = time.process_time()
            flags = prepare.Options(data=data, out=(out := Path(scratch, name)), frames=count)
            prepare.prepare_videos(flags, videos, ["real/a"], find_faces)
            first = first or time.process_time() - start
            seconds, crops = time.process_time() - start, list(out.rglob("*.jpg"))
            megabytes = sum(crop.stat().st_size for crop in crops) / 1e6
            print(
                f"{name}: {seconds:.1f} s, {first / seconds:.1f} times as fast; "
                f"{len(crops)} crops, {megabytes:.1f} MB"
            )


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
