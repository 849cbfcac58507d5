"""Give every face in videos and images a probability of being fake."""

import functools
import sys
from collections import Counter
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from tyro.conf import Positional

from common.errors import UnreadableSample, name_some, require
from common.flags import parse_flags
from common.logs import log
from common.options import InferenceOptions, require_at_least
from common.script import run_script

if TYPE_CHECKING:
    from .verdicts import Face


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Give every face in videos and images a probability of being fake.

    Such detectors generalise poorly to new kinds of fakes: a score is no proof.
    """

    paths: Positional[tuple[Path, ...]]
    """Videos, images, or folders of them."""
    plots: Path | None = None
    """Draw each face's attention maps and its scores over time into this folder."""
    every: int = 1
    """Look at one frame of so many."""
    crop: Literal["auto", "always", "never"] = "auto"
    """Whether to find and crop faces. auto does, unless an image has the training crops' size."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded from the model hub."""
    min_score: float = 0.7
    """The detector's confidence below which a face is ignored."""


def predict(options: Options) -> None:
    from common.distributed import pick_device
    from common.files import write_json
    from common.folders import expand_paths
    from common.images import IMAGE_SUFFIXES
    from common.progress import progress_bar
    from common.videos import VIDEO_SUFFIXES

    from .model import load_trained
    from .plots import draw_face
    from .tracking import FindFaces, face_finder
    from .verdicts import Examiner

    require(options.paths, "Name at least one video, image or folder, after the options.")
    require_at_least(options, 1, "every")
    files = expand_paths(options.paths, (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES))
    trained, device = load_trained(options.checkpoint, options.cfg), pick_device(options.device)

    @functools.cache
    def finder() -> FindFaces:
        if not trained.crops:
            log.warning(
                "prepare.py did not make this model's training crops, so its usual cropping may "
                "not be what the model knows."
            )
        return face_finder(options.detector, options.min_score)

    examine = Examiner(trained, device, finder, options.crop, options.every, options.batch_size)
    records, failures, stems = [], [], Counter[str]()
    for file in progress_bar(files, unit="file") if options.json else files:
        try:
            faces = examine(file)
        except UnreadableSample as error:
            log.warning(str(error))
            failures.append(file)
            continue
        described = [face.record(trained.classes) for face in faces]
        records.append({"file": str(file), "faces": described})
        stems[file.stem.lower()] += 1
        stem = file.stem if (seen := stems[file.stem.lower()]) == 1 else f"{file.stem}~{seen}"
        for number, face in enumerate(faces, 1):
            if not options.json:
                print(f"{file}  face {number}  {describe(face)}", flush=True)
            if options.plots:
                picture = options.plots / f"{stem}_face{number}.png"
                draw_face(face, f"{file.name}, face {number}", picture)
                described[number - 1]["picture"] = str(picture)

    if options.json and records:
        write_json(options.json, records)
        log.info(f"Wrote {len(records):,} result(s) to {options.json}.")
    require(records, f"No verdict for {name_some(failures)}. The lines above say why.")
    require(
        options.skip_unreadable or not failures,
        f"No verdict for {name_some(failures)}. To accept that, pass --skip-unreadable.",
    )


def describe(face: "Face") -> str:
    first, peak, last = face.sightings[0], face.evidence.sighting, face.sightings[-1]
    left, top, width, height = first.box
    text = f"fake {face.score:.3f}  ({width:.0f} × {height:.0f} at {left:.0f}, {top:.0f}"
    if len(face.sightings) > 1:
        text += f"; {len(face.sightings):,} frames from {first.time:.1f} to {last.time:.1f} s"
        text += f"; highest {peak.score:.3f} at {peak.time:.1f} s"
    return f"{text})"


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
