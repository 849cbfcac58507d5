"""Classify images, and draw their label maps."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor
from tyro.conf import Positional

from common.config import parse_flags
from common.distributed import pick_device
from common.errors import UserError, require
from common.files import UniqueNames
from common.formats.folders import expand_paths
from common.formats.images import IMAGE_SUFFIXES, open_image
from common.inference import Inference
from common.logs import log
from common.options import unless
from common.script import run_script
from common.scripts.fast import speed_up
from common.scripts.options import InferenceOptions
from common.scripts.outputs import publish_predictions
from common.scripts.predicting import Predictor, Row

from .dataset import CentreCrops
from .formats.classes import readable
from .formats.label_maps import LabelMaps, open_label_maps
from .inference.plots import draw_label_map
from .labelling.crop_teacher import usual_teacher
from .teacher import Teacher, square
from .weights import Trained, load_trained, prompts_of


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Classify images. --checkpoint may also be a name: timm/resnet18.a1_in1k, or clip."""

    paths: Positional[tuple[Path, ...]]
    """Images, or folders of them."""
    top: PositiveInt = 5
    """How many classes to list."""
    classes: Path | None = None
    """For --checkpoint clip: rows of `class` or `class, description`."""
    plots: Path | None = None
    """Draw each image with its label map and four pooled crops, into this folder."""
    label_maps: Path | None = None
    """Draw these stored maps, instead of the model's own."""
    transpose_maps: bool = False
    """Read the stored maps as columns × rows, as the authors' code does."""

    def unused(self) -> dict[str, str]:
        return unless(self.label_maps, "--label-maps", "transpose_maps")


class ClassPredictor(Predictor):
    def __init__(self, options: Options) -> None:
        prompts = prompts_of(options.checkpoint, None, options.classes)
        self.classifier = load_trained(options.checkpoint, options.cfg, prompts)
        self.top = options.top
        self.inference = Inference.of(options, device := pick_device(options.device))
        network = self.classifier.behind_normalisation(device)
        self._network = speed_up(network, options.precision, device)

    def rows(self, files: Sequence[Path]) -> list[Row]:
        network, names = self._network, self.classifier.classes.names
        images = CentreCrops(list(files), np.zeros(len(files), int), self.classifier.preprocessing)
        top = min(self.top, len(names))
        batches, skipped = self.inference.map(
            lambda batch: tuple(network(batch[0]).softmax(1).topk(top)), images
        )
        probabilities, classes = (torch.cat(each).tolist() for each in zip(*batches, strict=True))
        kept = np.delete(np.arange(len(files)), skipped).tolist()
        return [
            {"file": str(files[row]), "classes": [names[c] for c in best], "probabilities": shares}
            for row, best, shares in zip(kept, classes, probabilities, strict=True)
        ]


def load_predictor(checkpoint: Path | str, device: str = "auto", **options: Any) -> ClassPredictor:
    """A function from images to their `classes`. `options` are this script's, such as `top`."""
    return ClassPredictor.load(Options, checkpoint, device, options)


def predict(options: Options) -> None:
    require(options.paths, "Name at least one image or folder, after the options.")
    require(options.plots or not options.label_maps, "--label-maps are drawn. Add --plots DIR.")
    files = expand_paths(options.paths, IMAGE_SUFFIXES)
    predictor = ClassPredictor(options)
    results = predictor.rows(files)

    publish_predictions(results, map(_describe, results), options.json)
    if options.plots:
        draw_maps(predictor.classifier, results, options, predictor.inference.device)


def _describe(result: dict[str, Any]) -> str:
    ranked = zip(result["classes"], result["probabilities"], strict=True)
    return f"{result['file']}: " + ", ".join(f"{readable(c)} {p:.3f}" for c, p in ranked)


def draw_maps(
    classifier: Trained, results: Sequence[Row], options: Options, device: torch.device
) -> None:
    """Write `STEM_labels.png` for each image: its stored map, or the model's with its result."""
    assert options.plots
    stored = open_label_maps(options.label_maps) if options.label_maps else None
    kind = Teacher if stored else usual_teacher(classifier)
    teacher, unique = kind(classifier, device), UniqueNames()
    for result in results:
        image = open_image(file := Path(result["file"]))
        if stored:
            maps, prediction = _stored_map(stored, file), []
            maps = maps.mT if options.transpose_maps else maps
        else:
            maps = teacher(torch.from_numpy(square(image, teacher.size))[None])[0].cpu()
            prediction = list(zip(result["classes"], result["probabilities"], strict=True))
        classes = stored.classes if stored else classifier.classes.names
        picture = options.plots / f"{unique(file.stem)}_labels.png"
        draw_label_map(image, maps, classes, picture, prediction)
    log.info(f"The pictures are in {options.plots}.")


def _stored_map(maps: LabelMaps, file: Path) -> Tensor:
    """Maps know an image by its path within the data set, which is some tail of this one."""
    parts = file.absolute().parts
    for start in range(1, len(parts)):
        if (found := maps.lookup("/".join(parts[start:]))) is not None:
            return found
    raise UserError(f"{maps.folder} has no map for {file}. Name an image that it was made for.")


if __name__ == "__main__":
    run_script(lambda: predict(parse_flags(Options)))
