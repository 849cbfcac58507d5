"""Score a deepfake detector on face crops."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from dataclasses import dataclass
from pathlib import Path

from common.config import answer_help, parse_flags
from common.errors import require
from common.logs import log
from common.options import has_list, require_at_least, unless
from common.script import run_script
from common.scripts.options import InferenceOptions
from common.scripts.outputs import Output, written_through

from .options import Compression


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Score a deepfake detector on face crops. Under torchrun the ranks share the work."""

    OUTPUTS = InferenceOptions.OUTPUTS | {"csv": Output((".csv",), b'"set","video"')}

    data: tuple[Path, ...]
    """One or more sets: prepare.py's folders, DeepfakeBench's, folders of crops, or lists."""
    split: str | None = None
    """train, val, test (the default, if a set has splits) or all; or one for each set: val,test."""
    split_files: Path | None = None
    """The folder of FaceForensics++'s train.json, val.json and test.json, if not in the data."""
    compression: Compression | None = None
    """FaceForensics++'s compression level. By default c23, or the only one present."""
    methods: tuple[str, ...] = ()
    """Use only these methods' fakes. By default all."""
    image_root: Path | None = None
    """The folder that the paths in a list start from. By default the list's own."""
    frames_per_video: int = 20
    """How many evenly spaced frames of each video are scored."""
    frame_stride: int | None = None
    """Score frames this far apart from the start instead. The authors' is 5."""
    centre_crop: bool | None = None
    """True cuts each crop's centre out, as the authors do; False resizes. By default as trained."""
    most_suspicious_face: bool = False
    """Score a video by that face, and not by its main one. It needs prepare.py --all-faces."""
    csv: Path | None = None
    """Write each video's score to this file."""
    plots: Path | None = None
    """Draw the ROC curves into this folder."""

    def unused(self) -> dict[str, str]:
        return unless(has_list(*self.data), "a list in --data", "image_root")


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

import csv
from collections.abc import Mapping
from typing import Any

from common.distributed import is_main, process_group
from common.files import write_csv
from common.formats.splits import warn_if_trained_on
from common.inference import Inference
from common.precision import use_channels_last
from common.results import Metrics
from common.scripts.outputs import format_columns, publish
from common.scripts.plots import draw_roc

from .dataset import EvaluationFrames
from .formats.catalogue import FAKE
from .formats.selection import Selection
from .metrics import Scored, score
from .weights import load_trained, trained_methods

_QUANTISERS = {"raw": 0, "c23": 23, "c40": 40}


def evaluate(options: Options) -> None:
    require(options.data, "--data needs at least one path.")
    require_at_least(options, 1, "frames_per_video", "frame_stride")
    selection = Selection.of(options, usual_split="test")
    with process_group(options.device) as device:
        model, cfg, class_names, crops = load_trained(options.checkpoint, options.cfg)
        use_channels_last(model.to(device))
        sets = {}
        centre_crop = cfg.centre_crop if options.centre_crop is None else options.centre_crop
        sampling = (cfg.input_size, options.frames_per_video, options.frame_stride, centre_crop)
        opened = selection.open_sets(options.data)
        for path, (name, videos) in zip(options.data, opened.items(), strict=True):
            require(
                (videos.crops or {}).get("all_faces") or not options.most_suspicious_face,
                f"{path} holds one face of each video. For --most-suspicious-face, run prepare.py "
                "with --all-faces into another folder.",
            )
            log.info(f"Scoring {videos.describe()}.")
            if videos.split in (None, cfg.split or "train") or cfg.split == "all":
                warn_if_trained_on(path, cfg.data)
            sets[name] = EvaluationFrames(videos, *sampling, options.most_suspicious_face)
            warn_of_other_crops(crops, sets[name])
        inference = Inference.of(options, device)
        results = {name: score(model, frames, inference) for name, frames in sets.items()}
        if is_main():
            metrics = {n: protocol(sets[n]) | results[n].report(class_names) for n in sets}
            seen = trained_methods(options.checkpoint)
            known = {method.lower() for method in seen or ()}
            for name, scored in results.items() if seen else ():
                named = (method for method in scored.videos.methods if method != FAKE)
                metrics[name] |= {f"{one}_seen": int(one.lower() in known) for one in named}
            publish(metrics, options.json, table=_short_table(results, metrics, seen))
            if options.csv:
                with written_through(options.csv) as target:
                    write_scores(results, target)
            if options.plots:
                draw_curves(results, options.plots)


