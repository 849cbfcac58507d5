"""The network's plan: each layer's width and resize, and the size of the map that results."""

import math
from dataclasses import dataclass, field
from typing import Literal

Size = tuple[int, int]
"""Height and width."""

Resize = Literal["pool", "narrow"] | Size
"""Halve both sides, halve the width, or stretch to a size."""


@dataclass(frozen=True, kw_only=True)
class _Plan:
    joins_rows: bool = False

    @property
    def unfolds(self) -> bool:
        """A net that unfolds is read from top to bottom; any other from left to right."""
        raise NotImplementedError

    def map_sizes(self, image: Size) -> list[Size]:
        """The image's size, and then the map's after each resize."""
        raise NotImplementedError

    @property
    def reads_pages(self) -> bool:
        return self.unfolds or self.joins_rows

    @property
    def window(self) -> tuple[int, int]:
        """How many rows of the map a line covers, and the step from one such window to the next."""
        raise NotImplementedError

    def rows(self, image: Size) -> Size:
        """If it joins rows: how many there are, and the positions of each."""
        (height, width), (window, step) = self.map_sizes(image)[-1], self.window
        return ((height - window) // step + 2) // 2, width + 1

    def positions(self, image: Size) -> int:
        """How many positions the net has for CTC to write into."""
        height, width = self.map_sizes(image)[-1]
        return math.prod(self.rows(image)) if self.joins_rows else height if self.unfolds else width


@dataclass(frozen=True)
class Layout(_Plan):
    colours: int
    stem_channels: int
    layers: int
    channels: dict[int, int]
    """The width that a layer changes to, before the multiplier."""
    multiplier: float
    resizes: dict[int, Resize]
    row_height: int = 32
    """The pixels that a row of a page covers: a line's height."""

    @property
    def unfolds(self) -> bool:
        return any(isinstance(resize, tuple) for resize in self.resizes.values())

    @property
    def stride(self) -> int:
        """In a line reader, the pixels from one position to the next."""
        return 2 ** len(self.resizes)

    @property
    def window(self) -> tuple[int, int]:
        rows = self.map_sizes((self.row_height, self.row_height))[-1][0]
        return rows, max(1, rows // 4)  # its map is finer than the residual one

    def channels_after(self, layer: int) -> int | None:
        """None if the layer keeps its width."""
        if layer not in self.channels:
            return None
        return math.floor(self.channels[layer] * self.multiplier)

    def map_sizes(self, image: Size) -> list[Size]:
        sizes = [image]
        for _, resize in sorted(self.resizes.items()):
            height, width = sizes[-1]
            if isinstance(resize, tuple):
                sizes.append(resize)
            else:
                sizes.append((height // 2 if resize == "pool" else height, width // 2))
        return sizes


@dataclass(frozen=True)
class ResidualLayout(_Plan):
    colours: int
    height: int
    stages: tuple[int, ...]
    """Their widths. Each halves the map's height, and the first two its width."""
    context_channels: int
    context_layers: int
    layers: int = 0
    """Of the paper's unfolding, after those."""
    stretches: dict[int, Size] = field(default_factory=dict, hash=False)

    @property
    def unfolds(self) -> bool:
        return bool(self.stretches)

    @property
    def strides(self) -> list[Size]:
        return [(2, 2 if stage < 2 else 1) for stage in range(len(self.stages))]

    @property
    def stride(self) -> int:
        return math.prod(across for _, across in self.strides)

    @property
    def window(self) -> tuple[int, int]:
        return self.map_sizes((self.height, 1))[len(self.stages)][0], 1

    def map_sizes(self, image: Size) -> list[Size]:
        sizes = [image]
        for down, across in self.strides:
            sizes.append((math.ceil(sizes[-1][0] / down), math.ceil(sizes[-1][1] / across)))
        return sizes + [size for _, size in sorted(self.stretches.items())]


AnyLayout = Layout | ResidualLayout
