"""What evaluate.py writes beside its metrics: how the data was made, the scores, and curves."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.files import write_text
from common.logs import log
from common.results import Metrics
from common.roc import draw_roc

from .dataset import EvaluationFrames
from .scoring import Scored

_QUANTISERS = {"raw": 0, "c23": 23, "c40": 40}


def protocol(frames: EvaluationFrames) -> Metrics:
    """The settings that most often explain why a figure cannot be reproduced, where known."""
    crops = frames.videos.crops or {}
    facts: Metrics = {"frames_per_video": frames.frames_per_video, "image_size": frames.size}
    facts |= {f"crop_{name}": crops[name] for name in ("scale", "size", "every") if crops}
    if frames.videos.compression in _QUANTISERS:
        facts["compression"] = _QUANTISERS[frames.videos.compression]
    return facts


def warn_of_other_crops(trained: Mapping[str, Any] | None, frames: EvaluationFrames) -> None:
    def describe(crops: Mapping[str, Any] | None) -> str:
        if crops is None:
            return "crops that prepare.py did not make"
        return f"crops of --scale {crops['scale']} and --size {crops['size']}"

    if (before := describe(trained)) != (now := describe(frames.videos.crops)):
        log.warning(
            f"The model was trained on {before}, and {frames.videos.root} holds {now}. "
            "Another cropping changes the figures."
        )


def write_scores(results: Mapping[str, Scored], path: Path) -> None:
    """A row for each video."""
    text = io.StringIO()
    rows = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    rows.writerow(["set", "video", "method", "label", "frames", "score"])
    for name, scored in results.items():
        scores, _ = scored.against_real("video")
        columns = (scored.videos.entries, scored.frame_counts.tolist(), scores.tolist())
        for entry, frames, score in zip(*columns, strict=True):
            texts = [_as_text(each) for each in (name, entry.name, entry.method)]
            rows.writerow([*texts, int(entry.is_fake), frames, score])
    write_text(path, text.getvalue())


def _as_text(name: str) -> str:
    """Spreadsheets read 007 as 7 and =a as a formula, quoted or not. ./007 is the same path."""
    is_safe = name[:1].isalpha() or name.startswith(("/", "./", "../"))
    return name if is_safe else f"./{name}"


def draw_curves(results: Mapping[str, Scored], folder: Path) -> None:
    """Write `roc.png` for videos, `frame_roc.png`, and each set's methods in `SET_methods.png`."""
    labels = ("real called fake", "fakes found")
    for level, file in (("video", "roc.png"), ("frame", "frame_roc.png")):
        draw_roc({name: one.roc(level) for name, one in results.items()}, folder / file, labels)
    for name, scored in results.items():
        if len(scored.videos.methods) > 1:
            curves = {method: scored.roc("video", method) for method in scored.videos.methods}
            draw_roc(curves, folder / f"{name}_methods.png", labels)
    log.info(f"The pictures are in {folder}.")
