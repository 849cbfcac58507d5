"""Score a face model on verification sets."""

import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from common.config import answer_help, parse_flags
from common.errors import require
from common.options import InferenceOptions
from common.script import run_script


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Score a face model on verification sets. Under torchrun the ranks share the work."""

    data: tuple[Path, ...]
    """.bin files, pairs.txt files or their folders, IJB folders, or people to draw pairs from."""
    image_root: Path | None = None
    """The folder that holds the people's folders, if a list does not lie in it."""
    plots: Path | None = None
    """Draw the ROC curves and the worst pairs into this folder."""


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

from common.distributed import is_main, process_group
from common.formats.splits import warn_if_trained_on
from common.inference import Inference
from common.results import publish

from .formats.evaluation_sets import open_evaluation_sets
from .model import Embedder, load_trained
from .plots import draw_evaluation


def evaluate(options: Options) -> None:
    require(options.data, "--data needs at least one path.")
    with process_group(options.device) as device:
        trained = load_trained(options.checkpoint, options.cfg)
        sets = open_evaluation_sets(options.data, options.image_root, options.skip_unreadable)
        for path in options.data:
            warn_if_trained_on(path, trained.cfg.data)
        inference = Inference(device, options.batch_size, options.workers, options.skip_unreadable)
        embed = Embedder.of(trained, inference)
        results = {name: one.evaluate(embed) for name, one in sets.items()}
        if is_main():
            publish({name: metrics for name, (metrics, _) in results.items()}, options.json)
            if options.plots:
                draw_evaluation(
                    {name: pairs for name, (_, pairs) in results.items()}, options.plots
                )


if __name__ == "__main__":
    run_script(lambda: evaluate(parse_flags(Options)))
