"""Turn videos into features, and find their nearest in a gallery."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from common.config import answer_help, parse_flags
from common.errors import require
from common.logs import log
from common.options import require_at_least, unless
from common.script import run_script
from common.scripts.options import InferenceOptions

from .options import Modality

_QUERIES_ON_A_SHEET = 10


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Turn any videos into features, and find their nearest in a gallery.

    --checkpoint may also be torchvision's r2plus1d_18 or s3d, or their file.
    """

    paths: Positional[tuple[Path, ...]]
    """Videos, or folders of them. They need no preparing and no flow."""
    gallery: Path | None = None
    """A folder of videos to search."""
    top: int = 5
    """Neighbours of each video."""
    plots: Path | None = None
    """Draw the videos beside their neighbours into this folder."""
    modality: Modality | None = None
    """The backbone to use. By default RGB's, if the checkpoint has it."""
    flow_checkpoint: Path | None = None
    """A fine-tuned flow classifier, to average with the RGB classifier in --checkpoint."""
    clips: int = 10
    """Evenly spaced clips of each video."""
    batch_size: int = 2
    """Videos in one pass."""

    def unused(self) -> dict[str, str]:
        return {
            "cfg": "weights that do not describe themselves",
            **unless(self.gallery, "--gallery", "top"),
        }


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

from collections.abc import Sequence

from common.distributed import pick_device
from common.formats.folders import expand_paths, is_folder
from common.formats.videos import VIDEO_SUFFIXES
from common.inference import Inference
from common.precision import use_channels_last
from common.scripts.outputs import publish_predictions
from common.scripts.predicting import Predictor, Row

from .features import Features, class_logits, extract, mean_of_classifiers, views_of
from .formats.catalogue import Catalogue
from .formats.selection import find_videos
from .metrics import nearest
from .plots import Tile, draw_contact_sheet
from .weights import Trained, choose_modality, load_flow_classifier, load_trained


class VideoPredictor(Predictor):
    TAKES_IMAGES, TAKES_VIDEOS = False, True

    def __init__(self, options: Options) -> None:
        require_at_least(options, 1, "top", "clips")
        gallery = options.gallery and _videos_in([options.gallery])
        self.options, self.trained = options, load_trained(options.checkpoint)
        self._modality = choose_modality(self.trained, options.modality, options.checkpoint)
        second = options.flow_checkpoint
        self._flow = load_flow_classifier(second, self.trained) if second else None
        self._inference = Inference.of(options, pick_device(options.device))
        for each in filter(None, (self.trained, self._flow)):
            use_channels_last(each.model.to(self._inference.device))
        self._gallery = self._extract(self.trained, self._modality, gallery) if gallery else None

    def rows(self, files: Sequence[Path]) -> list[Row]:
        model, classes = self.trained.model, self.trained.classes
        queries = self._extract(self.trained, self._modality, files)
        rows: list[Row] = [
            {"file": name, "features": features}
            for name, features in zip(queries.videos.names, queries.unit().tolist(), strict=True)
        ]
        if classes:
            chances = class_logits(model, queries).softmax(1)
            if self._flow:
                of_flow = self._extract(self._flow, "flow", files)
                chances = mean_of_classifiers(model, queries, self._flow.model, of_flow)
            for row, own in zip(rows, chances, strict=True):
                row |= {"class": classes[own.argmax()], "probability": float(own.max())}
        if self._gallery:
            cosines, places = nearest(queries.unit(), self._gallery.unit(), self.options.top)
            for row, its_cosines, its_places in zip(rows, cosines, places.tolist(), strict=True):
                row["neighbours"] = [
                    {"file": self._gallery.videos.names[place], "cosine": cosine}
                    for place, cosine in zip(its_places, its_cosines.tolist(), strict=True)
                ]
        return rows

    def _extract(self, trained: Trained, modality: str, files: Sequence[Path]) -> Features:
        videos = Catalogue.of(Path(), {str(file): "" for file in files})
        views = views_of(trained.cfg, [modality], self.options.clips, flow=trained.flow)
        return extract(trained.model, videos, views, self._inference, ends=False)


def load_predictor(checkpoint: Path | str, device: str = "auto", **options: Any) -> VideoPredictor:
    """A function from videos to their `features`. `options` are this script's, as `gallery`."""
    return VideoPredictor.load(Options, checkpoint, device, options)


def _videos_in(paths: Sequence[Path]) -> list[Path]:
    roots = [find_videos(path)[0] if is_folder(path) else path for path in paths]  # not the flow
    return expand_paths(roots, VIDEO_SUFFIXES)


def predict(options: Options) -> None:
    require(options.paths, "Name at least one video or folder, after the options.")
    require(options.gallery or not options.plots, "--plots draws neighbours. Pass --gallery too.")
    files = _videos_in(options.paths)
    records = VideoPredictor(options).rows(files)
    publish_predictions(records, map(describe, records), options.json)
    if options.plots:
        tiles = [
            [Tile(Path(record["file"]), record.get("class", "query"))]
            + [Tile(Path(each["file"]), f"{each['cosine']:.3f}") for each in record["neighbours"]]
            for record in records
        ]
        for number, start in enumerate(range(0, len(tiles), _QUERIES_ON_A_SHEET), 1):
            sheet = tiles[start : start + _QUERIES_ON_A_SHEET]
            draw_contact_sheet(sheet, options.plots / f"neighbours_{number}.png")
        log.info(f"The contact sheets are in {options.plots}.")


def describe(record: dict[str, Any]) -> str:
    first = " ".join(f"{value:.3f}" for value in record["features"][:4])
    text = f"{record['file']}  {len(record['features'])} features: {first} …"
    if "class" in record:
        text += f"  {record['class']} {record['probability']:.3f}"
    found = [f"\n  {each['cosine']:.3f}  {each['file']}" for each in record.get("neighbours", [])]
    return text + "".join(found)


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
