"""Give every face in videos and images a probability of being fake."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt
from tyro.conf import Positional

from common.config import parse_flags
from common.distributed import pick_device
from common.errors import UnreadableSample, name_some, require
from common.files import UniqueNames
from common.formats.folders import expand_paths
from common.formats.images import IMAGE_SUFFIXES, read_image
from common.formats.videos import VIDEO_SUFFIXES, Frame, Video
from common.logs import log, progress_bar
from common.options import Share, unless
from common.script import run_script
from common.scripts.fast import speed_up
from common.scripts.options import InferenceOptions
from common.scripts.outputs import publish_predictions, require_finite_results
from common.scripts.predicting import Predictor, Row
from common.workers import made_ahead

from .dataset import fit_crop
from .formats.catalogue import CropSettings
from .inference import tracking
from .inference.evidence import evidence_maps
from .inference.faces import Evidence, Face, Sighting
from .inference.plots import draw_face
from .inference.tracking import FindFaces, Track, Tracker, crop_face
from .metrics import probabilities
from .model import Details, build_normalize
from .verdicts import NO_VERDICTS, Grounds, distances_from, gravest
from .weights import fitted_grounds, load_trained


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Give every face in videos and images a probability of being fake.

    Such detectors generalise poorly to new kinds of fakes: a score is no proof.
    """

    paths: Positional[tuple[Path, ...]]
    """Videos, images, or folders of them."""
    plots: Path | None = None
    """Draw each face's evidence, attention and scores over time into this folder."""
    threshold: Share | None = None
    """Call a face fake above this probability. By default what validation fitted."""
    every: PositiveInt | None = None
    """Look at one frame of so many. By default five a second, since neighbours score alike."""
    crop: Literal["auto", "always", "never"] = "auto"
    """Whether to find and crop faces. auto does, unless an image has the training crops' size."""
    detector: Path | None = None
    """YuNet's ONNX file. By default it is downloaded from the model hub."""
    min_score: float = 0.7
    """The detector's confidence below which a face is ignored."""

    def unused(self) -> dict[str, str]:
        unused = unless(self.crop != "never", "cropping", "detector", "min_score")
        return unused | {"workers": "loader workers, which the detector does not use"}


class _Crop(NamedTuple):
    file: int
    track: Track
    frame: int
    time: float
    pixels: np.ndarray


class FakePredictor(Predictor):
    TAKES_VIDEOS = True

    def __init__(self, options: Options) -> None:
        self.options, self.trained = options, load_trained(options.checkpoint, options.cfg)
        self.device = pick_device(options.device)
        speed_up(self.trained.model, options.precision, self.device)
        self._normalize = build_normalize().to(self.device)
        self._size = self.trained.cfg.input_size
        self._settings = CropSettings(**self.trained.crops or {"size": self._size})
        self.grounds = _choose_grounds(options)

    @functools.cached_property
    def _find_faces(self) -> FindFaces:
        """Made late, since crops that are given as such need no detector."""
        if not self.trained.crops:
            log.warning(
                "prepare.py did not make this model's training crops, so its usual cropping "
                "may not be what the model knows."
            )
        return tracking.face_finder(self.options.detector, self.options.min_score)

    def examine(
        self, files: Sequence[Path]
    ) -> Iterator[tuple[Path, list[Face] | UnreadableSample]]:
        """Each file's faces, in the order of their first appearance. Files share the batches."""
        faces, faults = defaultdict[int, dict[Track, Face]](dict), dict[int, UnreadableSample]()

        def every_crop() -> Iterator[_Crop]:
            for number, path in enumerate(files):
                try:
                    yield from self._crops(number, path)
                except UnreadableSample as error:
                    faults[number] = error

        def outcome(number: int) -> tuple[Path, list[Face] | UnreadableSample]:
            path, found = files[number], list(faces.pop(number, {}).values())
            none = UnreadableSample(f"{path} shows no face. If it is a crop, use --crop never.")
            return path, faults.get(number) or found or none

        crops, size, done = every_crop(), self.options.batch_size, 0
        batches = iter(lambda: list(itertools.islice(crops, size)), [])
        with closing(made_ahead(batches, self.device)) as ready:
            for batch in ready:
                for crop, classes, distance, attention in zip(
                    batch, *self._judge(batch), strict=True
                ):
                    box = crop.track.boxes[crop.frame].astype(float).round(1).tolist()
                    sighting = Sighting(crop.frame, crop.time, box, classes, distance)
                    evidence = Evidence(sighting, crop.pixels, attention)
                    face = faces[crop.file].setdefault(crop.track, Face(evidence))
                    face.sightings.append(sighting)
                    if sighting.score > face.evidence.sighting.score:
                        face.evidence = evidence
                yield from map(outcome, range(done, done := batch[-1].file))
        yield from map(outcome, range(done, len(files)))

    def explain(self, face: Face) -> np.ndarray:
        """The map of what raised the probability of fake, in the face's most suspicious crop."""
        pixels = torch.from_numpy(face.evidence.crop[None]).to(self.device)
        return evidence_maps(self.trained.model, self._normalize(pixels))[0].cpu().numpy()

    def _crops(self, file: int, path: Path) -> Iterator[_Crop]:
        is_crop, settings = self.options.crop == "never", self._settings
        frames: Iterable[Frame]
        if path.suffix.lower() in IMAGE_SUFFIXES:
            frames = [Frame(0, 0.0, pixels := read_image(path))]
            is_crop |= self.options.crop == "auto" and set(pixels.shape[:2]) == {settings.size}
        else:
            video, every = Video(path, threads=torch.get_num_threads()), self.options.every
            frames = video.frames(every) if every else video.frames(only=_first_of_each(0.2))
        tracker = Tracker(_whole_picture if is_crop else self._find_faces)
        for frame in frames:
            for track in tracker.look(frame):
                pixels = frame.pixels
                if not is_crop:  # by way of the stored size, as in training
                    pixels = crop_face(pixels, track.last_box, settings.scale, settings.size)
                pixels = fit_crop(pixels, self._size, self.trained.cfg.centre_crop, path)
                yield _Crop(file, track, frame.number, frame.time, pixels)

    @torch.no_grad()
    def _judge(self, crops: list[_Crop]) -> tuple[np.ndarray, Any, Any]:
        pixels = torch.from_numpy(np.stack([crop.pixels for crop in crops]))
        seen = self.trained.model(self._normalize(pixels.to(self.device)), details=True)
        distances = distances_from(self.grounds.known if self.grounds else None, seen.appearance)
        count = len(crops)
        attention = seen.attention.cpu().numpy() if isinstance(seen, Details) else [None] * count
        return probabilities(seen.logits), distances, attention

    def rows(self, files: Sequence[Path]) -> list[Row]:
        rows = []
        for file, faces in self.examine(files):
            if isinstance(faces, UnreadableSample):
                raise faces
            rows.append(self.row(file, faces))
        return rows

    def row(self, file: Path, faces: list[Face]) -> Row:
        """A file is as likely fake as its most suspicious face."""
        described = [face.record(self.trained.classes) for face in faces]
        require_finite_results(described)
        grounds = self.grounds
        verdicts = [face.verdict(grounds) for face in faces] if grounds else []
        for number, record in enumerate(described):
            record |= _said(verdicts[number] if verdicts else None)
        return {
            "file": str(file),
            "probability": max(face.score for face in faces),
            **_said(gravest(verdicts) if verdicts else None),
            "threshold": grounds.threshold if grounds else None,
            "faces": described,
        }


