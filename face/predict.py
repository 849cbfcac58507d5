"""Embed photos, compare them, or search a gallery."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import copy
import functools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt
from tyro.conf import Positional

from common.config import parse_flags
from common.distributed import pick_device
from common.errors import UnreadableSample, UserError, name_some, require
from common.files import UniqueNames
from common.formats.folders import expand_paths
from common.formats.images import IMAGE_SUFFIXES, read_image
from common.inference import Inference
from common.logs import log
from common.options import unless
from common.script import run_script
from common.scripts.outputs import publish_predictions
from common.scripts.predicting import Predictor, Row

from .inference.gallery import Face, Gallery, crowded_photos, embed_photos, faces_of
from .inference.naming import settle_threshold
from .inference.options import EmbeddingOptions
from .inference.photos import Align, Aligner, Photos
from .inference.plots import draw_faces
from .metrics import Embedder
from .weights import load_trained


@dataclass(frozen=True, kw_only=True)
class Options(EmbeddingOptions):
    """Embed the main face of each photo, compare photos, or search a gallery for them."""

    paths: Positional[tuple[Path, ...]]
    """Photos, or folders of them."""
    compare: bool = False
    """Say whether the first photo shows the same person as each of the others."""
    gallery: Path | None = None
    """Name each face from this folder, which has a subfolder for each person. Its embeddings are
    saved in it as .gallery.npz; a copy of that file works here too."""
    all_faces: bool = False
    """Take every face in each photo, and not only the central one."""
    plots: Path | None = None
    """Draw each photo into this folder, with its faces' boxes and names."""
    top: PositiveInt = 3
    """How many matches to list from the gallery."""
    false_rate: Annotated[float, Field(gt=0, lt=0.5)] = 0.01
    """The share of strangers who may get a name from the gallery."""
    threshold: NonNegativeFloat | None = None
    """One person lies below this squared distance (0 to 4), in place of the measured one."""
    align: Align = "auto"
    """Whether to find and align the face. auto keeps a 112 × 112 crop that is aligned."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded from the model hub."""
    min_score: float = 0.7
    """The detector's confidence below which a face is ignored."""

    def unused(self) -> dict[str, str]:
        return {
            **unless(self.gallery, "--gallery", "top"),
            **unless(
                self.gallery and self.threshold is None,
                "--gallery without --threshold",
                "false_rate",
            ),
            **unless(self.gallery or self.compare, "--compare or --gallery", "threshold"),
            **unless(self.align != "never", "aligning", "detector", "min_score", "all_faces"),
            "workers": "loader workers, which the detector does not use",
        }


Result = tuple[str, dict[str, Any]]
"""A readable line, and the same for JSON."""
_OPENING = threading.Lock()
_OF_A_FACE = ("box", "landmarks", "score", "length", "flaw")


class FacePredictor(Predictor):
    def __init__(self, options: Options) -> None:
        require(not (options.compare and options.gallery), "Use either --compare or --gallery.")
        self.options = options
        trained = load_trained(options.checkpoint, options.cfg, options.colors, options.input_range)
        inference = Inference(
            pick_device(options.device), options.batch_size, 0, options.skip_unreadable
        )
        self._embed = options.embedder(trained, inference)
        # No detector finds the demo's drawn faces.
        self._aligner = Aligner(
            options.align, options.detector, options.min_score, trusts_size=trained.cfg.demo
        )
        # Thresholds are measured with the mirror image.
        self._measured = trained if options.flip else None
        measured = trained.threshold if options.flip else None
        self._threshold = measured if options.threshold is None else options.threshold
        if options.compare and self._threshold is None:
            log.warning(
                "No threshold was measured for this model as it is used here, so there are "
                "cosines and no verdicts. evaluate.py measures one, to pass as --threshold."
            )

    def rows(self, files: Sequence[Path]) -> list[Row]:
        return [row for _, row in self.examine(files)[1]]

    def join(self, file: Path, rows: list[Row]) -> Row:
        if not self.options.all_faces:
            return rows[0]
        return {"faces": [{k: v for k, v in row.items() if k != "file"} for row in rows]}

    def examine(self, files: Sequence[Path]) -> tuple[list[Face], Iterator[Result]]:
        options, names = self.options, list(map(str, files))
        if options.compare:
            require(len(names) >= 2, "--compare needs two photos with a face.")
            reference = _reference(Photos([names.pop(0)], self._aligner), self._embed)
        faces = embed_photos(Photos(names, self._aligner), self._embed, options.all_faces)
        if not options.all_faces and (crowded := crowded_photos(faces)):
            log.warning(
                f"There are several faces in {name_some(crowded, 3)}, and only the central "
                "one is used. --all-faces takes them all."
            )
        if options.compare:
            return faces, compare([reference, *faces], self._threshold)
        if options.gallery:
            with _OPENING:  # or two threads would both embed it
                gallery, threshold = self._gallery
            return faces, search(faces, gallery, threshold, options.top)
        return faces, describe(faces)

    @functools.cached_property
    def _gallery(self) -> tuple[Gallery, float | None]:
        options, embed = self.options, copy.copy(self._embed)
        assert options.gallery
        if self.skips_unreadable:
            embed.inference = replace(embed.inference, skip_unreadable=True)
        gallery = Gallery.open(options.gallery, embed, self._aligner)
        if options.threshold is not None:
            return gallery, options.threshold
        return gallery, settle_threshold(gallery, options.false_rate, self._measured)


