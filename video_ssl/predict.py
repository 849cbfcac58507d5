"""Turn videos into features, and find their nearest in a gallery."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from tyro.conf import Positional

from common.config import parse_flags
from common.distributed import pick_device
from common.errors import require
from common.formats.cached import Arrays
from common.formats.folders import expand_paths, is_folder
from common.formats.videos import VIDEO_SUFFIXES
from common.inference import Inference
from common.logs import log
from common.options import unless
from common.script import run_script
from common.scripts.options import InferenceOptions
from common.scripts.outputs import publish_predictions
from common.scripts.predicting import Predictor, Row

from .dataset import Views, views_of
from .formats.catalogue import Catalogue
from .formats.encoders import names_encoder
from .formats.selection import find_videos
from .inference.classifiers import class_logits, mean_of_classifiers
from .inference.gallery import Gallery, span_of
from .inference.plots import Tile, draw_contact_sheet
from .inference.windows import Windows, speed_up_backbones
from .metrics import Features, extract
from .options import Modality
from .weights import Trained, choose_modality, load_flow_classifier, load_trained

_QUERIES_ON_A_SHEET = 10


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Turn any videos into features, and find their nearest in a gallery.

    --checkpoint may also be an image encoder, as clip or timm/NAME, which needs no training; or
    torchvision's r2plus1d_18 or s3d, or their file.
    """

    paths: Positional[tuple[Path, ...]] = ()
    """Videos, or folders of them. They need no preparing and no flow."""
    gallery: Path | None = None
    """A video, or a folder of them, to search. It is embedded once: a folder's is saved in it as
    .gallery.npz, and a copy of that file works here too."""
    text: str | None = None
    """Search the gallery for what these words describe. It needs --checkpoint clip."""
    window: Annotated[float, Field(ge=0.001)] | None = None
    """Give features for each stretch of so many seconds, and search the gallery's by time."""
    window_step: Annotated[float, Field(ge=0.001)] | None = None
    """Seconds from one window to the next. By default a quarter of a window."""
    top: PositiveInt = 5
    """Neighbours of each video."""
    plots: Path | None = None
    """Draw the videos beside their neighbours into this folder."""
    modality: Modality | None = None
    """The view to use. By default RGB's, if the checkpoint has it."""
    flow_checkpoint: Path | None = None
    """A fine-tuned classifier of the second view, to average with RGB's in --checkpoint."""
    clips: PositiveInt | None = None
    """Evenly spaced clips of each video. By default 10; an image encoder takes 4 to 32 frames."""
    batch_size: int = 2
    """Videos in one pass."""

    def unused(self) -> dict[str, str]:
        return {
            **unless(names_encoder(self.checkpoint), "an image encoder", "cfg"),
            **unless(self.window, "--window", "window_step"),
            **unless(self.gallery, "--gallery", "top"),
        }


