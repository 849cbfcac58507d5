"""The htr task's whole step and its loader, at the sizes of IAM's pages."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from common.data import Draw
from common.formats.images import write_image
from experiments.scripts import ROOT
from htr.augmentation import draw_corner_moves
from htr.ctc import ctc_losses
from htr.dataset import Stack
from htr.formats.published import rename
from htr.formats.rendering import bundled_fonts, draw_text, load_font
from htr.options import Config
from htr.weights import build_network

from .htr_cases import CHARACTERS, CLASSES
from .htr_plain import PlainNet
from .loaders import assert_same_pixels, loader_case, training_loader
from .measure import Case
from .plain_loop import PlainLoop, Start
from .steps import StepCase

RECIPE = ROOT / "htr/configs/iam_pages.py"
ALPHABET = [chr(code) for code in range(ord("0"), ord("0") + CLASSES - 1)]


def htr_step(device: torch.device, scratch: Path) -> StepCase:
    """One page of 750 × 750: CTC, Adam and the averaged weights."""
    _write_pages(scratch / "pages", 2)
    flags = ["--cfg", RECIPE, "--data", scratch / "pages", "--batch-size", 1]
    return StepCase("htr", flags, plain_loop)


def plain_loop(start: Start) -> PlainLoop:
    model = PlainNet(start.cfg.layout, len(start.states["model"]["output.scale"])).to(start.device)
    _load_published_layout(model, start.states["model"])
    average = [parameter.detach().clone() for parameter in model.parameters()]
    model = start.prepare(model, channels_last=False)

    def metrics(stacks: list[Stack]) -> dict[str, Tensor]:
        (stack,) = stacks
        return {"loss": ctc_losses(model(stack.images()), stack.targets, stack.lengths).mean()}

    @torch.no_grad()
    def update_average() -> None:
        torch._foreach_lerp_(average, list(model.parameters()), 0.001)

    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=start.fused)
    return PlainLoop(model, optimizer, metrics, update_average)


def _load_published_layout(plain: PlainNet, ours: dict[str, Tensor]) -> None:
    """`rename` only goes the other way, but what it returns are views of the plain weights."""
    for name, view in rename(plain.state_dict()).items():
        view.copy_(ours[name])
    assert set(ours) == set(build_network(Config(), CLASSES).state_dict())


def htr_loader(device: torch.device, scratch: Path) -> Case:
    """16 grey PNG scans of 2,000 × 1,800: scale, pad, warp, and batch."""
    return _loader_case(scratch, "png")


def htr_loader_jpeg(device: torch.device, scratch: Path) -> Case:
    """The same scans as JPEG files."""
    return _loader_case(scratch, "jpg")


def _loader_case(scratch: Path, ending: str) -> Case:
    texts, cfg = _write_pages(scratch / "pages", 16, ending), Config()
    loader = training_loader("htr", scratch, "--cfg", RECIPE, "--data", scratch / "pages")

    def plain_sample(draw: Draw) -> tuple[Tensor, Tensor]:
        # OpenCV can decode a JPEG at half its size, which is still more than is needed.
        mode = cv2.IMREAD_REDUCED_GRAYSCALE_2 if ending == "jpg" else cv2.IMREAD_GRAYSCALE
        scan: Any = cv2.imread(f"{scratch}/pages/{draw.sample:02d}.{ending}", mode)
        page = cv2.resize(scan, size := (cfg.width, cfg.height), interpolation=cv2.INTER_AREA)
        corners = np.array([(0, 0), (cfg.width, 0), (cfg.width, cfg.height), (0, cfg.height)])
        moved = corners + draw_corner_moves(draw.rng, cfg.height, cfg.width, cfg.warp)
        moved = (moved - moved.min(0)) / np.ptp(moved, axis=0) * corners[2]
        matrix = cv2.getPerspectiveTransform(
            *((x - 0.5).astype(np.float32) for x in (corners, moved))
        )
        page = cv2.warpPerspective(page, matrix, size, borderValue=255)
        target = [ALPHABET.index(character) + 1 for character in texts[draw.sample]]
        return torch.from_numpy(page)[None], torch.tensor(target)

    def check(expected: list[Tensor], actual: list[Stack]) -> None:
        assert_same_pixels(expected[0], actual[0].pixels.movedim(3, 1), levels=2)
        assert actual[0].targets.equal(expected[1].flatten())

    return loader_case(loader, plain_sample, check)


def _write_pages(folder: Path, count: int, ending: str = "png") -> list[str]:
    rng, font = np.random.default_rng(0), load_font(bundled_fonts()[1], 80)
    texts = ["".join(rng.permutation(np.resize(ALPHABET, CHARACTERS))) for _ in range(count)]
    for number, text in enumerate(texts):
        lines = [text[start : start + 40] for start in range(0, CHARACTERS, 40)]
        page = draw_text(lines, font, rng, (1800, 2000))
        grain = cv2.blur(rng.integers(12, size=page.shape, dtype=np.uint8), (3, 3))
        write_image(folder / f"{number:02d}.{ending}", cv2.subtract(page, grain))
        (folder / f"{number:02d}.txt").write_text(text)
    return texts


CASES = [htr_step]
CPU_CASES = [htr_loader, htr_loader_jpeg]
