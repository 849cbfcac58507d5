"""Classify images, and draw their label maps."""

import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from tyro.conf import Positional

from common.errors import require
from common.files import write_json
from common.flags import parse_flags
from common.logs import log
from common.options import InferenceOptions, require_at_least
from common.script import run_script


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Classify images. --checkpoint may also be a name, such as timm/resnet18.a1_in1k."""

    paths: Positional[tuple[Path, ...]]
    """Images, or folders of them."""
    top: int = 5
    """How many classes to list."""
    plots: Path | None = None
    """Draw each image with its label map and four pooled crops, into this folder."""
    label_maps: Path | None = None
    """Draw these stored maps, instead of the model's own."""
    transpose_maps: bool = False
    """Read the stored maps as columns × rows, as the authors' code does."""


def predict(options: Options) -> None:
    from common.distributed import pick_device
    from common.folders import expand_paths
    from common.images import IMAGE_SUFFIXES
    from common.inference import Inference

    from .classes import readable
    from .model import load_trained
    from .prediction import draw_maps, likeliest_classes

    require(options.paths, "Name at least one image or folder, after the options.")
    require(options.plots or not options.label_maps, "--label-maps are drawn. Add --plots DIR.")
    require_at_least(options, 1, "top")
    classifier = load_trained(options.checkpoint, options.cfg)
    device = pick_device(options.device)
    inference = Inference(device, options.batch_size, options.workers, options.skip_unreadable)
    files = expand_paths(options.paths, IMAGE_SUFFIXES)
    results = likeliest_classes(classifier, files, options.top, inference)

    if options.json:
        write_json(options.json, results)
        log.info(f"Wrote {len(results):,} result(s) to {options.json}.")
    else:
        for result in results:
            ranked = zip(result["classes"], result["probabilities"], strict=True)
            print(f"{result['file']}:", ", ".join(f"{readable(c)} {p:.3f}" for c, p in ranked))
    if options.plots:
        files = [Path(result["file"]) for result in results]
        draw_maps(
            classifier, files, options.plots, device, options.label_maps, options.transpose_maps
        )


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