def _said(verdict: str | None) -> Row:
    return {"verdict": verdict, "fake": {"fake": True, "real": False}.get(verdict or "")}


def _choose_grounds(options: Options) -> Grounds | None:
    grounds, own = fitted_grounds(options.checkpoint), options.threshold
    if own is not None:
        grounds = replace(grounds, threshold=own) if grounds else Grounds(own)
    if not grounds:
        log.info(f"{NO_VERDICTS} --threshold gives them at your own risk.")
        return None
    origin = "the threshold that validation fitted" if own is None else "as --threshold says"
    unsure = " One that is unlike the training faces is unsure." if grounds.known else ""
    log.info(f"A face counts as fake above {grounds.threshold:.4g}, {origin}.{unsure}")
    return grounds


def load_predictor(checkpoint: Path | str, device: str = "auto", **options: Any) -> FakePredictor:
    """A function from videos and images to verdicts. `options` are this script's, as `every`."""
    return FakePredictor.load(Options, checkpoint, device, options)


def predict(options: Options) -> None:
    require(options.paths, "Name at least one video, image or folder, after the options.")
    files = expand_paths(options.paths, (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES))
    predictor = FakePredictor(options)
    records, failures, unique = [], [], UniqueNames()
    examined = predictor.examine(files)
    for file, faces in progress_bar(examined, total=len(files)) if options.json else examined:
        if isinstance(faces, UnreadableSample):
            log.warning(str(faces))
            failures.append(file)
            continue
        records.append(predictor.row(file, faces))
        stem = unique(file.stem)
        for number, face in enumerate(faces, 1):
            if not options.json:
                verdict = records[-1]["faces"][number - 1]["verdict"]
                called = f"called {verdict.upper()}" if verdict else "no verdict"
                print(f"{file}  face {number}  {describe(face)}  {called}", flush=True)
            if options.plots:
                picture = options.plots / f"{stem}_face{number}.png"
                title, evidence = f"{file.name}, face {number}", predictor.explain(face)
                draw_face(face, title, picture, evidence, predictor.grounds)
                records[-1]["faces"][number - 1]["picture"] = str(picture)

    require(records, f"No score for {name_some(failures)}. The lines above say why.")
    publish_predictions(records, (), options.json)
    require(
        options.skip_unreadable or not failures,
        f"No score for {name_some(failures)}. To accept that, pass --skip-unreadable.",
    )


def describe(face: Face) -> str:
    first, peak, last = face.sightings[0], face.evidence.sighting, face.sightings[-1]
    left, top, width, height = first.box
    text = f"fake {face.score:.3f}  ({width:.0f} × {height:.0f} at {left:.0f}, {top:.0f}"
    if len(face.sightings) > 1:
        text += f"; {len(face.sightings):,} frames from {first.time:.1f} to {last.time:.1f} s"
        text += f"; highest {peak.score:.3f} at {peak.time:.1f} s"
    return f"{text})"


def _first_of_each(seconds: float) -> Callable[[int, float], bool]:
    last = -1

    def is_first(_: int, time: float) -> bool:
        nonlocal last
        before, last = last, int(time / seconds + 1e-6)
        return last != before

    return is_first


def _whole_picture(pixels: np.ndarray) -> list[np.ndarray]:
    return [np.array([0, 0, *pixels.shape[1::-1]], float)]


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
