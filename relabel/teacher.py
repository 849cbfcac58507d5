"""Label maps from a teacher: its classifier, applied at each location instead of to their mean."""

import contextlib
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from common.errors import UserError
from common.options import PrecisionName
from common.scripts.fast import FastNetwork

from .weights import Trained


class Teacher:
    """Maps uint8 squares (B, S, S, 3) to label maps (B, 2, k, H, W).

    `outputs` gives, for each class of the maps, the teacher's classes that stand for it.
    """

    passes = 1
    """Through the network, for each image."""

    def __init__(
        self,
        classifier: Trained,
        device: torch.device,
        outputs: list[list[int]] | None = None,
        size: int | None = None,
        top_k: int | None = None,
        temperature: float = 1.0,
        precision: PrecisionName = "auto",
    ) -> None:
        self._normalize, self._model = classifier.behind_normalisation(device).children()
        self._network = FastNetwork(self._model, precision, device)
        self._device, self._temperature = device, temperature
        outputs = outputs or [[index] for index in range(classifier.classes.count)]
        most = max(map(len, outputs))  # shorter lists are padded with a class that adds nothing
        self._outputs = torch.tensor([row + [-1] * (most - len(row)) for row in outputs]).to(device)
        # Of fewer than ten classes, the fifth lies below the mean, where a dropped one would count.
        self.top_k = min(top_k or (5 if len(outputs) >= 10 else 10), len(outputs))
        # A larger image gives a finer grid, but flatter targets.
        self.size = size or classifier.preprocessing.size

    def describe(self) -> dict[str, Any]:
        """All that decides the maps, with a checksum for the weights and the class map."""
        checksum = 0
        for tensor in (*self._model.state_dict().values(), self._outputs):
            checksum = zlib.crc32(tensor.double().cpu().numpy().tobytes(), checksum)
        settings = {"size": self.size, "top_k": self.top_k, "temperature": self._temperature}
        return {"teacher": f"{type(self._model).__name__} {checksum:08x}", **settings}

    def located_logits(self, images: Tensor) -> Tensor:
        return self._network.run(local_logits, images)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        logits = self.located_logits(self._normalize(pixels.to(self._device)))
        padding = logits.new_full((*logits.shape[:3], 1), -math.inf)
        logits = torch.cat([logits, padding], 3)[..., self._outputs].logsumexp(4)
        # Classes outside the top k count as 0, so 0 must mean "ordinary", whatever the offset.
        logits = (logits - logits.mean(3, keepdim=True)) / self._temperature
        values, classes = logits.movedim(3, 1).topk(self.top_k, 1)
        return torch.stack([values, classes.float()], 1)


def square(image: Image.Image, size: int) -> np.ndarray:
    """The whole image as a teacher sees it."""
    return np.array(image.resize((size, size), Image.Resampling.BICUBIC))


def local_logits(model: nn.Module, images: Tensor, pooled: bool = False) -> Tensor:
    """(B, H, W, classes). Each location passes the model's head as a feature map of one cell.

    With `pooled`, their mean is the only location.
    """
    through = _through_timm_head if hasattr(model, "forward_head") else _through_torchvision_head
    work = f"label each location at {images.shape[-1]} pixels"
    with explained(model, work, ", or --method crops, which needs no global pooling"):
        return through(model, images, lambda x: x.mean((1, 2), keepdim=True) if pooled else x)


@torch.no_grad()
def ends_in_average_pooling(model: nn.Module, size: int) -> bool:
    """Whether the mean feature gives the model's own answer. Else its head cannot read features."""
    noise = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    noise = noise.to(next(model.parameters()).device)
    try:
        through_mean = local_logits(model, noise, pooled=True).flatten(1)
    except UserError:
        return False
    own = model(noise)
    return bool((through_mean - own).norm() <= 0.01 * own.norm())


@contextlib.contextmanager
def explained(model: nn.Module, work: str, other_fix: str = "") -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError("The teacher ran out of memory. Lower --batch-size.") from None
    except (RuntimeError, AssertionError, ValueError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"{type(model).__name__} cannot {work} ({reason}). Choose another --size{other_fix}."
        ) from None


def _through_timm_head(model: Any, images: Tensor, merge: Callable[[Tensor], Tensor]) -> Tensor:
    features = model.forward_features(images)
    if features.ndim == 3:  # tokens: a cell also takes the class token's place
        prefix = getattr(model, "num_prefix_tokens", 0)
        grid = merge(
            features[:, prefix:].unflatten(1, (math.isqrt(features.shape[1] - prefix), -1))
        )
        cells = grid.flatten(0, 2)[:, None].expand(-1, prefix + 1, -1)
    elif getattr(model, "output_fmt", "NCHW") == "NHWC":
        grid = merge(features)
        cells = grid.flatten(0, 2)[:, None, None]
    else:
        grid = merge(features.movedim(1, 3))
        cells = grid.flatten(0, 2)[:, :, None, None]
    return model.forward_head(cells).unflatten(0, grid.shape[:3])


def _through_torchvision_head(
    model: nn.Module, images: Tensor, merge: Callable[[Tensor], Tensor]
) -> Tensor:
    grids = []

    def cells(features: Tensor) -> Tensor:
        grid = merge(features.movedim(1, 3))
        grids.append(grid.shape[:3])
        return grid.flatten(0, 2)[:, :, None, None]

    parts = dict(model.named_children())
    if isinstance(pool := parts.get("avgpool"), nn.AdaptiveAvgPool2d):
        if pool.output_size not in (1, (1, 1)):
            raise ValueError("its classifier reads the whole feature map")
        hook = pool.register_forward_pre_hook(lambda _, inputs: cells(inputs[0]))
    elif body := parts.get("conv5") or parts.get("features") or parts.get("layers"):
        hook = body.register_forward_hook(lambda _, inputs, output: cells(output))
    else:
        raise ValueError("it has no global pooling")
    with hook:
        logits = model(images)
    return logits.unflatten(0, grids[0])
