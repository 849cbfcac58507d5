"""The deepfake task's benchmarks, at the paper's sizes."""

import random
from pathlib import Path

import torch
from torch import Tensor, nn

from common.precision import use_channels_last
from deepfake.losses import loss_terms
from deepfake.model import build_network, build_normalize
from deepfake.networks import MultiAttentionNetwork
from deepfake.options import Config

from .deepfake_plain import PlainNetwork
from .measure import Case

WEIGHTS = {"class_loss": 1, "independence_loss": 0.5, "augmented_loss": 1, "match_loss": 0.1}


def deepfake_net(device: torch.device, scratch: Path) -> Case:
    """A full float32 step of B4 at 380 pixels: both passes, AGDA, the losses, and AdamW."""
    ours = build_network(Config()).to(device)
    assert isinstance(ours, MultiAttentionNetwork)
    plain = PlainNetwork(ours)
    use_channels_last(ours)
    batch = 15 if device.type == "cuda" else 2
    images = build_normalize()(torch.randint(256, (batch, 380, 380, 3))).to(device)
    plain_images, labels = images.contiguous(), torch.arange(batch, device=device) % 2
    plain_optimizer = torch.optim.AdamW(plain.parameters(), 1e-4, weight_decay=1e-6)
    our_optimizer = torch.optim.AdamW(ours.parameters(), 1e-4, weight_decay=1e-6, fused=True)

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
        torch.manual_seed(0)
        random.seed(0)
        if isinstance(model, PlainNetwork):
            terms = model.loss_terms(plain_images, labels)
        else:
            terms, _ = loss_terms(ours, images, labels, "soft")
        torch.stack([WEIGHTS[name] * term for name, term in terms.items()]).sum().backward()
        of_stem = next(model.parameters()).grad
        assert of_stem is not None
        optimizer.step()
        optimizer.zero_grad()
        return {name: term.detach() for name, term in terms.items()} | {"stem gradient": of_stem}

    def check(expected: dict[str, Tensor], actual: dict[str, Tensor]) -> None:
        for name, want in expected.items():
            assert (actual[name] - want).abs().max() <= 0.02 * want.abs().max(), name

    return Case(lambda: step(plain, plain_optimizer), lambda: step(ours, our_optimizer), check)


CASES = [deepfake_net]
