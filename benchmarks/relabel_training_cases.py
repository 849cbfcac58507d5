"""The relabel task's whole step and its loader, at ImageNet's sizes."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from common.colors import Normalize, blend
from common.data import Draw
from common.formats.images import IMAGE_SUFFIXES, write_image
from common.formats.lists import LabelledFiles, scan_class_folders
from experiments.scripts import ROOT
from relabel.dataset import Batch
from relabel.options import Config

from .loaders import assert_same_pixels, loader_case, photo, training_loader
from .measure import Case
from .plain_loop import PlainLoop, Start
from .relabel_cases import BATCH, CLASSES, pack, random_maps
from .relabel_plain import pool_densely, training_crop
from .steps import StepCase

RECIPE = ROOT / "relabel/configs/imagenet_resnet50.py"


def relabel_step(device: torch.device, scratch: Path) -> StepCase:
    """ResNet-50 with label pooling, at batch 32 on a CPU and 128 on a GPU."""
    flags = [*_write_images(scratch, CLASSES)[1], "--batch-size"]
    return StepCase(
        "relabel", [*flags, 32 if device.type == "cpu" else 128], plain_loop, authors_mix=True
    )


def relabel_step_encoder(device: torch.device, scratch: Path) -> StepCase:
    """DINOv2-small as the recipe `encoder` fine-tunes it, at batch 16 on a CPU and 128 on a GPU."""
    _write_images(scratch, 128)
    flags = ["--cfg", "encoder", "--data", scratch / "train", "--batch-size"]
    return StepCase("relabel", [*flags, 16 if device.type == "cpu" else 128], plain_encoder_loop)


def plain_encoder_loop(start: Start) -> PlainLoop:
    import timm

    name, size = start.cfg.model.removeprefix("timm/"), start.cfg.image_size
    model = start.prepare(timm.create_model(name, num_classes=128, img_size=size))
    model.load_state_dict(start.states["model"])
    normalize = Normalize(*start.cfg.scaling).to(start.device)

    def metrics(batch: Batch) -> dict[str, Tensor]:
        pixels = blend(batch.pixels.float(), batch.jitter) + 255 * batch.light[:, None, None]
        return {"loss": F.cross_entropy(model(start.laid_out(normalize(pixels))), batch.labels)}

    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=start.fused)
    return PlainLoop(model, optimizer, metrics)


def plain_loop(start: Start) -> PlainLoop:
    classes = len(start.states["model"]["fc.bias"])
    model = start.prepare(torchvision.models.resnet50(num_classes=classes))
    model.load_state_dict(start.states["model"])
    normalize = Normalize(*Config().scaling).to(start.device)
    pool = start.compile(pool_densely)

    def metrics(batch: Batch) -> dict[str, Tensor]:
        pixels = blend(batch.pixels.float(), batch.jitter) + 255 * batch.light[:, None, None]
        logits = model(start.laid_out(normalize(pixels)))
        targets = pool(batch.maps, batch.boxes, classes)
        hits = (logits.topk(5).indices == batch.labels[:, None]).float().mean(0)
        return {"loss": F.cross_entropy(logits, targets), "top1": hits[0], "top5": hits.sum()}

    optimizer = torch.optim.SGD(
        model.parameters(), 1e-3, 0.9, weight_decay=1e-4, nesterov=True, fused=start.fused
    )
    return PlainLoop(model, optimizer, metrics)


def relabel_loader(device: torch.device, scratch: Path) -> Case:
    """256 JPEG files of 500 × 375 with their maps: crop, flip, and batch."""
    files, flags = _write_images(scratch, BATCH)
    loader = training_loader("relabel", scratch, *flags, "--batch-size", 64)
    np.save(scratch / "dense.npy", loader.dataset.maps.read(np.arange(BATCH)))  # type: ignore[attr-defined]
    maps, names = np.load(scratch / "dense.npy", mmap_mode="r"), list(files.full_paths())

    def plain_sample(draw: Draw) -> tuple:
        pixels, light, box, _, factors = training_crop(names[draw.sample], draw.rng)
        label, its_maps = files.labels[draw.sample], maps[draw.sample].copy()
        return Batch(pixels, factors, light, label, box, its_maps)

    def check(expected: Batch, actual: Batch) -> None:
        assert_same_pixels(expected.pixels, actual.pixels, levels=3)  # the filters differ
        torch.testing.assert_close(expected[2:], actual[2:], check_dtype=False)
        torch.testing.assert_close(expected.jitter.float(), actual.jitter[..., 0])

    return loader_case(loader, plain_sample, check)


def relabel_loader_peer(device: torch.device, scratch: Path) -> Case:
    """The same against timm's loader, which reads no maps, and leaves out the colours too."""
    from timm.data import create_dataset, create_transform
    from timm.data.loader import fast_collate

    loader = training_loader(
        "relabel", scratch, *_write_images(scratch, BATCH)[1], "--batch-size", 64
    )
    images = create_dataset("", str(scratch / "train"), search_split=False)
    images.transform = create_transform(
        224, is_training=True, use_prefetcher=True, color_jitter=0.0
    )
    # timm's create_loader puts these parts together, but cannot work without a worker process.
    peer = torch.utils.data.DataLoader(images, 64, shuffle=True, collate_fn=fast_collate)

    def check(expected: list[list[Tensor]], actual: list[Batch]) -> None:
        """timm draws its own crops, so only the epoch's shapes, labels and brightness agree."""
        pixels, labels = (torch.cat(each) for each in zip(*expected, strict=True))
        ours = torch.cat([batch.pixels for batch in actual]).movedim(3, 1)
        assert ours.shape == pixels.shape and abs(ours.float().mean() - pixels.float().mean()) < 8
        assert torch.cat([batch.labels for batch in actual]).sort()[0].equal(labels.sort()[0])

    return Case(lambda: list(peer), lambda: [step[0] for step in loader.steps(0, 4)], check, 7)


def _write_images(folder: Path, classes: int) -> tuple[LabelledFiles, list[object]]:
    """An image of each class with its packed map, and the flags that train on them."""
    rng, maps = np.random.default_rng(0), random_maps()
    maps[:, 1] %= classes
    photos = [photo(rng, 375, 500) for _ in range(16)]
    for number in range(classes):
        write_image(folder / f"train/n{number:08d}/{number}.jpg", photos[number % 16])
    files = scan_class_folders(folder / "train", IMAGE_SUFFIXES)
    pack(folder / "maps", files, lambda some: maps[: len(some)])
    return files, ["--cfg", RECIPE, "--data", folder / "train", "--label-maps", folder / "maps"]


CASES = [relabel_step, relabel_step_encoder]
CPU_CASES = [relabel_loader, relabel_loader_peer]
