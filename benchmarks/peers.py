"""One script's work as its peer does it, or as a tuned loop does. scripts.py starts it.

It imports only what that side needs, so that its start counts fairly. A tuned loop has our
allocator, memory layout and precision, and batches. The result is saved as an array.
"""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import argparse
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

Job = argparse.Namespace
TEMPLATE = np.array([(38.29, 51.7), (73.53, 51.5), (56.03, 71.74), (41.55, 92.37), (70.73, 92.2)])


def files_of(job: Job) -> list[Path]:
    return sorted(file for file in job.data.rglob("*") if file.suffix in (".jpg", ".mp4"))


def runner(model: Any, job: Job, mean: Any, std: Any) -> Callable[[Any], np.ndarray]:
    """From uint8 pixels, with the channels last, to the network's output."""
    import torch

    from common.precision import has_bf16, use_channels_last
    from common.runtime.devices import keep_some_freed_memory

    if job.tuned:
        use_channels_last(model)
        keep_some_freed_memory()
    is_half = job.tuned and job.script != "evaluate" and has_bf16(torch.device("cpu"))

    def forward(pixels: Any) -> np.ndarray:
        scaled = (torch.from_numpy(np.stack(pixels)) / 255 - torch.tensor(mean)) / torch.tensor(std)
        images = scaled.movedim(-1, 1)
        with torch.inference_mode(), torch.autocast("cpu", enabled=is_half):
            return model(images if job.tuned else images.contiguous()).float().numpy()

    return forward


def in_batches(forward: Callable[[Any], np.ndarray], items: Iterable, size: int) -> np.ndarray:
    rest = iter(items)
    batches = iter(lambda: list(itertools.islice(rest, size)), [])
    return np.concatenate([forward(batch) for batch in batches])


def detector(job: Job, side: int | None) -> Callable[[np.ndarray], np.ndarray]:
    """From BGR pixels to the largest face's box and landmarks, at that length of the long side."""
    import cv2

    network = cv2.FaceDetectorYN.create(str(job.detector), "", (64, 64), 0.7)

    def detect(pixels: np.ndarray) -> np.ndarray:
        scale = side / max(pixels.shape) if side else 1
        small = cv2.resize(pixels, None, fx=scale, fy=scale) if side else pixels
        if side and not job.tuned:  # InsightFace pads to a square
            small = np.pad(small, ((0, side - len(small)), (0, side - small.shape[1]), (0, 0)))
        network.setInputSize(small.shape[1::-1])
        return max(network.detect(small)[1], key=lambda row: row[2])[:14] / scale

    return detect


