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

from common.config import answer_help, parse_flags
from common.errors import require
from common.logs import log
from common.options import InferenceOptions, require_at_least, unless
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

    def unused(self) -> dict[str, str]:
        return {
            **unless(self.gallery, "--gallery", "top"),
            **unless(self.gallery or self.compare, "--compare or --gallery", "threshold"),
            **unless(self.align != "never", "aligning", "detector", "min_score"),
            **unless(False, "loader workers, which the detector does not use", "workers"),
        }


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from common.distributed import pick_device
from common.formats.folders import expand_paths
from common.formats.images import IMAGE_SUFFIXES
from common.inference import Inference
from common.outputs import publish_predictions

from .alignment import Photos
from .formats.faces import FaceFiles
from .model import Embedder, load_trained, unit_length

Result = tuple[str, dict[str, Any]]
"""A readable line, and the same for JSON."""


class Face(NamedTuple):
    facts: dict[str, Any]
    """The file, and where the detector found the face if it was asked."""
    direction: np.ndarray


def predict(options: Options) -> None:
    require(options.paths, "Name at least one photo or folder, after the options.")
    require(not (options.compare and options.gallery), "Use either --compare or --gallery.")
    require_at_least(options, 1, "top")
    require_at_least(options, 0, "threshold")
    trained = load_trained(options.checkpoint, options.cfg)
    # No workers: the detector has threads of its own, and what it finds is reported from here.
    inference = Inference(
        pick_device(options.device), options.batch_size, 0, options.skip_unreadable
    )
    embed = Embedder.of(trained, inference)

    def faces_in(*paths: Path) -> list[Face]:
        files = FaceFiles(Path(), [str(file) for file in expand_paths(paths, IMAGE_SUFFIXES)])
        photos = Photos(files, options.align, options.detector, options.min_score)
        return embed_photos(photos, embed)

    faces = faces_in(*options.paths)
    if options.compare:
        require(len(faces) >= 2, "--compare needs two photos with a face.")
        results = compare(faces, choose_threshold(options.threshold, trained.threshold))
    elif options.gallery:
        threshold = choose_threshold(options.threshold, trained.threshold)
        results = search(faces, faces_in(options.gallery), threshold, options.top)
    else:
        results = describe(faces)

    lines, records = zip(*results, strict=True)
    publish_predictions(records, lines, options.json)


def choose_threshold(given: float | None, validated: float | None) -> float:
    if given is not None:
        return given
    if validated is None:
        log.warning(
            f"This model has no validated threshold, so {UNCALIBRATED_THRESHOLD} is a guess. "
            "evaluate.py measures one, to pass as --threshold."
        )
    return UNCALIBRATED_THRESHOLD if validated is None else validated


def embed_photos(photos: Photos, embed: Embedder) -> list[Face]:
    vectors, readable = embed(photos)
    directions, faces = unit_length(vectors), []
    for index in np.flatnonzero(readable).tolist():
        facts: dict[str, Any] = {"file": photos.name(index)}
        if found := photos.detections.get(index):
            facts |= {"box": found[0].box.round(1).tolist(), "faces_in_photo": len(found)}
        faces.append(Face(facts, directions[index]))
    return faces


def describe(faces: list[Face]) -> Iterator[Result]:
    for facts, direction in faces:
        start = " ".join(f"{value:+.3f}" for value in direction[:4])
        line = f"{facts['file']}: {start} ... ({len(direction)} values; --json writes them all)"
        yield line, facts | {"embedding": direction.tolist()}


def compare(faces: list[Face], threshold: float) -> Iterator[Result]:
    """The first face against each of the others."""
    first, *others = faces
    for other in others:
        verdict = _verdict(first.direction @ other.direction, threshold)
        line = f"{first.facts['file']} and {other.facts['file']}: {_words(verdict)}"
        yield line, first.facts | {"other": other.facts["file"], **verdict, "threshold": threshold}


def search(faces: list[Face], gallery: list[Face], threshold: float, top: int) -> Iterator[Result]:
    """Each face's nearest faces in a gallery. A match's person is the name of its folder."""
    directions = np.stack([face.direction for face in gallery])
    for facts, direction in faces:
        cosines = directions @ direction
        matches = []
        for index in np.argsort(-cosines, kind="stable")[:top]:
            file = gallery[index].facts["file"]
            person = Path(file).absolute().parent.name
            matches.append({"file": file, "person": person, **_verdict(cosines[index], threshold)})
        lines = [f"{facts['file']}:", *(f"  {match['file']}: {_words(match)}" for match in matches)]
        yield "\n".join(lines), facts | {"matches": matches, "threshold": threshold}


def _verdict(cosine: float, threshold: float) -> dict[str, Any]:
    distance = max(0.0, 2 - 2 * float(cosine))
    return {"cosine": float(cosine), "distance": distance, "same": distance < threshold}


def _words(verdict: dict[str, Any]) -> str:
    answer = "the same person" if verdict["same"] else "different people"
    return f"{answer} (cosine {verdict['cosine']:.3f}, distance {verdict['distance']:.3f})"


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
