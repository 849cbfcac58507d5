"""What can be asked of photos' embeddings: the vectors, a comparison, or a gallery search."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .model import Embedder, unit_length
from .photos import Photos

Result = tuple[str, dict[str, Any]]
"""A readable line, and the same for JSON."""


class Face(NamedTuple):
    facts: dict[str, Any]
    """The file, and where the detector found the face if it was asked."""
    direction: np.ndarray


def embed_photos(photos: Photos, embed: Embedder) -> list[Face]:
    vectors, readable = embed(photos)
    directions, faces = unit_length(vectors), []
    for index in np.flatnonzero(readable).tolist():
        facts: dict[str, Any] = {"file": photos.name(index)}
        if found := photos.detections.get(index):
            facts |= {"box": found[0].box.round(1).tolist(), "faces_in_photo": len(found)}
        faces.append(Face(facts, directions[index]))
    return faces


def describe(faces: list[Face]) -> Iterator[Result]:
    for facts, direction in faces:
        start = " ".join(f"{value:+.3f}" for value in direction[:4])
        line = f"{facts['file']}: {start} ... ({len(direction)} values; --json writes them all)"
        yield line, facts | {"embedding": direction.tolist()}


def compare(faces: list[Face], threshold: float) -> Iterator[Result]:
    """The first face against each of the others."""
    first, *others = faces
    for other in others:
        verdict = _verdict(first.direction @ other.direction, threshold)
        line = f"{first.facts['file']} and {other.facts['file']}: {_words(verdict)}"
        yield line, first.facts | {"other": other.facts["file"], **verdict, "threshold": threshold}


def search(faces: list[Face], gallery: list[Face], threshold: float, top: int) -> Iterator[Result]:
    """Each face's nearest faces in a gallery. A match's person is the name of its folder."""
    directions = np.stack([face.direction for face in gallery])
    for facts, direction in faces:
        cosines = directions @ direction
        matches = []
        for index in np.argsort(-cosines, kind="stable")[:top]:
            file = gallery[index].facts["file"]
            person = Path(file).absolute().parent.name
            matches.append({"file": file, "person": person, **_verdict(cosines[index], threshold)})
        lines = [f"{facts['file']}:", *(f"  {match['file']}: {_words(match)}" for match in matches)]
        yield "\n".join(lines), facts | {"matches": matches, "threshold": threshold}


def _verdict(cosine: float, threshold: float) -> dict[str, Any]:
    distance = max(0.0, 2 - 2 * float(cosine))
    return {"cosine": float(cosine), "distance": distance, "same": distance < threshold}


def _words(verdict: dict[str, Any]) -> str:
    answer = "the same person" if verdict["same"] else "different people"
    return f"{answer} (cosine {verdict['cosine']:.3f}, distance {verdict['distance']:.3f})"
