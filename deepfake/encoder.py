"""A public encoder, convolutional or transformer, as a backbone with named stages."""

import statistics
from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from common.errors import UserError, require


class EncoderBackbone(nn.Module):
    """Its stages go by timm's names, such as blocks.5 or layer2. `final` is the last one."""

    scale: Tensor
    shift: Tensor

    def __init__(self, timm: Any, size: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.timm, self.size = timm, size
        # Like every backbone it takes RGB in [-1, 1], on which AGDA and users' programs rely.
        means, stds = torch.tensor(mean)[:, None, None], torch.tensor(std)[:, None, None]
        self.register_buffer("scale", 0.5 / stds, persistent=False)
        self.register_buffer("shift", (0.5 - means) / stds, persistent=False)
        maps = _stage_outputs(timm, size)
        self.strides = [size / each.shape[2] for each in maps]
        described = [stage["module"] for stage in timm.feature_info]
        is_named = len(set(described)) == len(maps)
        self.stages = described if is_named else [f"b{n}" for n in range(len(maps))]
        # A few of a transformer's channels are a hundred times as large as the rest.
        self.norms = nn.ModuleList(nn.BatchNorm2d(each.shape[1], affine=False) for each in maps)

    def forward(self, images: Tensor, taps: Collection[str]) -> list[Tensor]:
        """The standardised outputs of the stages that `taps` names, in its order."""
        numbers = sorted({self.number(name) for name in taps})
        maps = self.timm.forward_intermediates(
            images * self.scale + self.shift, indices=numbers, intermediates_only=True
        )
        outputs = {n: self.norms[n](each) for n, each in zip(numbers, maps, strict=True)}
        return [outputs[self.number(name)] for name in taps]

    def number(self, name: str, option: str = "") -> int:
        if name not in (*self.stages, "final"):
            raise UserError(
                f"{option}: this backbone has no {name}. Choose from {', '.join(self.stages)}."
            )
        return len(self.stages) - 1 if name == "final" else self.stages.index(name)

    def channels(self, name: str, option: str = "") -> int:
        return self.norms[self.number(name, option)].num_features  # type: ignore[return-value]

    def cut_after(self, name: str) -> Self:
        """Remove what comes later, so that it is neither computed nor stored."""
        last = self.number(name)
        self.timm.prune_intermediate_layers([last], prune_norm=True, prune_head=True)
        self.stages, self.norms = self.stages[: last + 1], self.norms[: last + 1]
        return self

    def usual_layers(self) -> tuple[str, str]:
        """A feature layer and an attention layer.

        Attention comes from the middle one of the stages whose stride is nearest to the paper's 16,
        and the textures from the stage before it.
        """
        misfits = [abs(stride - 16) for stride in self.strides[: len(self.stages)]]
        middle = statistics.median_low(n for n, each in enumerate(misfits) if each == min(misfits))
        return self.stages[max(0, middle - 1)], self.stages[middle]


@torch.no_grad()
def _stage_outputs(timm: Any, size: int) -> list[Tensor]:
    require(
        hasattr(timm, "forward_intermediates"),
        f"--backbone: this version of timm gives no feature maps of a {type(timm).__name__}. "
        "Update timm, or choose another.",
    )
    try:
        maps = timm.eval().forward_intermediates(
            torch.zeros(1, 3, size, size), intermediates_only=True
        )
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"--backbone cannot take crops of {size} pixels "
            f"({' '.join(str(error).split())[:150]}). --image-size None takes its own size."
        ) from None
    timm.train()
    return maps