class VideoPredictor(Predictor):
    TAKES_IMAGES, TAKES_VIDEOS = False, True

    def __init__(self, options: Options) -> None:
        self.options, self.trained = options, load_trained(options.checkpoint, options.cfg)
        self._modality = choose_modality(self.trained, options.modality, options.checkpoint)
        second = options.flow_checkpoint
        self._flow = load_flow_classifier(second, self.trained) if second else None
        self._inference = Inference.of(options, pick_device(options.device))
        for each in filter(None, (self.trained, self._flow)):
            speed_up_backbones(each.model, options.precision, self._inference.device)
        if options.text is not None:
            self._embed_text(options.text)  # its faults are told before the gallery is embedded
        views = self._views(self.trained, self._modality)
        self._windows = Windows(views, options.window, options.window_step)
        self._gallery = None
        if options.gallery:
            self._gallery = Gallery(
                options.gallery, self.trained.model, self._windows, self._inference
            )

    def rows(self, files: Sequence[Path]) -> list[Row]:
        model, classes = self.trained.model, self.trained.classes
        embedded: dict[str, Arrays] = {}
        if self.options.window:  # one pass through a video also gives the features of all of it
            embedded = dict(self._windows.follow(model, map(str, files), self._inference, True))
            require(embedded, "No video could be read. Check the files that the log names.")
            means = torch.tensor(np.stack([each["whole"] for each in embedded.values()]))[None]
            videos = Catalogue.of(Path(), dict.fromkeys(embedded, ""))
            queries = Features(videos, [self._modality], means, means[:, None][:, :0])
        else:
            queries = self._extract(self.trained, self._modality, files)
        rows: list[Row] = [
            {"file": name, "features": features}
            for name, features in zip(queries.videos.names, queries.unit().tolist(), strict=True)
        ]
        if classes:
            chances = class_logits(model, queries).softmax(1)
            if self._flow:
                of_flow = self._extract(self._flow, self._flow.model.modalities[0], files)
                chances = mean_of_classifiers(model, queries, self._flow.model, of_flow)
            for row, own in zip(rows, chances, strict=True):
                row |= {"class": classes[own.argmax()], "probability": float(own.max())}
        if self._gallery:
            for row, hits in zip(
                rows, self._gallery.search(queries.unit(), self.options.top), strict=True
            ):
                row["neighbours"] = hits
        if self.options.window:
            for row in rows:
                own = embedded[row["file"]]
                row["windows"] = [
                    span_of(seconds) | {"features": features.tolist()}
                    for seconds, features in zip(own["seconds"], own["directions"], strict=True)
                ]
        return rows

    def _extract(self, trained: Trained, modality: str, files: Sequence[Path]) -> Features:
        videos = Catalogue.of(Path(), {str(file): "" for file in files})
        views = self._views(trained, modality)
        return extract(trained.model, videos, views, self._inference, ends=False)

    def _views(self, trained: Trained, modality: str) -> Views:
        clips = trained.clips(self.options.clips)
        return views_of(trained.cfg, [modality], clips, flow=trained.flow)

    def search(self, text: str) -> Row:
        """The gallery's videos or moments that these words describe best."""
        query = self._embed_text(text)
        assert self._gallery
        (hits,) = self._gallery.search(query, self.options.top)
        return {"text": text, "features": query[0].tolist(), "neighbours": hits}

    def _embed_text(self, text: str) -> torch.Tensor:
        embed = self.trained.embed_text
        require(embed, f"{self.options.checkpoint} reads no words. Use --checkpoint clip.")
        require(self.options.gallery, "--text needs videos to search. Pass --gallery too.")
        assert embed
        return embed(text)


def load_predictor(checkpoint: Path | str, device: str = "auto", **options: Any) -> VideoPredictor:
    """A function from videos to their `features`. `options` are this script's, as `gallery`."""
    return VideoPredictor.load(Options, checkpoint, device, options)


def _videos_in(paths: Sequence[Path]) -> list[Path]:
    roots = [find_videos(path)[0] if is_folder(path) else path for path in paths]  # not the flow
    return expand_paths(roots, VIDEO_SUFFIXES)


def predict(options: Options) -> None:
    has_text = options.text is not None
    require(options.paths or has_text, "Name at least one video or folder, or pass --text.")
    require(options.gallery or not options.plots, "--plots draws neighbours. Pass --gallery too.")
    files = _videos_in(options.paths) if options.paths else []
    predictor = VideoPredictor(options)
    records = predictor.rows(files) if files else []
    records += [predictor.search(options.text)] if options.text else []
    publish_predictions(records, map(describe, records), options.json)
    if options.plots:
        tiles = [[_query_tile(record), *map(_tile, record["neighbours"])] for record in records]
        for number, start in enumerate(range(0, len(tiles), _QUERIES_ON_A_SHEET), 1):
            sheet = tiles[start : start + _QUERIES_ON_A_SHEET]
            draw_contact_sheet(sheet, options.plots / f"neighbours_{number}.png")
        log.info(f"The contact sheets are in {options.plots}.")


def _query_tile(record: Row) -> Tile:
    if "text" in record:
        return Tile(None, record["text"])
    return Tile(Path(record["file"]), record.get("class", "query"))


def _tile(hit: dict[str, Any]) -> Tile:
    seconds = (hit["start"], hit["end"]) if "start" in hit else None
    return Tile(Path(hit["file"]), f"{hit['cosine']:.3f}{_when(hit)}", seconds=seconds)


def _when(hit: dict[str, Any]) -> str:
    return f"  {hit['start']:.2f} to {hit['end']:.2f} s" if "start" in hit else ""


def describe(record: dict[str, Any]) -> str:
    first = " ".join(f"{value:.3f}" for value in record["features"][:4])
    text = record.get("text") or f"{record['file']}  {len(record['features'])} features: {first} …"
    if "class" in record:
        text += f"  {record['class']} {record['probability']:.3f}"
    if "windows" in record:
        text += f"  {len(record['windows']):,} windows"
    found = [f"\n  {n['cosine']:.3f}  {n['file']}{_when(n)}" for n in record.get("neighbours", [])]
    return text + "".join(found)


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
