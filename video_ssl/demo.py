"""The demo's data: patterns in six kinds of motion. Run it to print where they are."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import torch

from common.cluster import cores_per_rank
from common.config import print_demo_folder
from common.files import cached_folder
from common.script import run_script
from common.workers import load_in_workers

from .formats.prepared import PreparedFolder

SIDE, FRAMES = 32, 16
VIDEOS = {"train": 32, "val": 12, "test": 20}
"""Of each kind."""
MOTIONS = ("rising", "falling", "sliding", "nearing", "receding", "spinning")
"""A mirror leaves each what it is."""


def demo_data() -> dict[str, object]:
    """The options that point at the demo's data, which is written on first use."""
    return {"data": demo_folder(), "val_data": (demo_folder(),)}


def demo_folder() -> Path:
    # The cache is never checked again: give changed drawings a new name.
    return cached_folder("video_ssl-v1", lambda folder: write_videos(folder, VIDEOS))


def write_videos(folder: Path, counts: dict[str, int]) -> None:
    """What prepare.py makes of `PART/CLASS/*.mp4`."""
    rng, prepared = np.random.default_rng(0), PreparedFolder(folder, SIDE, "dis")
    prepared.claim(folder / "none")
    videos = (
        (f"{part}/{motion}/{motion}_{number:02d}", list(draw_video(motion, rng)))
        for part, count in counts.items()
        for motion in MOTIONS
        for number in range(count)
    )

    def write(video: tuple[str, list[np.ndarray]]) -> None:
        prepared.add_flow(prepared.add_video(*video, 12))

    # Encoding and flow take most of the demo's start.
    list(load_in_workers(write, videos, torch.device("cpu"), min(4, cores_per_rank())))


def draw_video(motion: str, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Light discs on a dark ground, in colours that say nothing about their motion."""
    speed, sense = rng.uniform(0.8, 1.2), rng.choice([-1, 1])
    across, down, growth, turn = speed * np.array(
        {
            "rising": (0, -1, 0, 0),
            "falling": (0, 1, 0, 0),
            "sliding": (sense, 0, 0, 0),
            "nearing": (0, 0, 0.07, 0),
            "receding": (0, 0, -0.07, 0),
            "spinning": (0, 0, 0, 6 * sense),
        }[motion]
    )
    scene, centre = _draw_scene(rng), 2 * SIDE
    for time in np.arange(FRAMES) - (FRAMES - 1) / 2:
        view = cv2.getRotationMatrix2D((centre, centre), turn * time, np.exp(growth * time))
        view[:, 2] += SIDE - centre + 2 * time * np.array([across, down])
        yield cv2.resize(cv2.warpAffine(scene, view, (2 * SIDE, 2 * SIDE)), (SIDE, SIDE))


def _draw_scene(rng: np.random.Generator) -> np.ndarray:
    scene = np.full((4 * SIDE, 4 * SIDE, 3), rng.integers(100, size=3), np.uint8)
    color = rng.integers(150, 256, size=3).tolist()
    for x, y, radius in rng.integers((0, 0, 3), (4 * SIDE, 4 * SIDE, 7), (70, 3)).tolist():
        cv2.circle(scene, (x, y), radius, color, cv2.FILLED, cv2.LINE_AA)
    return scene


if __name__ == "__main__":
    run_script(lambda: print_demo_folder(demo_folder))