def _short_table(
    results: Mapping[str, Scored], metrics: Mapping[str, Metrics], seen: list[str] | None
) -> str:
    shown = ("video_auc", "video_ap", "video_accuracy", "frame_auc")
    rows = [["", "videos", *shown, "95% of video_auc"]]
    for name, scored in results.items():
        figures, methods = metrics[name], scored.videos.methods
        for method in ["", *(methods if len(methods) > 1 else ())]:
            prefix = f"{method}_" if method else ""
            unseen = " (unseen)" * (figures.get(f"{prefix}seen") == 0)
            label = f"  {method}{unseen}" if method else name
            count = len(scored.against_real("video", method)[0])
            values = (f"{figures[prefix + key]:.4f}" for key in shown)
            low, high = (figures[f"{prefix}video_auc_{end}"] for end in ("low", "high"))
            rows.append([label, f"{count:,}", *values, f"{low:.3f} to {high:.3f}"])
    origin = (
        f"Trained on: {', '.join(seen)}." if seen else "The file does not name its training fakes."
    )
    return f"{format_columns(rows)}\n{origin} --json has all figures."


def protocol(frames: EvaluationFrames) -> Metrics:
    """The settings that most often explain why a figure cannot be reproduced, where known."""
    crops = frames.videos.crops or {}
    facts: Metrics = {"frames_per_video": frames.frames_per_video, "image_size": frames.size}
    facts |= {f"crop_{name}": crops[name] for name in ("scale", "size", "every") if crops}
    facts |= {"crop_frames": crops["frames"]} if "frames" in crops else {}
    facts |= {"frame_stride": frames.stride} if frames.stride else {}
    facts |= {"centre_crop": int(frames.centre_crop), "most_suspicious_face": int(frames.all_faces)}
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
    rows = []
    for name, scored in results.items():
        scores, _ = scored.against_real("video")
        columns = (scored.videos.entries, scored.frame_counts.tolist(), scores.tolist())
        for entry, frames, probability in zip(*columns, strict=True):
            texts = [_as_text(each) for each in (name, entry.name, entry.method)]
            rows.append([*texts, int(entry.is_fake), frames, probability])
    header = ["set", "video", "method", "label", "frames", "score"]
    write_csv(path, header, rows, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _as_text(name: str) -> str:
    """Spreadsheets read 007 as 7 and =a as a formula, quoted or not. ./007 is the same path."""
    is_safe = name[:1].isalpha() or name.startswith(("/", "./", "../"))
    return name if is_safe else f"./{name}"


def draw_curves(results: Mapping[str, Scored], folder: Path) -> None:
    """Write `roc.png` for videos, `frame_roc.png`, and each set's methods in `SET_methods.png`."""
    labels = ("real called fake", "fakes found")
    for level, file in (("video", "roc.png"), ("frame", "frame_roc.png")):
        curves = {name: one.roc(level) for name, one in results.items()}
        draw_roc(curves, folder / file, labels, linear=True)
    for name, scored in results.items():
        if len(scored.videos.methods) > 1:
            curves = {method: scored.roc("video", method) for method in scored.videos.methods}
            draw_roc(curves, folder / f"{name}_methods.png", labels, linear=True)
    log.info(f"The pictures are in {folder}.")


if __name__ == "__main__":
    run_script(lambda: evaluate(parse_flags(Options)))
