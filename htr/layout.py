"""The network's plan: each layer's width and resize, and the size of the map that results."""

import math
from dataclasses import dataclass
from typing import Literal

Size = tuple[int, int]
"""Height and width."""

Resize = Literal["pool", "narrow"] | Size
"""Halve both sides, halve the width, or stretch to a size."""


@dataclass(frozen=True)
class Layout:
    colours: int
    stem_channels: int
    layers: int
    channels: dict[int, int]
    """The width that a layer changes to, before the multiplier."""
    multiplier: float
    resizes: dict[int, Resize]

    @property
    def reads_pages(self) -> bool:
        """A net that unfolds is read from top to bottom; any other from left to right."""
        return any(isinstance(resize, tuple) for resize in self.resizes.values())

    @property
    def stride(self) -> int:
        """In a line reader, the pixels from one position to the next."""
        return 2 ** len(self.resizes)

    def channels_after(self, layer: int) -> int | None:
        """None if the layer keeps its width."""
        if layer not in self.channels:
            return None
        return math.floor(self.channels[layer] * self.multiplier)

    def map_sizes(self, image: Size) -> list[Size]:
        """The image's size, and then the map's after each resize."""
        sizes = [image]
        for _, resize in sorted(self.resizes.items()):
            height, width = sizes[-1]
            if isinstance(resize, tuple):
                sizes.append(resize)
            else:
                sizes.append((height // 2 if resize == "pool" else height, width // 2))
        return sizes

    def positions(self, image: Size) -> int:
        """How many positions the net has for CTC to write into."""
        height, width = self.map_sizes(image)[-1]
        return height if self.reads_pages else width


@dataclass(frozen=True)
class ResidualLayout:
    """It answers what a `Layout` does."""

    colours: int
    height: int
    stages: tuple[int, ...]
    """Their widths. Each halves the map's height, and the first two its width."""
    context_channels: int
    context_layers: int

    reads_pages = False

    @property
    def strides(self) -> list[Size]:
        return [(2, 2 if stage < 2 else 1) for stage in range(len(self.stages))]

    @property
    def stride(self) -> int:
        return math.prod(across for _, across in self.strides)

    def map_sizes(self, image: Size) -> list[Size]:
        sizes = [image]
        for down, across in self.strides:
            sizes.append((math.ceil(sizes[-1][0] / down), math.ceil(sizes[-1][1] / across)))
        return sizes

    def positions(self, image: Size) -> int:
        return self.map_sizes(image)[-1][1]


AnyLayout = Layout | ResidualLayout
