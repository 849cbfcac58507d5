"""The demo's data: drawn faces, in a folder for each person. Run it to print where they are."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from common.config import print_demo_folder
from common.files import cached_folder
from common.formats.images import write_image
from common.script import run_script

TRAINING_PEOPLE, TRAINING_PHOTOS = 240, 10
VALIDATION_PEOPLE, VALIDATION_PHOTOS = 50, 6
_OVERSAMPLING = 2


def demo_data() -> dict[str, object]:
    """The options that point at the demo's data, which is written on first use."""
    folder = demo_folder()
    return {"data": folder / "train", "val_data": (folder / "val",)}


def demo_folder() -> Path:
    # The cache is never checked again: give changed drawings a new name.
    return cached_folder("face-v1", _write)


def _write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    _write_people(folder / "train", "person", TRAINING_PEOPLE, TRAINING_PHOTOS, rng)
    names = _write_people(folder / "val", "stranger", VALIDATION_PEOPLE, VALIDATION_PHOTOS, rng)
    rows = ["10\t30"]  # LFW's layout: ten folds, each of 30 same and then 30 different pairs
    for same in np.tile(np.repeat([True, False], 30), 10):
        name, other = rng.choice(names, 2, replace=False)
        i, j = rng.choice(VALIDATION_PHOTOS, 2, replace=False) + 1
        rows.append(f"{name}\t{i}\t{j}" if same else f"{name}\t{i}\t{other}\t{j}")
    (folder / "val" / "pairs.txt").write_text("\n".join(rows) + "\n", encoding="utf-8")


def _write_people(
    folder: Path, prefix: str, people: int, photos: int, rng: np.random.Generator
) -> list[str]:
    names = [f"{prefix}{number:03d}" for number in range(people)]
    for name in names:
        traits = rng.random(14)
        for number in range(1, photos + 1):
            write_image(folder / name / f"{name}_{number:04d}.jpg", draw_face(traits, rng))
    return names


def draw_face(traits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One photo of a person. Background, light, pose, mood and glasses change between photos."""
    width, chin, tone, hair_tone, hair_red, hairline, hair_length = traits[:7]
    eye_gap, eye_size, eye_tone, brow, nose, mouth, beard = traits[7:]
    skin = _blend((96, 60, 40), (255, 220, 190), tone)
    hair = _blend(_blend((20, 15, 15), (225, 205, 150), hair_tone), (170, 60, 20), hair_red / 2)
    background = tuple(rng.integers(256, size=3).tolist())
    image = Image.new("RGB", (112 * _OVERSAMPLING,) * 2, background)
    pen = ImageDraw.Draw(image)

    def box(x: float, y: float, half_width: float, half_height: float) -> list[float]:
        corners = (x - half_width, y - half_height, x + half_width, y + half_height)
        return [_OVERSAMPLING * value for value in corners]

    half = 29 + 12 * width
    pen.ellipse(box(56, 36 + 22 * hair_length, half + 7, 30 + 22 * hair_length), hair)
    pen.ellipse(box(56, 60, half, 40 + 8 * chin), skin)
    pen.chord(box(56, 60, half + 1, 41 + 8 * chin), 240 - 30 * hairline, 300 + 30 * hairline, hair)
    if beard > 0.7:
        pen.chord(box(56, 60, half, 40 + 8 * chin), 25, 155, hair)
    wears_glasses, glance = rng.random() < 0.25, rng.uniform(-1.5, 1.5)
    for x in (44 - 8 * eye_gap, 68 + 8 * eye_gap):
        radius = 3 + 3 * eye_size
        pen.ellipse(box(x, 53, 1.6 * radius, radius), "white")
        iris = _blend((70, 40, 20), (60, 140, 210), eye_tone)
        pen.ellipse(box(x + glance, 53, 0.8 * radius, 0.8 * radius), iris)
        pen.rectangle(box(x, 43, 8, 0.5 + 2 * brow), hair)
        if wears_glasses:
            pen.ellipse(box(x, 53, 11, 9), outline="black", width=3)
    pen.ellipse(box(56, 69, 3 + 5 * nose, 6), _blend(skin, (90, 30, 20), 0.3))
    pen.chord(box(56, 86, 8 + 10 * mouth, rng.uniform(2, 8)), 0, 180, (150, 40, 50))

    shift = tuple(rng.uniform(-5, 5, 2) * _OVERSAMPLING)
    image = image.rotate(rng.uniform(-10, 10), translate=shift, fillcolor=background)
    light = rng.uniform(0.7, 1.1) * rng.uniform(0.92, 1.08, 3)
    return (np.asarray(image.reduce(_OVERSAMPLING)) * light).clip(0, 255).astype(np.uint8)


def _blend(first: tuple[int, ...], second: tuple[int, ...], share: float) -> tuple[int, ...]:
    return tuple(round(a + (b - a) * share) for a, b in zip(first, second, strict=True))


if __name__ == "__main__":
    run_script(lambda: print_demo_folder(demo_folder))
