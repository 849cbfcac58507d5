"""The inputs and the networks that scripts.py times each script on.

There are two sets, from other people, photos, pages and videos. Tune on the first alone.
"""

import itertools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from common.files import drafted
from common.formats.images import read_image, write_image
from common.formats.videos import Video, write_video
from experiments.scripts import run


@dataclass(frozen=True)
class Inputs:
    data: Path
    """The folder of sample data that the tests use."""
    out: Path
    held_out: bool

    def folder(self, kind: str, count: int) -> Path:
        """So many samples of a kind, written once."""
        write: Callable[[Path, int], None] = getattr(self, f"_{kind}")
        if not (folder := self.out / f"{kind}{count}{'_held' if self.held_out else ''}").exists():
            with drafted(folder) as draft:
                draft.mkdir()
                write(draft, count)
        return folder

    def _scenes(self) -> list[Path]:
        return sorted((self.data / "relabel/imagenet_sample").rglob("*.JPEG"))[self.held_out :: 2]

    def _people(self, count: int) -> list[tuple[str, np.ndarray]]:
        files = sorted(
            (self.data / "face/orl" / ("test" if self.held_out else "train")).glob("*/*.jpg")
        )
        files.sort(key=lambda file: file.stem[-2:] > "02")  # a few files already hold pairs
        chosen = itertools.islice(itertools.cycle(files), count)
        return [(f"{f.parent.name}/{n}.jpg", read_image(f)) for n, f in enumerate(chosen)]

    def _crops(self, folder: Path, count: int) -> None:
        for name, face in self._people(count):
            write_image(folder / name, face)

    def _portraits(self, folder: Path, count: int) -> None:
        for (name, face), scene in zip(self._people(count), itertools.cycle(self._scenes())):
            photo = cv2.blur(cv2.resize(read_image(scene), (1024, 768)), (25, 25))
            photo[200:500, 350:650] = cv2.resize(face, (300, 300), interpolation=cv2.INTER_CUBIC)
            write_image(folder / name, photo)

    def _photos(self, folder: Path, count: int) -> None:
        scenes = self._scenes()
        for number in range(count):
            scene = scenes[number * 7 % len(scenes)]
            photo = cv2.resize(read_image(scene), (500, 375), interpolation=cv2.INTER_CUBIC)
            write_image(
                folder / scene.parent.name / f"{number}.jpg", np.roll(photo, number // 37, 1)
            )

    def _exports(self, folder: Path, count: int) -> None:
        place = self.data / "htr" / ("cremma_pages" if self.held_out else "bronod_page")
        for number, xml in zip(range(count), itertools.cycle(sorted(place.rglob("*.xml"))[:10])):
            xml = xml if self.held_out else next(place.glob("alto/*.xml"))
            (page := folder / str(number)).mkdir()
            shutil.copy(xml, page / f"{number}.xml")
            shutil.copy(next((xml.parent if self.held_out else place).glob("*.jp*g")), page)

    def _pages(self, folder: Path, count: int) -> None:
        for scan in self.folder("exports", count).glob("*/*.jp*g"):
            shutil.copy(scan, folder / f"{scan.parent.name}.jpg")

    def _lines(self, folder: Path, count: int) -> None:
        lines = sorted((self.data / "htr/bronod_lines/lines").glob("*.jpg"))[self.held_out :: 2]
        for number, line in zip(range(count), itertools.cycle(lines)):
            shutil.copy(line, folder / f"{number}.jpg")
            shutil.copy(line.with_suffix(".txt"), folder / f"{number}.gt.txt")

    def _talks(self, folder: Path, count: int) -> None:
        """Two videos at 1080p, with so many frames in all."""
        video = self.data / "video"
        files = sorted(video.glob("grid_faces/*.mpg" if self.held_out else "carphone*"))
        for kind, file in (("real", files[0]), ("fake", files[-1])):
            once = [frame.pixels for frame in Video(file).frames()]
            frames = itertools.cycle(once + once[::-1])  # so that there is no cut
            large = (cv2.resize(f, (1320, 1080)) for f in itertools.islice(frames, count // 2))
            wide = (cv2.copyMakeBorder(f, 0, 0, 300, 300, cv2.BORDER_REPLICATE) for f in large)
            write_video(folder / kind / f"{kind}.mp4", wide, options={"preset": "veryfast"})

    def _swaps(self, folder: Path, count: int) -> None:
        part = self.data / "deepfake/sdfvd" / ("test" if self.held_out else "train")
        for kind in ("real", "fake"):
            crops = itertools.cycle(sorted((part / kind).rglob("*.jpg")))
            for number, crop in zip(range(count // 2), crops, strict=False):
                (video := folder / kind / f"v{number // 8}").mkdir(parents=True, exist_ok=True)
                shutil.copy(crop, video / f"{number}.jpg")

    def _clips(self, folder: Path, count: int) -> None:
        """Of 75 frames at 640 × 360."""
        files = sorted(
            (self.data / "video").glob("grid_faces/*.mpg" if self.held_out else "bikes*")
        )
        frames = (frame.pixels for file in itertools.cycle(files) for frame in Video(file).frames())
        for number in range(count):
            some = (cv2.resize(each, (640, 360)) for each in itertools.islice(frames, 75))
            write_video(folder / "ab"[number % 2] / f"{number}.mp4", some)

    def checkpoint(self, task: str) -> object:
        """Of the network that a user would run. Untrained weights take as long as trained ones."""
        if task in ("relabel", "htr"):
            return {"relabel": "timm/resnet50.a1_in1k", "htr": "french"}[task]
        last = self.out / task / "checkpoints/last.pt"
        if not last.exists():
            recipe, kind, *flags = {
                "face": ("ms1mv2_ir101", "crops", "--backbone", "ir_50"),
                "deepfake": ("finetune", "swaps"),
                "video_ssl": ("ucf101", "clips", "--mode", "rgb", "--prototypes", "16"),
            }[task]
            data = ["--data", self.folder(kind, 16 if task != "video_ssl" else 2), "--val-data"]
            flags += ["--max-steps", "0", "--batch-size", "2", "--out", str(last.parents[1])]
            run(f"{task}/train.py", "--cfg", recipe, *data, *flags)
            if task == "face":
                onnx = last.with_suffix(".onnx")
                run("face/export.py", "--checkpoint", last, "--out", onnx, "--drop-in")
        return last
