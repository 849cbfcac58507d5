"""The faces in a photo, whichever way up they are, and whether each can be judged."""

import cv2
import numpy as np

from common.scripts.detection import SAME_FACE, Detection, Detector, overlap

from ..formats.faces import SIZE, TEMPLATE, align, back_to_photo, similarity_transform

# YuNet also finds a turned face, with the landmarks of an upright one. Its score tells: on CFP it
# was at most 0.92, and for a portrait always 0.04 or more below that of the same face upright.
_SURELY_UPRIGHT, _GAIN, _LEAST_TURNED = 0.92, 0.02, 0.85
_THUMBNAIL, _REFINEMENTS, _BORDER = 96, 2, 40
_UPRIGHT = 4
"""Degrees. Three in four of LFW's faces lie within it."""
_FAR_SMALLER = 0.25
"""Of the largest face's area."""
_LEAST_DETAIL = 0.115
"""CFP's portraits have 0.15 or more. Below this, strangers begin to look alike to SFace."""
_LEAST_SCORE = 0.8


def find_faces(detect: Detector, pixels: np.ndarray, every_face: bool) -> list[Detection]:
    """The main face comes first. Only its landmarks are refined, unless all are wanted."""
    wanted = slice(None if every_face else 1)
    faces = _main_first(detect(pixels, every_face), pixels)
    unsure = [face for face in faces[wanted] if face.score <= _SURELY_UPRIGHT]
    likely = {_likeliest_turn(detect, pixels, face) for face in unsure} if faces else {1, 2, 3}
    for turns in sorted(likely - {0}):
        for face in _detect_turned(detect, pixels, turns, every_face):
            is_same = [overlap(face.box, other.box) >= SAME_FACE for other in faces]
            rivals = [f.score + _GAIN for f, same in zip(faces, is_same, strict=True) if same]
            if face.score >= max([_LEAST_TURNED, *rivals]):
                faces = [f for f, same in zip(faces, is_same, strict=True) if not same] + [face]
        faces = _main_first(faces, pixels)
    faces[wanted] = [_refine(detect, pixels, face) for face in faces[wanted]]
    return faces


def _main_first(faces: list[Detection], pixels: np.ndarray) -> list[Detection]:
    """From the middle outwards, but far smaller faces last."""
    largest = max((face.box[2:].prod() for face in faces), default=0)

    def order(face: Detection) -> tuple[bool, float]:
        offset = face.box[:2] + face.box[2:] / 2 - np.array(pixels.shape[1::-1]) / 2
        return face.box[2:].prod() < _FAR_SMALLER * largest, float(offset @ offset)

    return sorted(faces, key=order)


def _likeliest_turn(detect: Detector, pixels: np.ndarray, face: Detection) -> int:
    """From a thumbnail, which is quicker to search than the photo."""
    scale = _THUMBNAIL / (1.5 * face.box[2:].max())
    shift = _THUMBNAIL / 2 - scale * (face.box[:2] + face.box[2:] / 2)
    small = cv2.warpAffine(pixels, np.c_[scale * np.eye(2), shift], (_THUMBNAIL,) * 2)
    found = (detect(np.ascontiguousarray(np.rot90(small, turns))) for turns in range(4))
    return int(np.argmax([max((each.score for each in faces), default=0) for faces in found]))


def _detect_turned(
    detect: Detector, pixels: np.ndarray, turns: int, every_size: bool
) -> list[Detection]:
    """After so many quarter turns to the left, but in the photo's own coordinates."""
    code = (cv2.ROTATE_90_COUNTERCLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_CLOCKWISE)[turns - 1]
    turned, faces = cv2.rotate(pixels, code), []
    middle, turned_middle = (np.array(each.shape[1::-1]) / 2 for each in (pixels, turned))
    back = np.linalg.matrix_power([[0, 1], [-1, 0]], turns)
    for box, landmarks, score in detect(turned, every_size):
        points = (
            np.vstack([box[:2], box[:2] + box[2:], landmarks]) - turned_middle
        ) @ back + middle
        box = np.concatenate([points[:2].min(0), np.ptp(points[:2], axis=0)])
        faces.append(Detection(box, points[2:], score))
    return faces


def _refine(detect: Detector, pixels: np.ndarray, face: Detection) -> Detection:
    """YuNet sees only half of a face's tilt, so it looks again at a tilted one turned upright."""
    seen = landmarks = face.landmarks
    for _ in range(_REFINEMENTS):
        cos, sin = similarity_transform(seen, TEMPLATE)[:, 0]
        if abs((np.degrees(np.arctan2(sin, cos)) + 45) % 90 - 45) < _UPRIGHT:  # beyond its turns
            break
        faces = detect(align(pixels, landmarks, antialias=True, border=_BORDER))
        own = (f for f in faces if off_template(f.landmarks - _BORDER) < SIZE / 5)
        if (again := next(own, None)) is None:  # any other is a neighbour's
            break
        seen, landmarks = again.landmarks, back_to_photo(again.landmarks, landmarks, _BORDER)
    return face._replace(landmarks=landmarks)


def off_template(landmarks: np.ndarray) -> float:
    """In pixels, on average."""
    return float(np.linalg.norm(landmarks - TEMPLATE, axis=1).mean())


def detail(crop: np.ndarray) -> float:
    """The face's fine contrast over its coarse one, along the direction that has least of it."""
    grey = cv2.GaussianBlur(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY).astype(np.float32), (0, 0), 1)

    def inner(down: int, right: int) -> np.ndarray:
        return grey[36 + down : 100 + down, 28 + right : 84 + right]

    def contrast(down: int, right: int) -> float:
        return float((inner(down, right) + inner(-down, -right) - 2 * inner(0, 0)).std())

    steps = ((0, 2), (2, 0), (2, 2), (2, -2))
    return min(contrast(y, x) / (contrast(4 * y, 4 * x) + 1) for y, x in steps)


def flaw_of(crop: np.ndarray, face: Detection | None) -> str | None:
    """Why a network would take this crop for anybody."""
    if detail(crop) < _LEAST_DETAIL:
        return "it is too blurred or too small"
    if face and face.score < _LEAST_SCORE:
        return "its eyes, nose and mouth were not found for sure"
    return None
