"""The demo's data: crops of drawn faces, some altered. Run it to print where they are."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from common.config import print_demo_folder
from common.files import cached_folder
from common.formats.images import write_image
from common.script import run_script

SIZE, FRAMES = 64, 6
PEOPLE = {"train": 60, "val": 16, "test": 16}
REGIONS = {"swap": (18, 20, 46, 53), "lips": (20, 39, 44, 55)}
"""The box that each method replaces with another person's."""


def demo_data() -> dict[str, object]:
    """The options that point at the demo's data, which is written on first use."""
    folder = demo_folder()
    return {"data": folder / "train", "val_data": (folder / "val",)}


def demo_folder() -> Path:
    # The cache is never checked again: give changed drawings a new name.
    return cached_folder("deepfake-v1", _write)


def _write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for split, people in PEOPLE.items():
        write_videos(folder / split, people, FRAMES, rng)


def write_videos(folder: Path, people: int, frames: int, rng: np.random.Generator) -> None:
    """For each person a real video, and a fake by each method."""
    traits = rng.random((people, 12))
    for person in range(people):
        donor = (person + 1) % people
        videos = dict.fromkeys(REGIONS, f"p{person:02d}_p{donor:02d}")
        for method, name in (videos | {"real": f"p{person:02d}"}).items():
            for frame in range(frames):
                pixels = draw_frame(traits[person], traits[donor], REGIONS.get(method), rng)
                write_image(folder / method / name / f"{frame:03d}.jpg", pixels)


def draw_frame(
    traits: np.ndarray, donor: np.ndarray, region: tuple[int, ...] | None, rng: np.random.Generator
) -> np.ndarray:
    """One crop. In a fake, the new part has the right colour but lacks the camera's grain."""
    face = _with_grain(_draw_face(traits, rng), grain := rng.uniform(4, 10), rng)
    if region:
        other = _with_grain(_draw_face(np.append(traits[:6], donor[6:]), rng), grain, rng)
        mask = Image.new("L", face.size)
        ImageDraw.Draw(mask).ellipse(region, 255)
        blurred = other.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 1.0)))
        face = Image.composite(blurred, face, mask.filter(ImageFilter.GaussianBlur(1.5)))
    pixels = np.roll(np.asarray(face), rng.integers(-3, 4, 2), axis=(0, 1))
    return (pixels * rng.uniform(0.7, 1.0)).astype(np.uint8)


def _draw_face(traits: np.ndarray, rng: np.random.Generator) -> Image.Image:
    wall, (tone, hair, width, eyes, eye_size, brow, nose, mouth, lips) = traits[:3], traits[3:]
    image = Image.new("RGB", (2 * SIZE, 2 * SIZE), tuple(map(int, 60 + 160 * wall)))
    pen = ImageDraw.Draw(image)

    def oval(x: float, y: float, across: float, down: float, colour: np.ndarray) -> None:
        pen.ellipse([x - across, y - down, x + across, y + down], tuple(map(int, colour)))

    skin = np.array([110, 70, 50]) + 140 * tone
    hair_colour = np.array([30, 20, 15]) * (1 + 5 * hair)
    oval(64, 52, 44 + 6 * width, 44, hair_colour)
    oval(64, 70, 36 + 6 * width, 46, skin)
    for x in (50 - 5 * eyes, 78 + 5 * eyes):
        oval(x, 60, 7 + 2 * eye_size, 3 + 2 * eye_size, np.full(3, 240))
        oval(x, 60, 3, 3, np.full(3, 30))
        oval(x, 50, 9, 1 + 2 * brow, hair_colour)
    oval(64, 76, 3 + 4 * nose, 7, skin * 0.8)
    oval(64, 95, 9 + 8 * mouth, rng.uniform(2, 7), np.array([130 + 70 * lips, 50, 60]))
    return image.reduce(2)


def _with_grain(image: Image.Image, grain: float, rng: np.random.Generator) -> Image.Image:
    noisy = np.asarray(image) + rng.normal(0, grain, (SIZE, SIZE, 1))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


if __name__ == "__main__":
    run_script(lambda: print_demo_folder(demo_folder))
