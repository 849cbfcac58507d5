"""What a release offered, and nothing here uses any more."""

import copy
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.averaging import averaged_copy as averaged_copy
from common.averaging import update_average as update_average
from common.distributed import gather_objects, is_main
from common.errors import UserError, name_some, require
from common.files import write_text
from common.formats.images import write_image
from common.logs import log

from .. import functional, model, predict
from ..canvas import no_taller
from ..formats import cropping
from ..formats.cropping import Piece
from ..functional import EPSILON as EPSILON
from ..functional import layer_norm

# The layers once took a batch (B, C, H, W) that was folded into the channels, as (1, B·C, H, W).


def to_pixels(folded: Tensor, channels: int) -> Tensor:
    return folded.permute(0, 2, 3, 1).reshape(*folded.shape[2:], -1, channels)


def to_folded(pixels: Tensor) -> Tensor:
    return pixels.reshape(1, *pixels.shape[:2], -1).permute(0, 3, 1, 2)


def layer_norm_pixels(pixels: Tensor) -> Tensor:
    return layer_norm(pixels.movedim(2, 0)).movedim(0, 2)


def instance_norm(folded: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.instance_norm(folded, scale, shift)


def elu_(x: Tensor) -> Tensor:
    return F.elu_(x)


def _unfold(x: Tensor, channels: int) -> Tensor:
    return x.reshape(-1, channels, *x.shape[2:])


def _fold_as(y: Tensor, x: Tensor) -> Tensor:
    return y.reshape(len(x), -1, *y.shape[2:])


class NormedConv(nn.Module):
    def __init__(self, *kernel_shape: int) -> None:
        super().__init__()
        self.kernel = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(kernel_shape)))
        self.scale = nn.Parameter(torch.ones(kernel_shape[0]))
        self.shift = nn.Parameter(torch.zeros(kernel_shape[0]))

    def normalize(self, folded: Tensor, offset: float = 0.0) -> Tensor:
        normed = instance_norm(_unfold(folded, len(self.scale)), self.scale, self.shift + offset)
        return _fold_as(normed, folded)


class Pointwise(NormedConv):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(outputs, inputs, 1, 1)

    def forward(self, folded: Tensor) -> Tensor:
        mixed = F.conv2d(_unfold(folded, self.kernel.shape[1]), self.kernel)
        return self.normalize(_fold_as(mixed, folded))


class Depthwise(NormedConv):
    def __init__(self, channels: int, size: int) -> None:
        super().__init__(channels, 1, size, size)

    def forward(self, folded: Tensor, offset: float = 0.0) -> Tensor:
        x = _unfold(folded, channels := len(self.kernel))
        filtered = F.conv2d(x, self.kernel, padding="same", groups=channels)
        return self.normalize(_fold_as(filtered, folded), offset)


class Stem(model.Stem):
    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).flatten(0, 1)[None]


class Separable(model.Separable):
    def forward(self, x: Tensor, offset: float = 0.0) -> Tensor:
        return _fold_as(super().forward(_unfold(x, self.point.kernel.shape[1])), x) + offset


class GateBlock(model.GateBlock):
    def forward(self, x: Tensor) -> Tensor:
        return _fold_as(super().forward(_unfold(x, len(self.expand.depth.kernel))), x)


class Transition(model.Transition):
    def forward(self, x: Tensor) -> Tensor:
        channels = self.point.kernel.shape[1] if self.point else x.shape[1]
        return _fold_as(super().forward(_unfold(x, channels)), x)


class StockNet(nn.Module):
    def __init__(self, model: model.OrigamiNet) -> None:
        super().__init__()
        self.net = copy.deepcopy(model)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)


# A PAGE or ALTO file was once called a layout, as the network's plan is.


class Source(NamedTuple):
    layout: Path
    image: Path
    name: str


def match_images(
    layouts: list[Path], image_root: Path | None, skip_unreadable: bool, skipped: list[str]
) -> list[Source]:
    sources = cropping.match_images(layouts, image_root, skip_unreadable, skipped)
    return [Source(*source) for source in sources]


class Job(predict.Job):
    is_layout = predict.Job.is_xml


def find_jobs(paths: list[Path]) -> list[Job]:
    return [Job(*job) for job in predict.find_jobs(paths)]


@dataclass
class SampleWriter:
    out: Path
    max_height: int | None
    written: int = 0
    kept: int = 0
    skipped: list[str] = field(default_factory=list)

    def keeps(self, name: str) -> bool:
        """Whether a sample is there already. Its transcript may have been corrected since."""
        exists = all((self.out / f"{name}{suffix}").exists() for suffix in (".png", ".txt"))
        self.kept += exists
        return exists

    def write(self, piece: Piece) -> None:
        name, pixels, text = piece
        if not (transcript := self.out / f"{name}.txt").exists():
            write_text(transcript, f"{text}\n", sync=False)
        write_image(self.out / f"{name}.png", no_taller(pixels, self.max_height))
        self.written += 1

    def finish(self, skipped_by_all: Sequence[str] = ()) -> None:
        """Sum up, and list what gave no sample. Every rank must call it."""
        writers = gather_objects(self)
        written, kept = sum(each.written for each in writers), sum(each.kept for each in writers)
        skipped = [*skipped_by_all, *(why for each in writers for why in each.skipped)]
        listing = self.out / "skipped.log"  # a .txt could be taken for a transcript
        if is_main():
            write_text(listing, "".join(f"{why}\n" for why in skipped))
        if not written + kept:
            raise UserError(f"Nothing gave a sample. {skipped[0]} {listing} names the rest.")
        log.info(f"{written + kept:,} samples are in {self.out}; {kept:,} were already.")
        if skipped:
            shown = name_some([why.rstrip(".") for why in skipped], 10)
            log.warning(f"Skipped {len(skipped):,}, as {listing} lists: {shown}.")


def refuse_right_to_left(text: str, source: object) -> None:
    letters = [c for c in set(text) if unicodedata.bidirectional(c) in ("R", "AL")]
    require(
        not letters,
        f"{source} holds right-to-left text ({min(letters, default='')}), and the network reads "
        "from left to right. Such scripts are not supported: leave that text out.",
    )
