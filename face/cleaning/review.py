"""Ranking a set's suspects, deciding what is removed, and writing the rest as a training set."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from common.errors import UserError, require
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import read_labelled_list
from common.logs import log
from common.metrics import Metrics
from common.results import write_csv

from ..formats.faces import FaceFiles
from ..formats.insightface import write_recordio
from ..formats.people import People
from ..inference.plots import Tile, draw_tiles
from .centres import Centres, Fits, Pairs, Parts, best_in_each, group_people

RESULTS = (
    "suspects.png",
    "clean.csv",
    *(f"suspect_{of}.csv" for of in ("images", "names", "overlap")),
)
_BORDERLINE = 50
"""So many suspects of each kind are listed beyond those that are removed."""


def review(
    people: People,
    parts: Parts,
    tests: Mapping[str, tuple[People, Tensor]],
    out: Path,
    min_fit: float,
    same_person: float,
) -> Metrics:
    """`tests` come with their unit embeddings. Returns the counts."""
    centres = Centres(parts, people.labels, len(people.names))
    twins = centres.alike_people(same_person)
    groups = group_people(twins, same_person, len(people.names))
    fits = centres.fits(groups)
    lead = np.nan_to_num(fits.own - np.fmax(fits.other, min_fit), nan=np.inf)
    shared = {
        name: centres.nearest_among(known, test.labels) for name, (test, known) in tests.items()
    }

    # Of one person's names, the largest stays. Merging two strangers would do more harm.
    stays = np.zeros(len(people.names), bool)
    stays[best_in_each(groups, np.bincount(people.labels))] = True
    in_tests = np.zeros(len(people.names), bool)
    for pairs in shared.values():
        in_tests |= np.isin(groups, groups[pairs.first[pairs.cosines >= same_person]])
    kept = centres.readable & (lead >= 0) & (stays & ~in_tests)[people.labels]

    suspects = _Suspects(people, fits, out)
    suspects.list_images(lead)
    suspects.list_twins(twins, same_person, stays)
    suspects.list_shared({name: (tests[name][0], shared[name]) for name in tests}, same_person)
    draw_tiles(suspects.tiles, out / "suspects.png")
    log.info(f"{out} has the suspects, the worst first. Look at suspects.png before you train.")
    require(kept.any(), "No image would be left. Raise --same-person, or lower --min-fit.")
    log.info(f"The {kept.sum():,} other images are the set --data {_write_set(people, kept, out)}")
    if kept.mean() < 0.5:
        log.warning(
            "Most images are removed. If the suspects look right to stay, this model is too weak "
            "for these faces: use another, raise --same-person, or lower --min-fit."
        )
    return {
        "count": len(kept),
        "misfit_images": int((lead < 0).sum()),
        "second_names": int((~stays).sum()),
        "people_in_tests": int(in_tests.sum()),
        "skipped_images": int((~centres.readable).sum()),
        "kept": int(kept.sum()),
    }


class _Suspects:
    """Writes a CSV file of each kind, and collects their pictures."""

    def __init__(self, people: People, fits: Fits, out: Path) -> None:
        self._people, self._fits, self._out = people, fits, out
        self._typical = best_in_each(people.labels, np.nan_to_num(fits.own, nan=-2))
        self.tiles: dict[str, list[Tile]] = {}

    def list_images(self, lead: np.ndarray) -> None:
        faces, names, (own, other, rival) = self._people.faces, self._people.names, self._fits
        rows, tiles = [], []
        for image in np.argsort(lead, kind="stable")[: (lead < 0).sum() + _BORDERLINE].tolist():
            if np.isinf(lead[image]):
                break
            both = [p for p in (self._people.labels[image], rival[image]) if p >= 0]
            cosines = [f"{cosine:.3f}" for cosine in (own[image], other[image])[: len(both)]]
            other_cells = (names[both[1]], float(cosines[1])) if len(both) > 1 else ("", "")
            removed = "yes" if lead[image] < 0 else "no"
            rows.append(
                (faces.name(image), names[both[0]], float(cosines[0]), *other_cells, removed)
            )
            shown = [(faces, image), *((faces, self._typical[p]) for p in both)]
            captions = [Path(faces.name(image)).name, " or ".join(names[p] for p in both)]
            tiles.append(Tile(shown, " against ".join(cosines), captions))
        header = ("file", "person", "cosine", "nearest_other", "other_cosine", "removed")
        write_csv(self._out / "suspect_images.csv", header, rows)
        self.tiles["An image, the person that it is filed under, and the nearest other"] = tiles

    def list_twins(self, twins: Pairs, least: float, stays: np.ndarray) -> None:
        names, rows, tiles = self._people.names, [], []
        for first, second, cosine in _listed(twins, least):
            first, second = (second, first) if stays[second] > stays[first] else (first, second)
            rows.append(
                (names[first], names[second], round(cosine, 3), "yes" if cosine >= least else "no")
            )
            shown = [(self._people.faces, self._typical[p]) for p in (first, second)]
            tiles.append(Tile(shown, f"cosine {cosine:.2f}", [names[first], names[second]]))
        header = ("person", "other_name", "cosine", "removed")
        write_csv(self._out / "suspect_names.csv", header, rows)
        self.tiles["One person under two names?"] = tiles

    def list_shared(self, tests: Mapping[str, tuple[People, Pairs]], least: float) -> None:
        rows = []
        for name, (test, pairs) in tests.items():
            first_image = np.unique(test.labels, return_index=True)[1]
            tiles = self.tiles[f"In {name} too?"] = []
            for own, other, cosine in _listed(pairs, least):
                both = [self._people.names[own], test.names[other]]
                rows.append(
                    (both[0], name, both[1], round(cosine, 3), "yes" if cosine >= least else "no")
                )
                shown = [(self._people.faces, self._typical[own]), (test.faces, first_image[other])]
                tiles.append(Tile(shown, f"cosine {cosine:.2f}", both))
        header = ("person", "test_set", "test_person", "cosine", "removed")
        write_csv(self._out / "suspect_overlap.csv", header, sorted(rows, key=lambda row: -row[3]))


def _listed(pairs: Pairs, least: float) -> Iterator[tuple[int, int, float]]:
    count = (pairs.cosines >= least).sum() + _BORDERLINE
    return zip(*(each[:count].tolist() for each in pairs), strict=True)


def _write_set(people: People, kept: np.ndarray, out: Path) -> Path:
    faces, images = people.faces, np.flatnonzero(kept)
    if not isinstance(faces, FaceFiles):  # a list cannot name a record
        images = images[np.argsort(people.labels[images], kind="stable")]
        by_person = np.split(images, np.flatnonzero(np.diff(people.labels[images])) + 1)
        records: list = [map(faces.source, each.tolist()) for each in by_person]
        write_recordio(out, records)
        return out / "train.rec"

    def write(names: list[str]) -> None:
        rows = ((os.path.abspath(faces.name(i)), names[people.labels[i]]) for i in images.tolist())  # noqa: PTH100
        write_csv(path, ("path", "label"), rows)

    path = out / "clean.csv"
    write(people.names)
    with contextlib.suppress(UserError):
        found = read_labelled_list(path, IMAGE_SUFFIXES)
        if (len(found), len(found.classes)) == (len(images), len(np.unique(people.labels[images]))):
            return path
    log.info("A list cannot tell these people apart by their names, so they get numbers.")
    write(list(map(str, range(len(people.names)))))
    return path
