"""How sharp and how local a set of maps is, and which images it finds mislabelled."""

import contextlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.errors import UnreadableSample, name_some
from common.files import as_json, is_record
from common.formats.images import open_image
from common.formats.lists import LabelledFiles
from common.logs import log
from common.results import claim, write_csv, write_result

from ..formats.label_files import has_labels
from ..formats.label_maps import FORMAT_VERSION, LabelMaps, PackedMaps
from ..inference.plots import Suspect, draw_suspects
from ..label_pooling import pool_labels, whole_images
from ..teacher import Teacher, square

_BATCH = 512
_BLUNT = 0.2
_LEAST_SAMPLE, _MOST_SAMPLE = 16, 128
_ON_THE_SHEET = 40
_FLAT = 0.1
"""A map is flat if no more than this share of its cells differ from its commonest class."""


def teacher_sharpness(teacher: Teacher, classes: int, files: LabelledFiles) -> float | None:
    """The mean peak of whole-image targets over all of a teacher's classes, on a sample."""
    passes = min(_MOST_SAMPLE, max(_LEAST_SAMPLE, len(files) * teacher.passes // 10))
    peaks, count = [], -(-passes // teacher.passes)
    for sample in np.unique(np.linspace(0, len(files) - 1, count).astype(int)).tolist():
        with contextlib.suppress(UnreadableSample):  # it has been named already
            pixels = torch.from_numpy(square(open_image(files.path(sample)), teacher.size))
            maps = teacher(pixels[None]).cpu()
            peaks.append(float(pool_labels(maps, whole_images(maps), classes).max()))
    return float(np.mean(peaks)) if peaks else None


def localities(maps: Tensor) -> Tensor:
    """For each map, the share of its cells whose best class is not its commonest one."""
    best = maps[:, 1].gather(1, maps[:, 0].argmax(1, keepdim=True)).flatten(1)
    return (best != best.mode(1, keepdim=True).values).float().mean(1)


def report_on_maps(
    maps: LabelMaps, files: LabelledFiles, out: Path, over_all_classes: float | None
) -> None:
    """Log the figures, and write `report.json`, with the suspects or else the images' labels."""
    results = []
    for start in range(0, len(files), _BATCH):
        samples = np.arange(start, min(start + _BATCH, len(files)))
        batch = maps.read(samples)
        targets = pool_labels(batch, whole_images(batch), len(files.classes)).numpy()
        own = targets[np.arange(len(samples)), files.labels[samples]]
        results.append((targets.argmax(1), targets.max(1), own, localities(batch).numpy()))
    best, of_best, of_own, local = map(np.concatenate, zip(*results, strict=True))

    sharpness = float(of_best.mean())
    of_all = sharpness if over_all_classes is None else over_all_classes
    report = {"count": len(files), "sharpness": sharpness, "sharpness_all_classes": of_all}
    report |= {"locality": float(local.mean()), "flat_maps": float((local <= _FLAT).mean())}
    also = "" if over_all_classes is None else f", or {of_all:.3f} among all the teacher's classes"
    log.info(
        f"{len(files):,} maps are in {out}. Their whole-image label's probability averages "
        f"{sharpness:.3f}{also}. {report['locality']:.0%} of the cells differ from their map's "
        "commonest class."
    )
    if has_labels(files):
        report["agreement"] = float((best == files.labels).mean())
        _write_suspects(files, best, of_best, of_own, out)
    else:
        _write_labels(files, best, of_best, out)
    if is_record(path := out / "report.json"):
        claim(path)
    write_result(path, as_json({"format_version": FORMAT_VERSION, **report}), is_report=True)
    if min(sharpness, of_all) < _BLUNT:
        log.warning(
            "This teacher's targets are nearly flat. Try a --size near its training size, a "
            "--temperature below 1, or another teacher."
        )
    if report["flat_maps"] > 0.5:
        flat = f"{report['flat_maps']:.0%} of the maps say the same nearly everywhere"
        if isinstance(maps, PackedMaps) and {"crops", "patches"} & {
            *maps.manifest.get("settings", ())
        }:
            log.info(f"{flat}: all parts of those images show one class.")
        else:
            log.warning(
                f"{flat}, so a crop gets its whole image's label. Unless one thing fills each "
                "image, make maps in a new --out, with a --teacher and --method crops."
            )


def _write_suspects(
    files: LabelledFiles, best: np.ndarray, of_best: np.ndarray, of_own: np.ndarray, out: Path
) -> None:
    others = np.flatnonzero(best != files.labels)
    # By the odds against the label. A difference would put first whatever the teacher is sure of.
    suspects = [
        Suspect(
            file=files.paths[i],
            folder_class=files.classes[files.labels[i]],
            folder_probability=round(float(of_own[i]), 4),
            map_class=files.classes[best[i]],
            map_probability=round(float(of_best[i]), 4),
        )
        for i in others[np.argsort((of_own / of_best)[others], kind="stable")].tolist()
    ]
    write_csv(out / "suspects.csv", Suspect._fields, suspects, is_report=True)
    draw_suspects(suspects[:_ON_THE_SHEET], files.root, out / "suspects.png")
    log.info(f"{1 - len(others) / len(files):.1%} of the images have the label of their map.")
    if suspects:
        log.info(
            f"{out / 'suspects.csv'} lists the other {len(suspects):,}, the most doubtful first, "
            "and suspects.png shows the first of them."
        )


def _write_labels(files: LabelledFiles, best: np.ndarray, of_best: np.ndarray, out: Path) -> None:
    known = np.flatnonzero(of_best > 1.001 / len(files.classes)).tolist()  # not the skipped images
    rows = ((files.paths[i], files.classes[best[i]], f"{of_best[i]:.4f}") for i in known)
    write_csv(out / "model_labels.csv", ("image", "label", "probability"), rows, is_report=True)
    log.info(f"{out / 'model_labels.csv'} has each image's label.")
    if unused := sorted(
        set(files.classes) - {files.classes[index] for index in np.unique(best[known])}
    ):
        log.warning(
            f"No image is labelled {name_some(unused)}. A description in --classes may help."
        )
