"""Score video features by retrieval, clustering and a linear probe."""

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
from common.options import InferenceOptions, require_at_least
from common.script import run_script

from .options import Modality, Split


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Score a pretrained or fine-tuned model. Under torchrun the ranks share the videos."""

    data: tuple[Path, ...]
    """One or more sets of videos: folders or lists."""
    split: Split | None = None
    """The part of each set to score. By default test, or else val, if it has parts."""
    gallery: Path | None = None
    """The videos to search, and to fit the probe on. By default each set's train part."""
    fold: int = 1
    """Which of UCF101's or HMDB51's three splits."""
    split_files: Path | None = None
    """The folder of the data set's split files, if they are not in the data's."""
    video_root: Path | None = None
    """The folder of a list's videos. By default the list's own, or the one above."""
    modality: Modality | None = None
    """Score only this backbone. By default both, if the videos have stored flow."""
    clips: int = 10
    """Evenly spaced clips of each video."""
    crops: int | None = None
    """Crops of each clip. By default 3 where videos are classified, and else 1."""
    probe: bool = False
    """Also fit a linear classifier to the gallery's features."""
    probe_penalty: float = 1.0
    """The weight of the probe's L2 penalty: 1 / C in scikit-learn."""
    plots: Path | None = None
    """Draw the recalls, and some videos beside their nearest, into this folder."""
    batch_size: int = 2
    """Videos in one pass, on each rank."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.data, "--data needs at least one path.")
        require_at_least(self, 0, "probe_penalty")
        require_at_least(self, 1, "crops", "fold")
        require_at_least(self, 2, "clips")


def evaluate(options: Options) -> None:
    from common.distributed import is_main, process_group
    from common.inference import Inference
    from common.precision import use_channels_last
    from common.results import name_sets, publish

    from .evaluation import Evaluator
    from .model import choose_modality, load_trained
    from .plots import draw_neighbours, draw_recalls
    from .selection import Selection

    selection = Selection(
        options.fold, options.split_files, options.video_root, options.skip_unreadable
    )
    with process_group(options.device) as device:
        trained = load_trained(options.checkpoint)
        choose_modality(trained, options.modality, options.checkpoint)
        use_channels_last(trained.model.to(device))
        evaluator = Evaluator(
            trained,
            Inference(device, options.batch_size, options.workers, options.skip_unreadable),
            options.modality,
            options.clips,
            options.crops or (3 if options.probe or trained.classes else 1),
            options.probe_penalty if options.probe else None,
        )
        sets = {
            name: evaluator.open(selection, path, options.split, options.gallery)
            for name, path in name_sets(options.data).items()
        }
        results = {}
        for name, (videos, gallery) in sets.items():
            results[name], queries, searched = evaluator.score(videos, gallery)
            if options.plots and is_main():
                draw_neighbours(queries, searched, options.plots / f"{name}_neighbours.png")
        if is_main():
            publish(results, options.json)
            if options.plots:
                draw_recalls(results, options.plots / "recall.png")


if __name__ == "__main__":
    run_script(lambda: evaluate(parse_flags(Options)))
