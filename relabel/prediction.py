"""The work of predict.py: the likeliest classes of images, and pictures of their maps."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from common.images import open_image
from common.inference import Inference
from common.logs import log

from .dataset import CentreCrops
from .label_maps import LabelMaps, open_label_maps
from .model import Trained
from .plots import draw_label_map
from .teacher import Teacher, square


def likeliest_classes(
    classifier: Trained, files: list[Path], top: int, inference: Inference
) -> list[dict[str, Any]]:
    network, names = classifier.on(inference.device), classifier.classes.names
    images = CentreCrops(files, np.zeros(len(files), int), classifier.preprocessing)
    batches, skipped = inference.map(
        lambda batch: tuple(network(batch[0]).softmax(1).topk(min(top, len(names)))), images
    )
    probabilities, classes = (torch.cat(each).tolist() for each in zip(*batches, strict=True))
    kept = np.delete(np.arange(len(files)), skipped)
    return [
        {"file": str(files[index]), "classes": [names[c] for c in best], "probabilities": shares}
        for index, best, shares in zip(kept, classes, probabilities, strict=True)
    ]


def draw_maps(
    classifier: Trained,
    files: list[Path],
    folder: Path,
    device: torch.device,
    stored_maps: Path | None = None,
    transpose: bool = False,
) -> None:
    """Write `STEM_labels.png` for each image, from the stored maps or else from the model."""
    stored = open_label_maps(stored_maps) if stored_maps else None
    teacher, taken = Teacher(classifier, device), Counter[str]()
    for file in files:
        image = open_image(file)
        if stored:
            maps = _stored_map(stored, file).mT if transpose else _stored_map(stored, file)
        else:
            maps = teacher(torch.from_numpy(square(image, teacher.size))[None])[0].cpu()
        taken[file.stem] += 1
        name = file.stem if taken[file.stem] == 1 else f"{file.stem}~{taken[file.stem]}"
        classes = stored.classes if stored else classifier.classes.names
        draw_label_map(image, maps, classes, folder / f"{name}_labels.png")
    log.info(f"The pictures are in {folder}.")


def _stored_map(maps: LabelMaps, file: Path) -> Tensor:
    """Maps know an image by its path within the data set, which is some tail of this one."""
    parts = file.absolute().parts
    for start in range(1, len(parts)):
        if (found := maps.lookup("/".join(parts[start:]))) is not None:
            return found
    raise UserError(f"{maps.folder} has no map for {file}. Name an image that it was made for.")