def face(job: Job) -> Any:
    """InsightFace detects at 640 × 640, and gives onnxruntime one face at a time."""
    import cv2

    crops: Iterable[Any] = (cv2.imread(str(file)) for file in files_of(job))
    if job.script != "evaluate":
        detect = detector(job, 480 if job.tuned else 640)

        def aligned(photo: np.ndarray) -> np.ndarray:
            points = detect(photo)[4:].reshape(5, 2)
            matrix = cv2.estimateAffinePartial2D(points, TEMPLATE, ransacReprojThreshold=99)[0]
            return cv2.warpAffine(photo, matrix, (112, 112))

        crops = map(aligned, crops)
    if job.script == "prepare":
        return sum(cv2.imwrite(str(job.out / f"{n}.jpg"), crop) for n, crop in enumerate(crops))
    if job.tuned:
        from face.weights import load_model

        forward = runner(load_model(job.checkpoint), job, 0.5, 0.5)
        both = (view for crop in crops for view in (crop[..., ::-1], crop[:, ::-1, ::-1]))
        vectors = in_batches(forward, both, 32).reshape(-1, 2, 512).sum(1)
    else:
        import onnxruntime

        session = onnxruntime.InferenceSession(Path(job.checkpoint).with_suffix(".onnx"))
        blobs = (cv2.dnn.blobFromImage(c, 1 / 127.5, (112, 112), [127.5] * 3, True) for c in crops)
        vectors = np.concatenate([session.run(None, {"input": blob})[0] for blob in blobs])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def relabel(job: Job) -> Any:
    """timm's inference.py and validate.py take 256 images at once, from loader workers."""
    import timm
    import timm.data
    import torch

    model: Any = timm.create_model(job.checkpoint.removeprefix("timm/"), pretrained=True).eval()
    how, head = timm.data.resolve_data_config({}, model=model), model.fc
    if job.script == "prepare":  # the classifier at each location
        model.global_pool, model.fc = torch.nn.Identity(), torch.nn.Conv2d(2048, 1000, 1)
        model.fc.load_state_dict({"weight": head.weight[..., None, None], "bias": head.bias})
    if job.tuned:
        from PIL import Image

        crop = timm.data.create_transform(**how | {"interpolation": "bilinear"}).transforms[:2]
        images = (crop[1](crop[0](Image.open(file).convert("RGB"))) for file in files_of(job))
        logits = in_batches(runner(model, job, how["mean"], how["std"]), images, 16)
    else:
        data = timm.data.create_dataset("", str(job.data))
        data.reader.samples.sort(key=lambda sample: Path(sample[0]))
        loader = timm.data.create_loader(
            data, batch_size=256, num_workers=2, device=torch.device("cpu"), **how
        )
        with torch.inference_mode():
            logits = torch.cat([model(images) for images, _ in loader]).numpy()
    if job.script != "prepare":
        return np.eye(1000)[logits.argmax(1)]
    for number, maps in enumerate(torch.from_numpy(logits)):
        torch.save(torch.stack([*maps.topk(5, 0)]), job.out / f"{number}.pt")
    return len(logits)


def htr(job: Job) -> Any:
    """Only the tuned loop, which has our finder and our cut. kraken runs as its own command."""
    import cv2
    import torch

    from htr.ctc import decode
    from htr.finder.finding import load_finder
    from htr.formats.cropping import Source, cut_pieces
    from htr.formats.scans import strips_along
    from htr.pages.canvas import Canvas
    from htr.weights import load_trained

    if job.script == "prepare":
        pages = (
            Source(xml, next(xml.parent.glob("*.jp*g")), xml.stem)
            for xml in job.data.glob("*/*.xml")
        )
        pieces = (piece for page in pages for piece in cut_pieces(page, "lines", "L", [], "even"))
        return sum(cv2.imwrite(str(job.out / f"{name}.png"), line) for name, line, _ in pieces)
    model, cfg, _ = load_trained(job.checkpoint)
    lines: Iterable[Any] = (cv2.imread(str(file), 0) for file in files_of(job))
    if job.script == "predict":
        find = load_finder("finder")
        lines = (strip.pixels for page in lines for strip in strips_along(page, find(page)))
    forward, canvas = runner(model, job, 0.0, 1.0), Canvas.of(cfg)
    return len([decode(torch.from_numpy(forward([canvas.fit(line)])[0])) for line in lines])


def deepfake(job: Job) -> Any:
    """OpenCV, YuNet and the network, frame by frame. Of a video, the boxes are compared."""
    import cv2

    boxes: list[np.ndarray] = []

    def crops_in(file: Path) -> Iterator[np.ndarray]:
        video = cv2.VideoCapture(str(file))
        while (frame := video.read()[1]) is not None:
            boxes.append(detect(frame)[:4])
            left, top, width, height = boxes[-1]
            side, centre = round(1.3 * max(width, height)), (left + width / 2, top + height / 2)
            yield cv2.getRectSubPix(frame, (side, side), centre)

    crops: Iterable[Any] = (cv2.imread(str(file)) for file in files_of(job))
    if job.script != "evaluate":
        detect = detector(job, 480 if job.tuned else None)
        crops = (crop for file in files_of(job) for crop in crops_in(file))
    if job.script == "prepare":
        stored = (cv2.resize(crop, (380, 380), interpolation=cv2.INTER_AREA) for crop in crops)
        return sum(cv2.imwrite(str(job.out / f"{n}.jpg"), crop) for n, crop in enumerate(stored))
    from deepfake.weights import load_trained

    model, cfg, _, _ = load_trained(job.checkpoint)
    size = (cfg.input_size, cfg.input_size)
    inputs = (cv2.resize(crop, size, interpolation=cv2.INTER_AREA)[..., ::-1] for crop in crops)
    logits = in_batches(runner(model, job, 0.5, 0.5), inputs, 16 if job.tuned else 1)
    return np.array(boxes) if boxes else len(logits)


