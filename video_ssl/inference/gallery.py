"""Searching videos, or the moments in them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.formats.folders import expand_paths, is_folder
from common.formats.videos import VIDEO_SUFFIXES
from common.inference import Inference
from common.scripts.gallery import names_in, read_gallery, update_gallery
from common.weights import identity_of

from ..formats.selection import find_videos
from ..metrics import nearest
from ..model import VideoNetwork
from .windows import Windows

_CANDIDATES_FOR_A_HIT = 200
"""A moment is in many overlapping windows, of which only the best is a hit."""


def span_of(seconds: Sequence[float]) -> dict[str, float]:
    return {"start": round(float(seconds[0]), 3), "end": round(float(seconds[1]), 3)}


class Gallery:
    def __init__(
        self, path: Path, model: VideoNetwork, windows: Windows, inference: Inference
    ) -> None:
        """A folder of videos, one video, or a copy of a saved gallery."""
        views, root = windows.views, Path()
        backbone, shape = model.backbones[views.modalities[0]], views.shape
        side = shape.side_in_evaluation
        clip = (views.modalities[0], views.frames, shape.stride, shape.crop_size, side)
        identity = identity_of(backbone, settings=repr(clip))
        if path.suffix.lower() == ".npz":
            saved = read_gallery(path, identity, "video")
        else:
            if not is_folder(path):
                expand_paths([path], VIDEO_SUFFIXES)  # which names a wrong path
            source, names = find_videos(path) if is_folder(path) else (path, [path.name])
            root, settings = source if is_folder(path) else path.parent, repr(windows)

            def embed(files: list[str]) -> Iterator:
                return windows.embed(model, files, inference)

            saved = update_gallery(source, names, identity, settings, embed, "video")
        self._root, self._names, self._seconds = root, names_in(saved), saved.get("seconds")
        self._directions = torch.from_numpy(saved["directions"])

    def search(self, queries: Tensor, top: int) -> Iterator[list[dict[str, Any]]]:
        """For each unit query its nearest videos; or moments, no two of which overlap."""
        count = top if self._seconds is None else top * _CANDIDATES_FOR_A_HIT
        for cosines, rows in zip(*nearest(queries, self._directions, count), strict=True):
            hits: list[dict[str, Any]] = []
            for cosine, row in zip(cosines.tolist(), rows.tolist(), strict=True):
                hit = {"file": str(self._root / self._names[row]), "cosine": cosine}
                hit |= {} if self._seconds is None else span_of(self._seconds[row])
                if "start" not in hit or not any(_overlap(hit, each) for each in hits):
                    hits.append(hit)
                if len(hits) == top:
                    break
            yield hits


def _overlap(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return (
        one["file"] == other["file"] and one["start"] < other["end"] and other["start"] < one["end"]
    )
