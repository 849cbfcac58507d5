"""How well are real actions found with no training? Fights on surveillance cameras.

Time: 15 minutes.
Data: a clone of https://github.com/seymanurakti/fight-detection-surv-dataset, at ff83b7c

Each clip is looked up among those of other source videos. X-CLIP is compared if transformers is
installed.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import importlib.util
import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.cluster import cores_per_rank
from common.colors import Normalize
from common.config import parse_flags
from common.encoders import EXAMPLE
from common.errors import require
from common.formats.text import read_text
from common.formats.videos import Video
from common.script import run_script
from video_ssl.metrics import nearest
from video_ssl.predict import load_predictor
from video_ssl.views import View

from .scripts import print_table, run

_XCLIP, _WORDS, _RESAMPLES = "microsoft/xclip-base-patch32", "people fighting", 2000


@dataclass(frozen=True, kw_only=True)
class Options:
    """Search the fights by clip and by words, beside raw pixels and raw differences."""

    data: Path
    """The clone, which holds videos.txt."""
    out: Path = Path("runs/video_ssl_fights")
    """The folder for the features and the results. The same command continues it."""


def sources_of(files: list[Path], listing: Path) -> list[str]:
    """The address above a clip's name. Those that are not listed count as one source."""
    known, address = {}, ""
    for line in read_text(listing).splitlines():
        if found := re.match(r"http.*(?:v=|be/)([\w-]+)", line):
            address = found[1]
        known[line.partition(":")[0]] = address
    return [known.get(file.stem, "") for file in files]


def spaced(file: Path, count: int, side: int) -> np.ndarray:
    video = Video(file, side)
    return video.read((2 * np.arange(count) + 1) * len(video) // (2 * count))


def raw(file: Path, differences: bool) -> Tensor:
    frames = (cv2.cvtColor(frame.pixels, cv2.COLOR_RGB2GRAY) for frame in Video(file, 32).frames())
    grey = torch.tensor(np.stack([cv2.resize(frame, (32, 32)) for frame in frames])).float()
    grey = grey.diff(dim=0) if differences else grey - grey.mean()
    return grey[np.linspace(0, len(grey) - 1, 12).round().astype(int).tolist()].flatten()


def load_xclip() -> Callable[[Path], Tensor]:
    from transformers import XCLIPModel

    model = XCLIPModel.from_pretrained(_XCLIP, use_kernels=False).eval()
    normalize = Normalize(*View.statistics)

    @torch.no_grad()
    def embed(file: Path) -> Tensor:
        frames = spaced(file, 8, 224)
        top, left = ((side - 224) // 2 for side in frames.shape[1:3])
        pixels = normalize(torch.from_numpy(frames[:, top : top + 224, left : left + 224]))
        return model.mit(model.visual_projection(model.vision_model(pixels)[1])[None])[1][0]

    return embed


def embed_all(name: str, files: list[Path], out: Path) -> Tensor:
    if name in ("clip", EXAMPLE):
        flags = ["--checkpoint", name, "--json", (result := out / "features.json"), *files]
        run("video_ssl/predict.py", *flags, threads=cores_per_rank())
        rows = {row["file"]: row["features"] for row in json.loads(result.read_bytes())}
        return torch.tensor([rows[str(file)] for file in files])
    embed = load_xclip() if name == _XCLIP else lambda file: raw(file, "differences" in name)
    return F.normalize(torch.stack([embed(file) for file in files]))


def interval(values: np.ndarray, sources: list[str], of: str) -> dict[str, float]:
    """The mean, and its middle 95% when the sources are drawn again."""
    _, numbers = np.unique(sources, return_inverse=True)
    sums, counts = np.bincount(numbers, values), np.bincount(numbers)
    drawn = np.random.default_rng(0).integers(len(sums), size=(_RESAMPLES, len(sums)))
    low, high = np.quantile(sums[drawn].sum(1) / counts[drawn].sum(1), (0.025, 0.975))
    return {of: values.mean(), f"{of}, from": low, f"{of}, to": high}


def main(options: Options) -> None:
    listing, files = options.data / "videos.txt", sorted(options.data.glob("*/*.mp4"))
    require(listing.is_file() and files, f"{options.data} is not that clone. See --help.")
    options.out.mkdir(parents=True, exist_ok=True)
    sources, fights = (
        sources_of(files, listing),
        np.array([f.parent.name == "fight" for f in files]),
    )
    names = ["clip", "raw pixels", "raw differences", EXAMPLE]
    features, hits, table = {}, {}, {}
    for name in names + [_XCLIP] * bool(importlib.util.find_spec("transformers")):
        if not (saved := options.out / f"{Path(name).name}.pt").exists():
            start = time.perf_counter()
            torch.save((embed_all(name, files, options.out), time.perf_counter() - start), saved)
        features[name], seconds = torch.load(saved)
        found = nearest(features[name], features[name], 1, (sources, sources))[1][:, 0]
        hits[name] = (fights[found.numpy()] == fights).astype(float)
        lead = interval(hits[name] - hits["clip"], sources, "lead over CLIP")
        table[name] = [interval(hits[name], sources, "recall at 1") | lead | {"seconds": seconds}]
    print_table("features", table, options.out / "result.json")
    embed_text = load_predictor("clip").trained.embed_text
    assert embed_text
    order = (features["clip"] @ embed_text(_WORDS)[0]).argsort(descending=True)
    print(f"\nOf the first 50 hits for {_WORDS!r}, {fights[order[:50].numpy()].sum()} are fights.")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
