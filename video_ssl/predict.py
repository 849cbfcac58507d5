"""Turn videos into features, and find their nearest in a gallery."""

import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from typing import Any

from tyro.conf import Positional

from common.config import answer_help, parse_flags
from common.errors import require
from common.logs import log
from common.options import InferenceOptions, require_at_least, unless
from common.script import run_script

from .options import Modality

_QUERIES_ON_A_SHEET = 10


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Turn any videos into features, and find their nearest in a gallery."""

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
    clips: int = 10
    """Evenly spaced clips of each video."""
    batch_size: int = 2
    """Videos in one pass."""

    def unused(self) -> dict[str, str]:
        return {
            **unless(False, "foreign weights, which this task does not read", "cfg"),
            **unless(self.gallery, "--gallery", "top"),
        }


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

import torch

from common.distributed import pick_device
from common.formats.folders import expand_paths, is_folder
from common.formats.videos import VIDEO_SUFFIXES
from common.inference import Inference
from common.outputs import publish_predictions
from common.precision import use_channels_last

from .features import extract, views_of
from .formats.catalogue import Catalogue
from .formats.selection import find_videos
from .metrics import nearest
from .model import Classifier, choose_modality, load_trained
from .plots import Tile, draw_contact_sheet


def predict(options: Options) -> None:
    def catalogue(paths: tuple[Path, ...]) -> Catalogue:
        roots = [
            find_videos(path)[0] if is_folder(path) else path for path in paths
        ]  # not the flow
        return Catalogue.of(Path(), {str(file): "" for file in expand_paths(roots, VIDEO_SUFFIXES)})

    require(options.paths, "Name at least one video or folder, after the options.")
    require(options.gallery or not options.plots, "--plots draws neighbours. Pass --gallery too.")
    require_at_least(options, 1, "top", "clips")
    videos, gallery = catalogue(options.paths), options.gallery and catalogue((options.gallery,))
    trained, device = load_trained(options.checkpoint), pick_device(options.device)
    modality = choose_modality(trained, options.modality, options.checkpoint)
    use_channels_last(model := trained.model.to(device))
    views = views_of(trained.cfg, [modality], options.clips, flow=trained.flow)
    inference = Inference(device, options.batch_size, options.workers, options.skip_unreadable)

    queries = extract(model, videos, views, inference, ends=False)
    records: list[dict[str, Any]] = [
        {"file": name, "features": features}
        for name, features in zip(queries.videos.names, queries.unit().tolist(), strict=True)
    ]
    if isinstance(model, Classifier):
        with torch.no_grad():
            chances, labels = model.head(queries.means[0].to(device)).softmax(1).max(1)
        for record, chance, label in zip(records, chances.tolist(), labels.tolist(), strict=True):
            record |= {"class": trained.classes[label], "probability": chance}
    if gallery:
        searched = extract(model, gallery, views, inference, ends=False)
        cosines, rows = nearest(queries.unit(), searched.unit(), options.top)
        for record, its_cosines, its_rows in zip(records, cosines, rows.tolist(), strict=True):
            record["neighbours"] = [
                {"file": searched.videos.names[row], "cosine": cosine}
                for row, cosine in zip(its_rows, its_cosines.tolist(), strict=True)
            ]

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
