"""The damage that a video takes on its way to a detector, for `evaluate.py --perturb`."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import cv2
import numpy as np

from common.errors import require

from ..augmentation import as_bytes, compress


def _h264(pixels: np.ndarray, quantiser: float, rng: np.random.Generator) -> np.ndarray:
    """As a key frame: the scored frames lie too far apart to be predicted from each other."""
    import av

    require(
        "libx264" in av.codecs_available,
        "--perturb needs H.264, and this PyAV has no libx264. Install its wheel: "
        "pip install --force-reinstall --only-binary av av",
    )
    height, width = pixels.shape[:2]
    even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
    encoder: Any = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width, encoder.pix_fmt = *even.shape[:2], "yuv420p"
    encoder.time_base, encoder.thread_count = Fraction(1, 25), 1
    encoder.options = {"x264-params": f"qp={quantiser:.0f}:ipratio=1"}
    packets = [*encoder.encode(av.VideoFrame.from_ndarray(even, "rgb24")), *encoder.encode()]
    decoder: Any = av.CodecContext.create("h264", "r")
    (frame,) = [frame for packet in (*packets, None) for frame in decoder.decode(packet)]
    return frame.to_ndarray(format="rgb24")[:height, :width].copy()


def _jpeg(pixels: np.ndarray, quality: float, rng: np.random.Generator) -> np.ndarray:
    return compress(pixels, int(quality))


def _blur(pixels: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def _shrink(pixels: np.ndarray, factor: float, rng: np.random.Generator) -> np.ndarray:
    sides = pixels.shape[1::-1]
    fewer = [max(1, round(side / factor)) for side in sides]
    return cv2.resize(cv2.resize(pixels, fewer, interpolation=cv2.INTER_AREA), sides)


def _noise(pixels: np.ndarray, deviation: float, rng: np.random.Generator) -> np.ndarray:
    return as_bytes(pixels + deviation * rng.standard_normal(pixels.shape, np.float32))


class Kind(NamedTuple):
    apply: Callable[[np.ndarray, float, np.random.Generator], np.ndarray]
    unit: str
    strengths: tuple[float, ...]
    """From mild to strong."""


KINDS = {
    "jpeg": Kind(_jpeg, "quality", (70, 50, 30, 10)),
    "h264": Kind(_h264, "quantiser", (23, 30, 35, 40)),
    "blur": Kind(_blur, "sigma in pixels", (1, 2, 3, 5)),
    "shrink": Kind(_shrink, "factor", (2, 3, 4, 8)),
    "noise": Kind(_noise, "deviation of 255", (3, 6, 12, 24)),
}


@dataclass(frozen=True)
class Perturbation:
    kind: str
    strength: float

    def __str__(self) -> str:
        return f"{self.kind}_{self.strength:g}"

    def __call__(self, pixels: np.ndarray, seed: int) -> np.ndarray:
        """RGB pixels of a crop as it is stored, before it is resized for the network."""
        return KINDS[self.kind].apply(pixels, self.strength, np.random.default_rng(seed))


SWEEP = [Perturbation(name, each) for name, kind in KINDS.items() for each in kind.strengths]
