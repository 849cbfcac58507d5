"""The htr task's benchmarks, at the sizes of IAM's pages."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from htr.ctc import ctc_losses
from htr.formats.rendering import bundled_fonts, draw_text, load_font
from htr.options import Config
from htr.weights import build_network

from .measure import Case

CLASSES, CHARACTERS = 80, 400
Result = tuple[Tensor, dict[str, Tensor]]


def htr_checkpointing(device: torch.device, scratch: Path) -> Case:
    """One page's forward pass, CTC and backward pass, with activation checkpointing and without."""
    cfg = Config()
    plain, ours = (
        build_network(Config(activation_checkpointing=how), CLASSES).to(device)
        for how in ("none", "blocks")
    )
    ours.load_state_dict(plain.state_dict())
    page = torch.from_numpy(_page(cfg)).to(device)[None, None] / 255
    target = torch.randint(1, CLASSES, (CHARACTERS,), device=device)

    def step(model: nn.Module) -> Callable[[], Result]:
        def run() -> Result:
            loss = ctc_losses(model(page), target, [CHARACTERS]).mean()
            names, parameters = zip(*model.named_parameters(), strict=True)
            gradients = torch.autograd.grad(loss, parameters)
            return loss.detach(), dict(zip(names, gradients, strict=True))

        return run

    def check(expected: Result, actual: Result) -> None:
        # On a GPU, sums come in any order, and cuDNN may choose another kernel for the second run.
        tolerance = 0 if device.type == "cpu" else 0.05
        assert (actual[0] - expected[0]).abs() <= tolerance * expected[0]
        want, got = (
            torch.cat([g.flatten() for g in side[1].values()]) for side in (expected, actual)
        )
        assert (got - want).norm() <= tolerance * want.norm(), (got - want).norm() / want.norm()

    repeats = 1 if device.type == "cpu" else 5
    return Case(step(plain), step(ours), check, repeats, keeps_memory=True)


def _page(cfg: Config) -> np.ndarray:
    lines = ["the quick brown fox jumps over a lazy dog"] * 10
    font, rng = load_font(bundled_fonts()[1], 32), np.random.default_rng(0)
    return draw_text(lines, font, rng, (cfg.height, cfg.width))


CASES = [htr_checkpointing]
