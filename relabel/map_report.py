"""How sharp a set of maps is, how it agrees with the folders, and which images look mislabelled."""

import contextlib
from pathlib import Path

import numpy as np
import torch

from common.errors import UnreadableSample
from common.files import write_csv, write_json
from common.formats.images import open_image
from common.formats.lists import LabelledFiles
from common.logs import log
from common.results import Metrics

from .formats.label_maps import FORMAT_VERSION, LabelMaps
from .label_pooling import pool_labels
from .plots import Suspect, draw_suspects
from .teacher import Teacher, square

_BATCH = 512
_BLUNT = 0.2
_SAMPLE = 128
_ON_THE_SHEET = 40
_WHOLE = torch.tensor([[0.0, 0.0, 1.0, 1.0]])


def teacher_sharpness(teacher: Teacher, classes: int, files: LabelledFiles) -> float | None:
    """The mean peak of whole-image targets over all of a teacher's classes, on a sample."""
    peaks = []
    for sample in np.unique(np.linspace(0, len(files) - 1, _SAMPLE).astype(int)).tolist():
        with contextlib.suppress(UnreadableSample):  # it has been named already
            pixels = torch.from_numpy(square(open_image(files.path(sample)), teacher.size))
            peaks.append(float(pool_labels(teacher(pixels[None]).cpu(), _WHOLE, classes).max()))
    return float(np.mean(peaks)) if peaks else None


def report_on_maps(
    maps: LabelMaps, files: LabelledFiles, out: Path, over_all_classes: float | None = None
) -> Metrics:
    """Log the figures, and write `report.json` and the suspects. All use whole-image targets."""
    results = []
    for start in range(0, len(files), _BATCH):
        samples = np.arange(start, min(start + _BATCH, len(files)))
        whole = _WHOLE.expand(len(samples), 4)
        targets = pool_labels(maps.read(samples), whole, len(files.classes)).numpy()
        own = targets[np.arange(len(samples)), files.labels[samples]]
        results.append((targets.argmax(1), targets.max(1), own))
    best, of_best, of_own = map(np.concatenate, zip(*results, strict=True))

    others = np.flatnonzero(best != files.labels)
    # By the odds against the label. A difference would put first whatever the teacher is sure of.
    suspects = [
        Suspect(
            *(files.paths[i], files.classes[files.labels[i]], round(float(of_own[i]), 4)),
            *(files.classes[best[i]], round(float(of_best[i]), 4)),
        )
        for i in others[np.argsort((of_own / of_best)[others], kind="stable")].tolist()
    ]
    write_csv(out / "suspects.csv", Suspect._fields, suspects)
    draw_suspects(suspects[:_ON_THE_SHEET], files.root, out / "suspects.png")

    agreement, sharpness = 1 - len(suspects) / len(files), float(of_best.mean())
    of_all = sharpness if over_all_classes is None else over_all_classes
    report = {"count": len(files), "agreement": agreement, "sharpness": sharpness}
    report["sharpness_all_classes"] = of_all
    write_json(out / "report.json", {"format_version": FORMAT_VERSION, **report})
    also = "" if over_all_classes is None else f", or {of_all:.3f} among all the teacher's classes"
    log.info(
        f"{len(files):,} maps are in {out}. Their whole-image label is the folder's for "
        f"{agreement:.1%} of the images, and its probability averages {sharpness:.3f}{also}."
    )
    if suspects:
        log.info(
            f"{out / 'suspects.csv'} lists the other {len(suspects):,}, the most doubtful first, "
            "and suspects.png shows the first of them."
        )
    if min(sharpness, of_all) < _BLUNT:
        log.warning(
            "This teacher's targets are nearly flat. Try a --size near its training size, a "
            "--temperature below 1, or another teacher."
        )
    return report