def load_predictor(checkpoint: Path | str, device: str = "auto", **options: Any) -> FacePredictor:
    """A function from photos to their `embedding`. `options` are this script's, as `gallery`."""
    return FacePredictor.load(Options, checkpoint, device, options)


def predict(options: Options) -> None:
    require(options.paths, "Name at least one photo or folder, after the options.")
    files = expand_paths(options.paths, IMAGE_SUFFIXES)
    faces, results = FacePredictor(options).examine(files)
    lines, records = tuple(zip(*results, strict=True)) or ((), ())
    publish_predictions(records, lines, options.json)
    if options.plots:
        _draw(faces, records, options.plots)


def _reference(photo: Photos, embed: Embedder) -> Face:
    """It is never skipped, or the next photo would take its place."""
    try:
        crop = photo[0]
    except UnreadableSample as error:
        raise UserError(f"{error} It is --compare's reference, so it cannot be skipped.") from None
    (facts,) = photo.facts(0, [crop])
    if facts.get("faces_in_photo", 1) > 1:
        log.warning(f"{facts['file']} shows several faces. The central one is the reference.")
    return next(faces_of([facts], [crop], embed))


def describe(faces: list[Face]) -> Iterator[Result]:
    for facts, direction in faces:
        start = " ".join(f"{value:+.3f}" for value in direction[:4])
        line = f"{_place(facts)}: {start} ... ({len(direction)} values; --json writes them all)"
        yield line, facts | {"embedding": direction.tolist()}


def compare(faces: list[Face], threshold: float | None) -> Iterator[Result]:
    """The first face against each of the others."""
    first, *others = faces
    for other in others:
        flaws = [f"{f['file']}: {f['flaw']}" for f in (first.facts, other.facts) if "flaw" in f]
        verdict = _verdict(first.direction @ other.direction, None if flaws else threshold)
        line = f"{_place(first.facts)} and {_place(other.facts)}: {_words(verdict)}"
        line = "\n  ".join([line, *flaws])
        verdict |= {f"other_{k}": v for k, v in other.facts.items() if k in _OF_A_FACE}
        yield line, first.facts | {"other": other.facts["file"], **verdict, "threshold": threshold}


def search(
    faces: list[Face], gallery: Gallery, threshold: float | None, top: int
) -> Iterator[Result]:
    """Each face's nearest faces in a gallery. It is the nearest one's person, if near enough."""
    found = gallery.nearest(np.stack([face.direction for face in faces]), top) if faces else []
    for (facts, direction), nearest in zip(faces, found, strict=True):
        limit = None if (flaw := facts.get("flaw")) else threshold
        matches = [
            {"file": gallery.files[at], "person": gallery.people[at], **_verdict(cosine, limit)}
            for at, cosine in nearest
        ]
        person = matches[0]["person"] if matches[0]["same"] else None
        nobody = "no verdict" if threshold is None else "nobody in the gallery"
        nobody = f"no verdict, since {flaw}" if flaw else nobody
        lines = [f"{_place(facts)}: {person or nobody}"]
        lines += [f"  {match['file']}: {_words(match)}" for match in matches]
        record = facts | {"person": person, "matches": matches, "threshold": threshold}
        yield "\n".join(lines), record | {"embedding": direction.tolist()}


def _draw(faces: list[Face], records: Sequence[dict[str, Any]], folder: Path) -> None:
    by_photo: dict[str, list[tuple[Sequence[float], str]]] = {}
    for (facts, _), record in zip(faces, records, strict=True):
        caption = ""
        if "matches" in record:
            name = record["person"] or ("unclear" if "flaw" in facts else "unknown")
            caption = f"{name} {record['matches'][0]['cosine']:.2f}"
        elif "same" in record:
            word = {True: "same", False: "different", None: "cosine"}[record["same"]]
            caption = f"{word} {record['cosine']:.2f}"
        by_photo.setdefault(facts["file"], []).append((facts.get("box", (0, 0, 0, 0)), caption))
    unique = UniqueNames()
    for file, boxes in by_photo.items():
        draw_faces(read_image(Path(file)), boxes, folder / f"{unique(Path(file).stem)}_faces.png")
    log.info(f"The pictures are in {folder}.")


def _place(facts: dict[str, Any]) -> str:
    if facts.get("faces_in_photo", 1) == 1:
        return facts["file"]
    return "{} at ({:.0f}, {:.0f})".format(facts["file"], *facts["box"][:2])


def _verdict(cosine: float, threshold: float | None) -> dict[str, Any]:
    distance = max(0.0, 2 - 2 * float(cosine))
    same = None if threshold is None else distance < threshold
    return {"cosine": float(cosine), "distance": distance, "same": same}


def _words(verdict: dict[str, Any]) -> str:
    answer = {True: "the same person", False: "different people", None: "no verdict"}[
        verdict["same"]
    ]
    return f"{answer} (cosine {verdict['cosine']:.3f}, distance {verdict['distance']:.3f})"


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
