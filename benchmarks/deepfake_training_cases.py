"""The deepfake task's whole step and its loader, at the paper's sizes."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.data import Draw, StepLoader
from common.formats.images import write_image
from deepfake.model import MultiAttentionNetwork, build_normalize
from deepfake.weights import build_network
from experiments.scripts import ROOT

from .deepfake_plain import PlainNetwork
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

RECIPE = ROOT / "deepfake/configs/ffpp_efficientnet_b4.py"
WEIGHTS = {"class_loss": 1, "independence_loss": 0.5, "augmented_loss": 1, "match_loss": 0.1}


def deepfake_step(device: torch.device, scratch: Path) -> StepCase:
    """B4 at 380 pixels with AGDA's second pass, at batch 4 on a CPU and 15 on a GPU."""
    flags = [*_write_crops(scratch, 4), "--no-pretrained", "--batch-size"]
    return StepCase("deepfake", [*flags, 4 if device.type == "cpu" else 15], plain_loop)


def plain_loop(start: Start) -> PlainLoop:
    ours = build_network(start.cfg)
    assert isinstance(ours, MultiAttentionNetwork)
    ours.load_state_dict({name: value.cpu() for name, value in start.states["model"].items()})
    model, normalize = start.prepare(PlainNetwork(ours)), build_normalize().to(start.device)

    def metrics(batch: list[Tensor]) -> dict[str, Tensor]:
        terms = model.loss_terms(start.laid_out(normalize(batch[0])), batch[1])
        return terms | {"loss": torch.stack([WEIGHTS[n] * terms[n] for n in terms]).sum()}

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=1e-6, fused=start.fused)
    return PlainLoop(model, optimizer, metrics)


def deepfake_loader(device: torch.device, scratch: Path) -> Case:
    """180 face crops as prepare.py writes them, from videos of 100: decode, flip, and batch."""
    loader, files = _loader(scratch)

    def plain_sample(draw: Draw) -> tuple[np.ndarray, int]:
        file, label = files[draw.sample]
        return read_and_flip(file, draw.rng), label

    def check(expected: list[Tensor], actual: list[Tensor]) -> None:
        assert_same_pixels(expected[0], actual[0], levels=0.5)
        assert actual[1].equal(expected[1])

    return loader_case(loader, plain_sample, check)


def _loader(scratch: Path) -> tuple[StepLoader, list[tuple[str, int]]]:
    flags = [*_write_crops(scratch, 100), "--frames-per-video", 45, "--batch-size", 15]
    loader = training_loader("deepfake", scratch, *flags)
    located = (loader.dataset.locate(n, 0) for n in range(len(loader.dataset)))  # type: ignore[attr-defined]
    return loader, [(str(file), label) for file, label in located]


def _write_crops(folder: Path, frames: int) -> list[object]:
    rng = np.random.default_rng(0)
    for video in ("real/0", "real/1", "fake/2", "fake/3"):
        for number in range(frames):
            write_image(folder / "crops" / video / f"{number:06d}.jpg", photo(rng, 380, 380))
    return ["--cfg", RECIPE, "--data", folder / "crops", "--methods"]


CASES = [deepfake_step]
CPU_CASES = [deepfake_loader]
