"""Score a deepfake detector on face crops."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import csv
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt
from torch import nn

from common.config import parse_flags
from common.distributed import is_main, process_group
from common.errors import require
from common.formats.splits import holds_trained_files
from common.inference import Inference
from common.logs import log
from common.metrics import Metrics
from common.options import PrecisionName, ShareBelowOne, has_list, unless
from common.results import write_csv
from common.script import run_script
from common.scripts.fast import speed_up
from common.scripts.options import InferenceOptions
from common.scripts.outputs import publish
from common.weights import training_marks

from .dataset import EvaluationFrames
from .formats.catalogue import FAKE
from .formats.selection import Selection
from .inference.perturbations import SWEEP
from .inference.plots import draw_curves, draw_sweep
from .inference.tables import summary_table, sweep_table
from .metrics import Scored, score
from .options import Compression
from .verdicts import Grounds
from .weights import fitted_grounds, load_trained, trained_methods


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Score a deepfake detector on face crops. Under torchrun the ranks share the work."""

    OUTPUTS = InferenceOptions.OUTPUTS | {"csv": "file"}

    data: tuple[Path, ...]
    """One or more sets: prepare.py's folders, DeepfakeBench's, folders of crops, or lists."""
    precision: PrecisionName = "fp32"
    """In float32 the figures repeat. auto is as fast as predict.py."""
    split: str | None = None
    """train, val, test (the default, if a set has splits) or all; or one for each set: val,test."""
    split_files: Path | None = None
    """The folder of FaceForensics++'s train.json, val.json and test.json, if not in the data."""
    compression: Compression | None = None
    """FaceForensics++'s compression level. By default c23, or the only one present."""
    methods: tuple[str, ...] = ()
    """Use only these methods' fakes. By default all."""
    real_label: NonNegativeInt | None = None
    """Where labels are numbers: the one that stands for real."""
    image_root: Path | None = None
    """The folder that the paths in a list start from. By default the list's own."""
    frames_per_video: PositiveInt = 20
    """How many evenly spaced frames of each video are scored."""
    frame_stride: PositiveInt | None = None
    """Score frames this far apart from the start instead. The authors' is 5."""
    centre_crop: bool | None = None
    """True cuts each crop's centre out, as the authors do; False resizes. By default as trained."""
    most_suspicious_face: bool = False
    """Score a video by that face, and not by its main one. It needs prepare.py --all-faces."""
    fpr: ShareBelowOne = 0.1
    """Report the share of fakes that is found while at most this share of the real is accused."""
    perturb: bool = False
    """Also score under JPEG, H.264, blur, shrinking and noise: four strengths of each."""
    csv: Path | None = None
    """Write each video's score to this file."""
    plots: Path | None = None
    """Draw the ROC curves, and --perturb's, into this folder."""

    def unused(self) -> dict[str, str]:
        return unless(has_list(*self.data), "a list in --data", "image_root")


_QUANTISERS = {"raw": 0, "c23": 23, "c40": 40}


def evaluate(options: Options) -> None:
    require(options.data, "--data needs at least one path.")
    selection = Selection.of(options, usual_split="test")
    with process_group(options.device) as device:
        model, cfg, class_names, crops = load_trained(options.checkpoint, options.cfg)
        speed_up(model, options.precision, device)
        sets, trained_on, marks = {}, [], training_marks(options.checkpoint)
        centre_crop = cfg.centre_crop if options.centre_crop is None else options.centre_crop
        count, stride = options.frames_per_video, options.frame_stride
        opened = selection.open_sets(options.data)
        for path, (name, videos) in zip(options.data, opened.items(), strict=True):
            require(
                (videos.crops or {}).get("all_faces") or not options.most_suspicious_face,
                f"{path} holds one face of each video. For --most-suspicious-face, run prepare.py "
                "with --all-faces into another folder.",
            )
            log.info(f"Scoring {videos.describe()}.")
            videos.check_cropped_as(crops)
            sets[name] = EvaluationFrames(
                videos, cfg.input_size, count, stride, centre_crop, options.most_suspicious_face
            )
            is_same_part = videos.split in (None, cfg.split or "train") or cfg.split == "all"
            if holds_trained_files(
                path, sets[name].files, marks, cfg.data if is_same_part else None
            ):
                trained_on.append(name)
        inference = Inference.of(options, device)
        grounds = fitted_grounds(options.checkpoint)
        known = grounds.known if grounds else None
        results = {name: score(model, frames, inference, known) for name, frames in sets.items()}
        metrics = {name: protocol(frames) | {"fpr": options.fpr} for name, frames in sets.items()}
        for name, frames in sets.items() if options.perturb else ():
            metrics[name] |= sweep(model, frames, inference, grounds, options.fpr)
        if is_main():
            seen = trained_methods(options.checkpoint)
            learnt = {method.lower() for method in seen or ()}
            for name, scored in results.items():
                metrics[name] |= scored.report(class_names, grounds, options.fpr)
                metrics[name] |= {"threshold": grounds.threshold} if grounds else {}
                named = (method for method in scored.videos.methods if seen and method != FAKE)
                metrics[name] |= {f"{one}_seen": int(one.lower() in learnt) for one in named}
            tables = [summary_table(results, metrics, seen)]
            tables += [sweep_table(name, one) for name, one in metrics.items() if options.perturb]
            publish(metrics, options.json, table="\n\n".join(tables), trained_on=trained_on)
            if options.csv:
                write_scores(results, grounds, options.csv)
            if options.plots:
                draw_curves(results, options.plots)
                if options.perturb:
                    draw_sweep(metrics, options.plots / "robustness.png")
                log.info(f"The pictures are in {options.plots}.")


def sweep(
    model: nn.Module,
    frames: EvaluationFrames,
    inference: Inference,
    grounds: Grounds | None,
    fpr: float,
) -> Metrics:
    """The figures under each perturbation, with its name before theirs."""
    result: Metrics = {}
    for number, perturbation in enumerate(SWEEP, 1):
        log.info(f"Scoring under {perturbation}, {number} of {len(SWEEP)}.")
        scored = score(
            model, frames.perturbed(perturbation), inference, grounds.known if grounds else None
        )
        own = scored.metrics() | scored.further(None, grounds, fpr)
        result |= {f"{perturbation}_{name}": value for name, value in own.items()}
    return result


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


def write_scores(results: Mapping[str, Scored], grounds: Grounds | None, path: Path) -> None:
    """A row for each video."""
    rows = []
    for name, scored in results.items():
        scores, _ = scored.against_real("video")
        verdicts = scored.verdicts(grounds).tolist() if grounds else [""] * len(scores)
        columns = scored.frame_counts.tolist(), scores.tolist(), verdicts
        for entry, *figures in zip(scored.videos.entries, *columns, strict=True):
            texts = [_as_text(each) for each in (name, entry.name, entry.method)]
            rows.append([*texts, int(entry.is_fake), *figures])
    header = ["set", "video", "method", "label", "frames", "score", "verdict"]
    write_csv(path, header, rows, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _as_text(name: str) -> str:
    """Spreadsheets read 007 as 7 and =a as a formula, quoted or not. ./007 is the same path."""
    is_safe = name[:1].isalpha() or name.startswith(("/", "./", "../"))
    return name if is_safe else f"./{name}"


if __name__ == "__main__":
    run_script(lambda: evaluate(parse_flags(Options)))
