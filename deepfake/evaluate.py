"""Score a deepfake detector on face crops."""

import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from common.errors import require
from common.flags import parse_flags
from common.logs import log
from common.options import InferenceOptions, require_at_least
from common.script import run_script

from .options import Compression


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Score a deepfake detector on face crops. Under torchrun the ranks share the work."""

    data: tuple[Path, ...]
    """One or more sets: prepare.py's folders, DeepfakeBench's, folders of crops, or lists."""
    split: str | None = None
    """The part of each set to use: train, val, test (the default, if it has parts) or all."""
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
    csv: Path | None = None
    """Write each video's score to this file."""
    plots: Path | None = None
    """Draw the ROC curves into this folder."""


def evaluate(options: Options) -> None:
    from common.distributed import is_main, process_group
    from common.inference import Inference
    from common.precision import use_channels_last
    from common.results import name_sets, publish

    from . import reports
    from .dataset import EvaluationFrames
    from .model import load_trained
    from .scoring import score
    from .selection import Selection

    require(options.data, "--data needs at least one path.")
    require_at_least(options, 1, "frames_per_video")
    selection = Selection(
        split=options.split,
        usual_split="test",
        split_files=options.split_files,
        compression=options.compression,
        methods=options.methods,
        image_root=options.image_root,
    )
    with process_group(options.device) as device:
        model, cfg, class_names, crops = load_trained(options.checkpoint, options.cfg)
        use_channels_last(model.to(device))
        sets = {}
        for name, path in name_sets(options.data).items():
            videos = selection.open_crops(path)
            log.info(f"Scoring {videos.describe()}.")
            sets[name] = EvaluationFrames(videos, cfg.input_size, options.frames_per_video)
            reports.warn_of_other_crops(crops, sets[name])
        inference = Inference(device, options.batch_size, options.workers, options.skip_unreadable)
        results = {name: score(model, frames, inference) for name, frames in sets.items()}
        if is_main():
            metrics = {n: reports.protocol(sets[n]) | results[n].report(class_names) for n in sets}
            publish(metrics, options.json)
            if options.csv:
                reports.write_scores(results, options.csv)
            if options.plots:
                reports.draw_curves(results, options.plots)


if __name__ == "__main__":
    run_script(lambda: evaluate(parse_flags(Options)))