def video_ssl(job: Job) -> Any:
    """PyAV and the network, on four clips of each video."""
    import av
    import cv2

    def frames_of(file: Path, side: int) -> list[np.ndarray]:
        size = (round(side * 16 / 9), side)
        with av.open(file) as video:
            decoded = video.decode(video=0)
            if job.tuned:
                return [frame.reformat(*size, "rgb24").to_ndarray() for frame in decoded]
            return [
                cv2.resize(frame.to_ndarray(format="rgb24"), size, interpolation=cv2.INTER_AREA)
                for frame in decoded
            ]

    if job.script == "prepare":
        from common.formats.videos import SEEKABLE_H264, write_video

        flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        for number, file in enumerate(files := files_of(job)):
            frames = [frame[:, :454] for frame in frames_of(file, 256)]
            grey = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames)
            moves = (flow.calc(*pair, None) for pair in itertools.pairwise(grey))  # type: ignore[call-overload]
            coded = (
                ((each[..., [0, 1, 1]] / 20).clip(-1, 1) * 127 + 128).astype("u1") for each in moves
            )
            write_video(job.out / f"{number}.mp4", frames, options=SEEKABLE_H264 | {"crf": "20"})
            write_video(
                job.out / f"{number}f.mp4",
                coded,
                25,
                "libx264rgb",
                "rgb24",
                SEEKABLE_H264 | {"crf": "14"},
            )
        return len(files)
    from video_ssl.weights import load_model

    model: Any = load_model(job.checkpoint)
    forward, features = runner(model, job, *model.statistics), []
    for file in files_of(job):
        pixels = np.stack(frames_of(file, 112))[:, :, 43:155]
        starts = np.linspace(0, len(pixels) - 63, 4).round().astype(int)
        features.append(in_batches(forward, (pixels[at::2][:32] for at in starts), 1).mean(0))
    return np.stack(features) / np.linalg.norm(features, axis=1, keepdims=True)


def clip(job: Job) -> Any:
    """open_clip as its README shows it: a label for each photo, or the mean of four frames."""
    import av
    import open_clip
    import torch
    from PIL import Image

    name = f"hf-hub:timm/vit_base_patch{16 if job.task == 'relabel' else 32}_clip_224.openai"
    model, transform = open_clip.create_model_from_pretrained(name)
    how = model.eval().visual.preprocess_cfg
    forward = runner(model.visual, job, how["mean"], how["std"])
    resize, crop = transform.transforms[:2]
    if job.task == "relabel":
        with torch.inference_mode():
            names = sorted(folder.name for folder in job.data.iterdir())
            words = model.encode_text(open_clip.get_tokenizer(name)(names)).numpy()
        photos = (crop(resize(Image.open(file).convert("RGB"))) for file in files_of(job))
        return len((in_batches(forward, photos, 32) @ words.T).argmax(1))
    features = []
    for file in files_of(job):
        with av.open(file) as video:
            frames = list(video.decode(video=0))
        some = [frames[(2 * n + 1) * len(frames) // 8].to_image() for n in range(4)]
        features.append(forward([crop(resize(each)) for each in some]).mean(0))
    return np.stack(features) / np.linalg.norm(features, axis=1, keepdims=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("task", "script", "checkpoint"):
        parser.add_argument(name)
    for name in ("data", "out", "detector"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--tuned", action="store_true")
    job = parser.parse_args()
    if not job.tuned:
        gc.set_threshold(700)  # Python's own, which our scripts raise
    work = {each.__name__: each for each in (face, relabel, htr, deepfake, video_ssl)}[job.task]
    np.save(job.out / "result.npy", (clip if job.checkpoint == "clip" else work)(job))
