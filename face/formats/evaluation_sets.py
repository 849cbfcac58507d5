"""Recognising an evaluation set from its path."""

from collections.abc import Sequence
from pathlib import Path

from common.errors import require
from common.formats.folders import exists, find_entry, is_folder
from common.formats.images import IMAGE_SUFFIXES
from common.formats.text import read_table_lines
from common.logs import log
from common.metrics import name_sets

from ..metrics import EvaluationSet
from .ijb import TemplateSet, is_ijb
from .pair_lists import read_image_pairs
from .pairs import PairSet, pairs_from_bin, pairs_from_images, pairs_from_people, pairs_from_text
from .people import open_people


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
            pairs.faces.warn_if_unaligned()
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
        return pairs_from_bin(path)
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
