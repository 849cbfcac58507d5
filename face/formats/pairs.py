"""Recognising an evaluation set, and reading its pairs or drawing them from people."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.doubts import doubt
from common.errors import UserError, require
from common.formats.folders import exists, find_entry, is_folder, walk_files
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import missing_files
from common.formats.text import read_rows, read_table_lines, whole_number
from common.logs import log
from common.metrics import Metrics, name_sets
from common.seeds import Stream, generator

from ..metrics import (
    Comparisons,
    Embedder,
    cross_validate,
    fold_order,
    pair_cosines,
    unit_length,
)
from .faces import EncodedFaces, FaceFiles, Faces, SomeFaces
from .ijb import TemplateSet, is_ijb
from .insightface import read_bin
from .pair_lists import ListedPair, read_image_pairs
from .people import People, open_people

_MOST_DRAWN_OF_EACH_KIND = 3000  # as in LFW


@dataclass(frozen=True)
class PairSet:
    faces: Faces
    pairs: np.ndarray
    """(N, 2) positions in `faces`."""
    same: np.ndarray

    def evaluate(self, embed: Embedder) -> tuple[Metrics, Comparisons]:
        vectors, readable = embed(self.faces)
        kept = readable[self.pairs].all(1)
        require(kept.any(), "No pair has two readable images. Check the files that the log names.")
        pairs, same = self.pairs[kept], self.same[kept]
        result = Comparisons(self.faces, pairs, same, pair_cosines(unit_length(vectors), pairs))
        order = fold_order(same)
        accuracies, thresholds = cross_validate(2 - 2 * result.cosines[order], same[order])
        metrics = {
            "accuracy": float(accuracies.mean()),
            "accuracy_std": float(accuracies.std()),
            "threshold": float(thresholds.mean()),
            **result.roc_metrics(),
            "loss": result.loss(),
            "count": len(pairs),
        }
        return metrics | ({} if kept.all() else {"skipped": int((~kept).sum())}), result


EvaluationSet = PairSet | TemplateSet


def pairs_from_images(path: Path, root: Path, listed: list[ListedPair]) -> PairSet:
    """From a list that names the images themselves, by their paths from `root`."""
    names, pairs = np.unique([(first, second) for first, second, _ in listed], return_inverse=True)
    if not any(exists(root / first) for first, _, _ in listed[:: max(1, len(listed) // 20)]):
        raise missing_files(path, root, listed[0][0])
    same = np.array([is_same for _, _, is_same in listed])
    return PairSet(FaceFiles(root, names.tolist()), pairs.reshape(-1, 2), same)


def pairs_from_text(path: Path, root: Path, allow_missing: bool = False) -> PairSet:
    """Read rows of `name i j` or `name i other j`. An image is `root/name/name_000i.jpg`."""

    @functools.cache
    def photos(person: str) -> dict[str, str]:
        folder = find_entry(root, person)
        files = walk_files(folder, IMAGE_SUFFIXES) if folder and is_folder(folder) else []
        return {Path(file).stem.lower(): f"{(folder or root).name}/{file}" for file in files}

    files: dict[str, int] = {}
    positions, same, announced = [], list[bool](), None
    for line, fields in _pair_rows(path):
        numbers = [whole_number(field) for field in fields]
        if not same and announced is None and len(fields) <= 2 and None not in numbers:
            announced = 2 * int(np.prod(np.array(numbers, float)))
            continue
        both = _parse_pair(fields, f"{path}, line {line}")
        for person, number in both:
            stem = f"{person}_{number:04d}"
            file = photos(person).get(stem.lower())
            require(
                file or allow_missing,
                f"{path}, line {line}: no image {person}/{stem}.jpg in {root}. Pass the folder "
                "that holds the people's folders as --image-root, or add --skip-unreadable.",
            )
            positions.append(files.setdefault(file or f"{person}/{stem}.jpg", len(files)))
        same.append(both[0][0].lower() == both[1][0].lower())

    require(same, f"{path} lists no pairs. Write rows of `name 1 2` or `name 1 other 2`.")
    if announced and announced > len(same) and announced != 2 * len(same):
        doubt(f"{path} announces {announced:,} pairs but lists {len(same):,}. Download it again.")
    return PairSet(FaceFiles(root, list(files)), np.reshape(positions, (-1, 2)), np.array(same))


def _pair_rows(path: Path) -> list[tuple[int, list[str]]]:
    """A header may give the columns in another order. Pairs of one person need only one name."""
    names = [("name1", "person1", "name", "person"), ("name2", "person2")]
    numbers = [tuple(f"{word}{n}" for word in ("imagenum", "number", "image")) for n in (1, 2)]
    rows = list(read_rows(path, names[0], numbers[0], names[1], numbers[1]))
    if all(len(fields) == 3 for _, fields in rows):
        rows = list(read_rows(path, names[0], *numbers))
    return rows


def _parse_pair(fields: list[str], where: str) -> list[tuple[str, int]]:
    # Where spaces separate the fields, a name with spaces arrives as several words.
    joined: list[str] = []
    for is_word, group in itertools.groupby(
        filter(None, fields), lambda f: whole_number(f) is None
    ):
        run = list(group)
        joined += [" ".join(run)] if is_word else run
    if len(joined) == 3:
        joined.insert(2, joined[0])
    if len(joined) == 4:
        first, second = whole_number(joined[1]), whole_number(joined[3])
        if first is not None and second is not None:
            return [(joined[0], first), (joined[2], second)]
    raise UserError(
        f"{where}: cannot read `{' '.join(fields)[:120]}`. Write `name 1 2` for two photos of one "
        "person, or `name 1 other 2` for two people."
    )


def pairs_from_people(people: People, source: str) -> PairSet:
    """Draw as many same as different pairs, alternating, and the same ones every time."""
    counts = np.bincount(people.labels)
    require(
        len(counts) >= 2 and counts.max() >= 2,
        f"{source} gives no pairs to verify. It needs two people, one of them with two photos.",
    )
    rng, draws = generator(0, Stream.SPLIT, 1), 10 * _MOST_DRAWN_OF_EACH_KIND
    by_person = np.argsort(people.labels, kind="stable")
    person, starts = people.labels[by_person], np.cumsum(counts) - counts

    first = rng.choice(np.flatnonzero(counts[person] > 1), draws)
    size, start = counts[person[first]], starts[person[first]]
    same = np.stack([first, start + (first - start + rng.integers(1, size)) % size], 1)
    first = rng.integers(len(person), size=draws)
    size, start = counts[person[first]], starts[person[first]]
    different = np.stack([first, (start + rng.integers(size, len(person))) % len(person)], 1)

    kinds = [rng.permutation(np.unique(np.sort(kind, 1), axis=0)) for kind in (same, different)]
    each = min(_MOST_DRAWN_OF_EACH_KIND, *map(len, kinds))
    drawn = by_person[np.stack([kind[:each] for kind in kinds], 1)]
    used, pairs = np.unique(drawn, return_inverse=True)
    return PairSet(
        SomeFaces(people.faces, used), pairs.reshape(-1, 2), np.tile([True, False], each)
    )


def open_evaluation_sets(
    paths: Sequence[Path], image_root: Path | None = None, allow_missing: bool = False
) -> dict[str, EvaluationSet]:
    """Open `.bin` files, pair lists, IJB folders, or any training format to draw pairs from."""
    sets: dict[str, EvaluationSet] = {}
    for name, path in name_sets(paths).items():
        require(exists(path), f"No file or folder {path}. Check the path.")
        protocol = next(
            (up for up in (path, *path.parents) if up.name == "Protocol"), path / "Protocol"
        )
        require(
            not exists(protocol / "Pair_list_F.txt"),
            f"{path} is CFP as it is downloaded, whose protocol is not read. Use InsightFace's "
            "cfp_fp.bin or cfp_ff.bin.",
        )
        if is_folder(path) and is_ijb(path):
            sets[name] = TemplateSet(path)
        else:
            sets[name] = pairs = _open_pairs(path, image_root, allow_missing)
            pairs.faces.check_aligned()
            if pairs.same.all() or not pairs.same.any():
                log.warning(f"{path} has pairs of one kind only, so it has no AUC and no TAR.")
    return sets


def _open_pairs(path: Path, image_root: Path | None, allow_missing: bool) -> PairSet:
    listed, root = None, image_root or path.parent
    if is_folder(path):
        listed = find_entry(path, "pairs.txt") or find_entry(path, "pairs.csv")
        root = image_root or path
    elif path.suffix.lower() == ".bin":
        if image_root:
            log.warning(f"--image-root is ignored for {path}, which holds its images.")
        images, same = read_bin(path)
        return PairSet(EncodedFaces(path, images), np.arange(len(images)).reshape(-1, 2), same)
    elif path.suffix.lower() not in (".rec", ".idx", *IMAGE_SUFFIXES):
        listed = path
    if listed and not _names_images(listed):
        return pairs_from_text(listed, root, allow_missing)
    if listed and (rows := read_image_pairs(listed)):
        return pairs_from_images(listed, root, rows)
    if image_root and is_folder(path):
        log.warning(f"--image-root is ignored for {path}, which has no pairs.txt.")
    pairs = pairs_from_people(open_people(path, image_root), str(path))
    log.info(f"{path} has no pairs.txt, so {len(pairs.same):,} pairs are drawn from its people.")
    return pairs


def _names_images(path: Path) -> bool:
    """A list of `path label` lines does; LFW's list of pairs names people."""
    head = " ".join(
        line.lower() for (_, line), _ in zip(read_table_lines(path), range(10), strict=False)
    )
    return any(suffix in head for suffix in IMAGE_SUFFIXES)
