"""Whether the network has a position for every character, checked before the first step."""

import dataclasses
import math
from collections.abc import Sequence

from common.errors import name_some, require
from common.logs import log

from .canvas import Canvas
from .ctc import positions_needed
from .layout import Layout, Size
from .samples import Sample


def find_too_long(
    samples: Sequence[Sample], sizes: Sequence[Size], canvas: Canvas, layout: Layout
) -> list[int]:
    return [
        index
        for index, (sample, size) in enumerate(zip(samples, sizes, strict=True))
        if positions_needed(sample.text) > _positions(size, canvas, layout)
    ]


def keep_those_that_fit(
    samples: Sequence[Sample], sizes: Sequence[Size], canvas: Canvas, layout: Layout, skip: bool
) -> list[int]:
    """The indices of the samples that fit. Any other is an error, or with `skip` a warning."""
    too_long = find_too_long(samples, sizes, canvas, layout)
    if too_long:
        needs = [(positions_needed(samples[index].text), sizes[index]) for index in too_long]
        names = [
            f"{samples[index].image} (needs {need:,} positions, has "
            f"{_positions(size, canvas, layout):,})"
            for index, (need, size) in zip(too_long, needs, strict=True)
        ]
        problem = f"{len(names):,} transcript(s) are too long for the network"
        require(
            skip and len(too_long) < len(samples),
            f"{problem}: {name_some(names)}. If they are right, use "
            f"{_setting_that_fits(needs, canvas, layout)}; or pass --skip-too-long.",
        )
        log.warning(f"{problem}, and are left out: {', '.join(names)}.")
    return sorted(set(range(len(samples))) - set(too_long))


def _positions(image: Size, canvas: Canvas, layout: Layout) -> int:
    return layout.positions((canvas.height, canvas.padded_width(image)))


def _setting_that_fits(needs: list[tuple[int, Size]], canvas: Canvas, layout: Layout) -> str:
    longest = max(need for need, _ in needs)
    resizes = sorted(layout.resizes.items())
    if layout.reads_pages:
        unfolds = [[layer, *resize] for layer, resize in resizes if isinstance(resize, tuple)]
        pools = sum(layer > unfolds[-1][0] and resize == "pool" for layer, resize in resizes)
        unfolds[-1][1] = longest * 2**pools
        return "--unfold " + " ".join(str(number) for triple in unfolds for number in triple)

    stride = 2 ** len(resizes)
    wider = dataclasses.replace(canvas, width=max(canvas.width, longest * stride))
    if canvas.pad_multiple:  # then a line is only as wide as its height makes it
        cramped = [(need, size) for need, size in needs if need > _positions(size, wider, layout)]
        heights = [math.ceil(need * stride * height / width) for need, (height, width) in cramped]
        wider = dataclasses.replace(wider, height=max([canvas.height, *heights]))
    changed = [name for name in ("height", "width") if getattr(wider, name) > getattr(canvas, name)]
    return " ".join(f"--{name} {getattr(wider, name)}" for name in changed)
