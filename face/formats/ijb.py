"""IJB-B and IJB-C, as InsightFace ships them: pairs of templates, each made of several faces."""

import math
from pathlib import Path

import numpy as np

from common.errors import UserError, require
from common.formats.folders import find_entry, is_folder, top_files, walk_files
from common.formats.lists import PATH_COLUMN
from common.formats.text import read_integer_table, read_rows
from common.metrics import Metrics

from ..metrics import Comparisons, Embedder, pair_cosines, unit_length
from .faces import FaceFiles, align

_MEMBERS = (
    ("name", *PATH_COLUMN),
    ("template", "templateid", "tid"),
    ("media", "mediaid", "mid", "sightingid"),
)


def is_ijb(folder: Path) -> bool:
    meta = find_entry(folder, "meta")
    names = top_files(meta, ("",)) if meta and is_folder(meta) else []
    return bool(find_entry(folder, "loose_crop")) or any(n.lower().startswith("ijb") for n in names)


class LooseCrops(FaceFiles):
    """Photos that are aligned as they are read, by their given landmarks."""

    def __init__(self, root: Path, paths: list[str], landmarks: np.ndarray) -> None:
        super().__init__(root, paths)
        self.landmarks = landmarks

    def __getitem__(self, index: int) -> np.ndarray:
        return align(np.array(self.open(index)), self.landmarks[index])


class TemplateSet:
    def __init__(self, root: Path) -> None:
        crops = find_entry(root, "loose_crop")
        if crops is None:
            raise UserError(f"{root} lacks IJB's loose_crop folder. Put it beside meta.")
        landmarks_path = _meta_file(root, "_name_5pts_score.txt")
        landmarks = dict(_named_rows(landmarks_path, 11, "a name, ten coordinates and a score"))
        members = _named_rows(
            _meta_file(root, "_face_tid_mid.txt"), 2, "name, template and media", *_MEMBERS
        )
        names = [name for name, _ in members]
        if unknown := next((name for name in names if name not in landmarks), None):
            raise UserError(f"{landmarks_path} has no row for {unknown}. Download it again.")
        values = np.array([landmarks[name] for name in names])
        self.faces = LooseCrops(crops, names, values[:, :10].reshape(-1, 5, 2))
        self.detector_scores = values[:, 10]

        templates, self.media = np.array([ids for _, ids in members], np.int64).T
        ids, self.first_faces, self.templates = np.unique(templates, True, True)
        pairs_path = _meta_file(root, "_template_pair_label.txt")
        table = read_integer_table(pairs_path, ("template1", "template2", "label"))
        self.pairs = np.searchsorted(ids, table[:, :2]).clip(max=len(ids) - 1).astype(np.int32)
        self.same = table[:, 2] == 1
        if len(lacking := table[:, :2][ids[self.pairs] != table[:, :2]]):
            raise UserError(
                f"{pairs_path} names template {lacking[0]}, which has no faces. "
                "Take all meta files from the same download."
            )

    def evaluate(self, embed: Embedder) -> tuple[Metrics, Comparisons]:
        vectors, readable = embed(self.faces)
        weights = self.detector_scores * readable
        pooled = pool_templates(vectors, weights, readable, self.templates, self.media)
        kept = np.asarray(pooled.any(1))[self.pairs].all(1)
        pairs = self.pairs[kept]
        cosines = pair_cosines(unit_length(pooled), pairs)
        shown = self.first_faces.astype(np.int32)[pairs]
        result = Comparisons(self.faces, shown, self.same[kept], cosines)
        metrics = {**result.roc_metrics(), "loss": result.loss(), "count": len(pairs)}
        if not readable.all():
            metrics |= {"skipped": int((~kept).sum()), "skipped_images": int((~readable).sum())}
        return metrics, result


def pool_templates(
    vectors: np.ndarray,
    weights: np.ndarray,
    counted: np.ndarray,
    templates: np.ndarray,
    media: np.ndarray,
) -> np.ndarray:
    """Weight each face, average within a media (a photo or a video), and sum within a template."""
    from scipy.sparse import csr_array

    _, groups = np.unique(np.stack([templates, media], 1), axis=0, return_inverse=True)
    groups = groups.ravel()
    shares = weights / np.bincount(groups, counted).clip(1)[groups]
    return csr_array((shares.astype(np.float32), (templates, np.arange(len(vectors))))) @ vectors


def _meta_file(root: Path, ending: str) -> Path:
    meta = find_entry(root, "meta")
    found = list(walk_files(meta, (ending,))) if meta else []
    if meta is None or len(found) != 1:
        raise UserError(
            f"{root / 'meta'} must hold one file named like ijbc{ending}, and holds {len(found)}. "
            "Give InsightFace's IJBB or IJBC folder."
        )
    return meta / found[0]


def _named_rows(
    path: Path, count: int, layout: str, *columns: tuple[str, ...]
) -> list[tuple[str, list[float]]]:
    rows = []
    for line, fields in read_rows(path, *columns):
        try:
            numbers = [float(field) for field in fields[-count:]]
        except ValueError:
            numbers = [math.nan]
        require(
            len(fields) > count and all(map(math.isfinite, numbers)),
            f"{path}, line {line}: cannot read `{' '.join(fields)[:120]}`. Write {layout}.",
        )
        rows.append((" ".join(fields[:-count]), numbers))
    require(rows, f"{path} has no rows. Download it again.")
    return rows
