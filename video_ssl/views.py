"""What a backbone sees of a video. For a view of your own, add a class like these to VIEWS."""

from typing import NamedTuple, Protocol

import cv2
import numpy as np

from common.errors import require, suggest


class Clip(NamedTuple):
    numbers: np.ndarray
    """The frames, in the video's order."""
    short_side: int
    """The frames are scaled to this, and then cropped."""
    place: tuple[float, float] = (0.5, 0.5)
    """From 0 to 1: where the crop lies between top and bottom, and between left and right."""
    flipped: bool = False
    backwards: bool = False


class Source(Protocol):
    """A video, whose frames or flow come as uint8 (T, H, W, C)."""

    def frames(self, numbers: np.ndarray) -> np.ndarray: ...

    def flow(self, numbers: np.ndarray) -> np.ndarray: ...


class View:
    """The frames as they are. A clip is cropped, mirrored and reversed as pictures are."""

    statistics: tuple[tuple[float, ...], ...] = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    """The mean and the deviation of each of its channels, for values from 0 to 1."""

    def numbers(self, clip: Clip) -> np.ndarray:
        """The frames that a clip needs, in the video's order."""
        return clip.numbers

    def read(self, recording: Source, numbers: np.ndarray) -> np.ndarray:
        """uint8 (T, H, W, C)."""
        return recording.frames(numbers)

    def finish(self, pixels: np.ndarray, clip: Clip, zoom: float) -> np.ndarray:
        """From the cut pictures to uint8 (T, S, S, channels). Here values may follow the cut."""
        return pixels


class Flow(View):
    statistics = ((0.5, 0.5), (0.226, 0.226))  # no motion is 0

    def numbers(self, clip: Clip) -> np.ndarray:
        """Played backwards, a frame moves against the flow that led to it."""
        return np.maximum(clip.numbers - clip.backwards, 0)

    def read(self, recording: Source, numbers: np.ndarray) -> np.ndarray:
        return recording.flow(numbers)

    def finish(self, pixels: np.ndarray, clip: Clip, zoom: float) -> np.ndarray:
        """Give x and y, the first two channels, the motion that the altered clip shows."""
        factors = zoom * np.array([-1 if clip.flipped else 1, 1]) * (-1 if clip.backwards else 1)
        scaling = np.eye(2, pixels.shape[3]) * factors[:, None]
        matrix = np.column_stack([scaling, 127.5 * (1 - factors)])
        turned = cv2.transform(pixels.reshape(-1, *pixels.shape[2:]), matrix)
        return turned.reshape(*pixels.shape[:3], 2)


class Difference(View):
    """From each frame of the cut clip to its next, so a flip or a reversal needs nothing more."""

    statistics = ((128 / 255,) * 3, (0.05,) * 3)  # no change is 0

    def finish(self, pixels: np.ndarray, clip: Clip, zoom: float) -> np.ndarray:
        rows = pixels.reshape(len(pixels), -1)
        changes = cv2.addWeighted(rows[1:], 1, rows[:-1], -1, 128)  # it saturates
        loops = np.diff(clip.numbers) < 0  # a short video starts again, and that is no motion
        changes[loops[:: -1 if clip.backwards else 1]] = 128
        return np.concatenate([changes, changes[-1:]]).reshape(pixels.shape)


VIEWS: dict[str, View] = {"rgb": View(), "flow": Flow(), "difference": Difference()}


def view_called(name: str) -> View:
    require(
        name in VIEWS,
        f"There is no view {name}.{suggest(name, VIEWS)} Choose from {', '.join(VIEWS)}.",
    )
    return VIEWS[name]
