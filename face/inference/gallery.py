"""The faces in photos, and a gallery of known ones that is embedded once and kept up to date."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from common.doubts import anyway
from common.errors import UnreadableSample, name_some, require
from common.formats.cached import Arrays
from common.formats.folders import expand_paths, is_folder, require_folder, walk_files
from common.formats.images import IMAGE_SUFFIXES
from common.inference import skip_or_refuse
from common.logs import log, progress_bar
from common.metrics import nearest_rows
from common.scripts.gallery import names_in, read_gallery, update_gallery
from common.workers import in_threads

from ..metrics import Embedder, unit_length
from .photos import Aligner, Photos


class Face(NamedTuple):
    facts: dict[str, Any]
    """The file, the embedding's length, and what the detector found if it was asked."""
    direction: np.ndarray


def embed_photos(photos: Photos, embed: Embedder, every_face: bool = False) -> list[Face]:
    faces = list(_faces_in(photos, embed, every_face))
    was_searched = every_face and photos.detections  # then no face is an answer too
    require(faces or was_searched, "No photo could be used. Check the files that the log names.")
    return faces


def _faces_in(photos: Photos, embed: Embedder, every_face: bool = False) -> Iterator[Face]:
    """In this process, since what the detector finds is needed here."""

    def crops_of(index: int) -> tuple[list[np.ndarray], list[dict[str, Any]]] | UnreadableSample:
        try:
            return (crops := photos.crops(index, every_face)), photos.facts(index, crops)
        except UnreadableSample as error:
            return error

    size, device = embed.inference.batch_size, embed.inference.device
    batches = [range(len(photos))[at : at + size] for at in range(0, len(photos), size)]
    with closing(in_threads(crops_of, batches, device)) as cropped:
        for batch in progress_bar(cropped, total=len(batches), unit="batch"):
            facts, crops = list[dict[str, Any]](), list[np.ndarray]()
            for found in batch:
                if isinstance(found, UnreadableSample):
                    skip_or_refuse(found, embed.inference.skip_unreadable)
                else:
                    crops += found[0]
                    facts += found[1]
            for at in range(0, len(crops), size):
                yield from faces_of(facts[at : at + size], crops[at : at + size], embed)


def faces_of(
    facts: Sequence[dict[str, Any]], crops: Sequence[np.ndarray], embed: Embedder
) -> Iterator[Face]:
    vectors = embed.of_crops(crops)
    for known, vector, direction in zip(facts, vectors, unit_length(vectors), strict=True):
        yield Face(known | {"length": float(np.linalg.norm(vector))}, direction)


def crowded_photos(faces: Sequence[Face]) -> list[str]:
    return [facts["file"] for facts, _ in faces if facts.get("faces_in_photo", 1) > 1]


class Gallery(NamedTuple):
    files: Sequence[str]
    people: Sequence[str]
    directions: np.ndarray

    @classmethod
    def open(cls, path: Path, embed: Embedder, aligner: Aligner) -> Self:
        """A folder with a folder for each person, one photo, or a copy of a saved gallery."""
        if path.suffix.lower() == ".npz":
            saved, root = read_gallery(path, embed.identity(), "photo"), Path()
        elif is_folder(path):
            saved, root = _update(path, embed, aligner), path
        else:
            expand_paths([path], IMAGE_SUFFIXES)
            (face,) = embed_photos(Photos([str(path)], aligner), embed)
            require("flaw" not in face.facts, f"{path}: {face.facts.get('flaw')}. Enrol another.")
            return cls([str(path)], [path.absolute().parent.name], face.direction[None])
        names = names_in(saved)
        people = [n.partition("/")[0] if "/" in n else n.rpartition(".")[0] for n in names]
        prefix = "" if root == Path() else f"{root}/"
        return cls([prefix + name for name in names], people, saved["directions"])

    def nearest(self, directions: np.ndarray, top: int) -> Iterator[list[tuple[int, float]]]:
        """For each query, the positions and cosines of its nearest faces, the nearest first."""
        queries, known = torch.from_numpy(directions), torch.from_numpy(self.directions)
        cosines, positions = nearest_rows(queries, known, top)
        for row in map(zip, positions.tolist(), cosines.tolist()):
            yield sorted(row, key=lambda match: (-match[1], match[0]))


def _update(folder: Path, embed: Embedder, aligner: Aligner) -> Arrays:
    require_folder(folder)
    names = list(walk_files(folder, IMAGE_SUFFIXES))
    require(names, f"{folder} holds no photos. Give a folder with a folder for each person.")
    faces: list[Face] = []

    def embed_files(files: list[str]) -> Iterator[tuple[str, Arrays]]:
        given = {str(Path(file)): file for file in files}
        for face in _faces_in(Photos(files, aligner), embed):
            if flaw := face.facts.get("flaw"):
                log.warning(f"{face.facts['file']} is not enrolled: {flaw}.")
                continue
            faces.append(face)
            yield given[face.facts["file"]], {"directions": face.direction[None]}

    settings = aligner.settings + "with flaws" * anyway.get()
    saved = update_gallery(folder, names, embed.identity(), settings, embed_files, "photo")
    if crowded := crowded_photos(faces):
        log.warning(
            f"{name_some(crowded, 3)} in the gallery: there are several faces, and the "
            "central one is taken for that person. If it is another's, crop the photo."
        )
    return saved
