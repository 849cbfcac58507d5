"""The face task's whole step and its loader, with MS1MV2's 85,742 people."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from common.colors import Normalize
from common.data import Draw, StepLoader
from common.distributed import world_size
from common.formats.images import write_image
from experiments.scripts import ROOT
from face.backbones import build_backbone
from face.heads import CurricularFace
from face.options import Config

from .face_cases import CLASSES, EMBEDDING_SIZE
from .face_plain import PlainHead
from .loaders import (
    assert_same_pixels,
    loader_case,
    photo,
    read_and_flip,
    training_loader,
)
from .measure import Case
from .plain_loop import PlainLoop, Start
from .steps import StepCase

RECIPE = ROOT / "face/configs/ms1mv2_ir101.py"


def face_step(device: torch.device, scratch: Path) -> StepCase:
    """MobileFaceNet and CurricularFace, at batch 128."""
    return _step_case("mobilefacenet", 128, scratch)


def face_step_ir50(device: torch.device, scratch: Path) -> StepCase:
    """IR-50 and CurricularFace, at batch 32 on a CPU and 128 on a GPU."""
    return _step_case("ir_50", 32 if device.type == "cpu" else 128, scratch)


def _step_case(backbone: str, batch: int, scratch: Path) -> StepCase:
    flags = ["--cfg", RECIPE, "--data", write_people(scratch, CLASSES), "--backbone", backbone]
    return StepCase("face", [*flags, "--batch-size", batch], plain_loop)


def plain_loop(start: Start) -> PlainLoop:
    model = build_backbone(start.cfg.backbone)
    head = PlainHead(CLASSES, EMBEDDING_SIZE, CurricularFace())
    _use_stock_layers(model)
    model, head = start.prepare(model), start.prepare(head)
    model.load_state_dict(start.states["model"])
    if world_size() == 1:  # or ours holds only its share
        head.load_state_dict(start.states["head"])
    normalize = Normalize(*Config().scaling).to(start.device)
    parameters = [*model.parameters(), *head.parameters()]
    return PlainLoop(
        model,
        torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=5e-4, fused=start.fused),
        lambda batch: head(model(start.laid_out(normalize(batch[0]))), batch[1])._asdict(),
    )


def _use_stock_layers(model: nn.Module) -> None:
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.PReLU):
            model.set_submodule(path, nn.PReLU(layer.num_parameters))
        elif isinstance(layer, nn.Dropout):  # so that both sides drop the same features
            layer.register_forward_pre_hook(
                lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last)
            )


def face_loader(device: torch.device, scratch: Path) -> Case:
    """2,048 aligned JPEG files: decode, flip, and batch."""
    loader, rows = _loader(scratch)

    def plain_sample(draw: Draw) -> tuple[np.ndarray, int]:
        name, label = rows[draw.sample]
        return read_and_flip(name, draw.rng), label

    def check(expected: list[Tensor], actual: list[Tensor]) -> None:
        assert_same_pixels(expected[0], actual[0], levels=0.01)
        assert actual[1].equal(expected[1])

    return loader_case(loader, plain_sample, check)


def _loader(scratch: Path) -> tuple[StepLoader, list[tuple[str, int]]]:
    flags = ["--cfg", RECIPE, "--data", write_people(scratch, 2048), "--batch-size", 64]
    rows = map(str.split, (scratch / "people.txt").read_text().splitlines())
    listed = [(f"{scratch}/{name}", int(label)) for name, label in rows]
    return training_loader("face", scratch, *flags), listed


def write_people(folder: Path, people: int) -> Path:
    """A list with one face for each person. They share 256 files."""
    rng = np.random.default_rng(0)
    for number in range(256):
        write_image(folder / f"{number}.jpg", photo(rng, 112, 112))
    (folder / "people.txt").write_text("".join(f"{n % 256}.jpg {n}\n" for n in range(people)))
    return folder / "people.txt"


CASES = [face_step, face_step_ir50]
CPU_CASES = [face_loader]
