"""How sharp a set of maps is, how it agrees with the folders, and which images look mislabelled."""

from pathlib import Path

import numpy as np
import torch

from common.files import write_csv, write_json
from common.formats.lists import LabelledFiles
from common.logs import log
from common.results import Metrics

from .formats.label_maps import FORMAT_VERSION, LabelMaps
from .label_pooling import pool_labels

_BATCH = 512
_BLUNT = 0.2


def report_on_maps(maps: LabelMaps, files: LabelledFiles, out: Path) -> Metrics:
    """Log the figures, and write `report.json` and `suspects.csv`. All use whole-image targets."""
    results = []
    for start in range(0, len(files), _BATCH):
        samples = np.arange(start, min(start + _BATCH, len(files)))
        whole = torch.tensor([0.0, 0.0, 1.0, 1.0]).expand(len(samples), 4)
        targets = pool_labels(maps.read(samples), whole, len(files.classes)).numpy()
        own = targets[np.arange(len(samples)), files.labels[samples]]
        results.append((targets.argmax(1), targets.max(1), own))
    best, of_best, of_own = map(np.concatenate, zip(*results, strict=True))

    suspects = np.flatnonzero(best != files.labels)
    suspects = suspects[np.argsort((of_own - of_best)[suspects], kind="stable")]
    write_csv(
        out / "suspects.csv",
        ["file", "folder_class", "folder_probability", "map_class", "map_probability"],
        (
            [
                *(files.paths[i], files.classes[files.labels[i]], round(float(of_own[i]), 4)),
                *(files.classes[best[i]], round(float(of_best[i]), 4)),
            ]
            for i in suspects.tolist()
        ),
    )
    agreement, sharpness = 1 - len(suspects) / len(files), float(of_best.mean())
    report = {"count": len(files), "agreement": agreement, "sharpness": sharpness}
    write_json(out / "report.json", {"format_version": FORMAT_VERSION, **report})
    log.info(
        f"{len(files):,} maps are in {out}. Their whole-image label is the folder's for "
        f"{agreement:.1%} of the images, and its probability averages {sharpness:.3f}."
    )
    log.info(f"{out / 'suspects.csv'} lists the other {len(suspects):,}, the most doubtful first.")
    if sharpness < _BLUNT:
        log.warning(
            "These targets are nearly flat. Try a --temperature below 1, or another teacher."
        )
    return report
