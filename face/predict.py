"""Embed photos, compare them, or search a gallery."""

import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Literal

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from tyro.conf import Positional

from common.errors import require
from common.flags import parse_flags
from common.logs import log
from common.options import InferenceOptions, require_at_least
from common.script import run_script

UNCALIBRATED_THRESHOLD = 1.4  # a cosine of 0.3


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Embed the main face of each photo, compare photos, or search a gallery for them."""

    paths: Positional[tuple[Path, ...]]
    """Photos, or folders of them."""
    compare: bool = False
    """Say whether the first photo shows the same person as each of the others."""
    gallery: Path | None = None
    """Find each photo's nearest faces in this folder, which has a subfolder for each person."""
    top: int = 3
    """How many matches to list from the gallery."""
    threshold: float | None = None
    """One person lies below this squared distance (0 to 4). By default validation's threshold."""
    align: Literal["auto", "always", "never"] = "auto"
    """Whether to find and align the face. auto does, unless the image is 112 × 112."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded from the model hub."""
    min_score: float = 0.7
    """The detector's confidence below which a face is ignored."""


def predict(options: Options) -> None:
    from common.distributed import pick_device
    from common.files import write_json
    from common.folders import expand_paths
    from common.images import IMAGE_SUFFIXES
    from common.inference import Inference

    from . import matching
    from .faces import FaceFiles
    from .model import Embedder, load_trained
    from .photos import Photos

    require(options.paths, "Name at least one photo or folder, after the options.")
    require(not (options.compare and options.gallery), "Use either --compare or --gallery.")
    require_at_least(options, 1, "top")
    trained = load_trained(options.checkpoint, options.cfg)
    # No workers: the detector has threads of its own, and what it finds is reported from here.
    inference = Inference(
        pick_device(options.device), options.batch_size, 0, options.skip_unreadable
    )
    embed = Embedder.of(trained, inference)

    def faces_in(*paths: Path) -> list[matching.Face]:
        files = FaceFiles(Path(), [str(file) for file in expand_paths(paths, IMAGE_SUFFIXES)])
        photos = Photos(files, options.align, options.detector, options.min_score)
        return matching.embed_photos(photos, embed)

    faces = faces_in(*options.paths)
    if options.compare:
        require(len(faces) >= 2, "--compare needs two photos with a face.")
        results = matching.compare(faces, choose_threshold(options.threshold, trained.threshold))
    elif options.gallery:
        threshold = choose_threshold(options.threshold, trained.threshold)
        results = matching.search(faces, faces_in(options.gallery), threshold, options.top)
    else:
        results = matching.describe(faces)

    lines, records = zip(*results, strict=True)
    if options.json:
        write_json(options.json, records)
        log.info(f"Wrote {len(records):,} result(s) to {options.json}.")
    else:
        print(*lines, sep="\n")


def choose_threshold(given: float | None, validated: float | None) -> float:
    if given is not None:
        return given
    if validated is None:
        log.warning(
            f"This model has no validated threshold, so {UNCALIBRATED_THRESHOLD} is a guess. "
            "evaluate.py measures one, to pass as --threshold."
        )
    return UNCALIBRATED_THRESHOLD if validated is None else validated


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
