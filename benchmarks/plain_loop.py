"""The baseline of a training step: stock layers and optimizers, in the loop that anyone writes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from common.distributed import world_size
from common.options import PrecisionName
from common.precision import Precision, use_channels_last
from common.recompute import recompute_activations
from common.seeds import Stream, seed_globals
from common.workers import to_device

Network = TypeVar("Network", bound=nn.Module)


@dataclass(frozen=True)
class Start:
    """What train.py has before its first step."""

    cfg: Any
    device: torch.device
    states: dict[str, dict[str, Tensor]]
    batch: Any
    chosen: PrecisionName
    """What the run's --precision came to."""
    fair: bool = True
    """The baseline gets our layout, precision, fused optimizers and compiler. If not, it runs as
    the papers' code does: eager, in float32, and reading each metric at once."""
    authors_mix: bool = False
    """Whether their code uses mixed precision, which it can do only on a GPU."""

    def prepare(self, model: Network, channels_last: bool = True) -> Network:
        if getattr(self.cfg, "sync_bn", False) and world_size() > 1:
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        model.to(self.device)
        recompute_activations(model, self.cfg.activation_checkpointing if self.fair else "none")
        if self.fair and channels_last:
            use_channels_last(model)
        if self.fair and self.cfg.compile:
            model.compile(mode=self.cfg.compile_mode)
        return model

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiles = self.fair and self.cfg.compile
        return torch.compile(function, mode=self.cfg.compile_mode) if compiles else function

    def laid_out(self, images: Tensor) -> Tensor:
        return images if self.fair else images.contiguous()

    @property
    def fused(self) -> bool | None:
        return self.fair or None

    @property
    def precision(self) -> Precision:
        is_mixed = self.fair or (self.authors_mix and self.device.type == "cuda")
        return Precision(self.chosen if is_mixed else "fp32", self.device)


class PlainLoop(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    metrics: Callable[[Any], dict[str, Tensor]]
    """Takes a batch on the device through the model. The loss is under "loss"."""
    after_update: Callable[[], None] = lambda: None


class PlainSteps:
    def __init__(self, build: Callable[[Start], PlainLoop], start: Start) -> None:
        self.loop, self.start, self.precision = build(start), start, start.precision
        self.scaler = torch.amp.GradScaler(start.device.type, enabled=self.precision.name == "fp16")
        self.sums: dict[str, Any] = {}
        self.done = 0

    def take(self, steps: int) -> tuple[float, float]:
        """Returns the loss and the gradient's norm of the very first step."""
        model, optimizer, metrics, after_update = self.loop
        for _ in range(steps):
            seed_globals(0, Stream.STEP, self.done, 0)
            with self.precision.autocast():
                computed = metrics(to_device(self.start.batch, self.start.device))
            for name, value in computed.items():
                kept = value.detach() if self.start.fair else value.item()
                self.sums[name] = self.sums.get(name, 0) + kept
            self.scaler.scale(computed["loss"]).backward()
            if not self.done:
                self.first = computed["loss"].item(), gradient_norm(model) / self.scaler.get_scale()
            self.scaler.step(optimizer)
            self.scaler.update()
            optimizer.zero_grad()
            after_update()
            self.done += 1
        return self.first


def gradient_norm(model: nn.Module) -> float:
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return float(torch.nn.utils.get_total_norm(gradients))
