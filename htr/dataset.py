"""The training set, its batches of unlike widths, and whether the network has room for it."""

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.data import Draw, Order
from common.distributed import gather_objects, share_of
from common.errors import UnreadableSample, name_some, require
from common.formats.images import StoredImage
from common.formats.splits import warn_of_shared_files
from common.logs import log, progress_bar
from common.results import name_sets

from .alphabet import Alphabet, describe_characters
from .augmentation import Augmentation
from .canvas import WHITE, Canvas
from .ctc import positions_needed
from .direction import has_right_to_left, runs_right_to_left
from .formats.samples import Sample, open_samples, split_by_folder, split_by_page
from .formats.transcripts import Spelling
from .layout import AnyLayout, Layout, Size
from .options import Config
from .weights import starting_characters


class Stack(NamedTuple):
    """The samples of a batch that have one width."""

    places: list[int]
    """Where they stood in the batch."""
    pixels: Tensor
    """uint8 (B, H, W, colours)."""
    targets: Tensor
    """Their classes, joined end to end."""
    lengths: list[int]

    def images(self) -> Tensor:
        return self.pixels.movedim(3, 1) / 255


def stack_by_width(batch: Sequence[tuple[np.ndarray, list[int]]]) -> list[Stack]:
    """Padding to the batch's widest image would make a sample's result depend on the others."""
    stacks = []
    for width in sorted({pixels.shape[1] for pixels, _ in batch}):
        places = [place for place, (pixels, _) in enumerate(batch) if pixels.shape[1] == width]
        images, targets = zip(*(batch[place] for place in places), strict=True)
        joined = torch.tensor([number for target in targets for number in target], dtype=torch.long)
        pixels = torch.from_numpy(np.stack(images))
        stacks.append(Stack(places, pixels, joined, [len(target) for target in targets]))
    return stacks


def stack_together(batch: Sequence[tuple[np.ndarray, list[int]]]) -> list[Stack]:
    """One stack, for BN in training. Few widths come about, since each costs a kernel's search."""
    width = -(-max(pixels.shape[1] for pixels, _ in batch) // 32) * 32

    def padded(pixels: np.ndarray) -> np.ndarray:
        return np.pad(pixels, ((0, 0), (0, width - pixels.shape[1]), (0, 0)), constant_values=WHITE)

    return stack_by_width([(padded(pixels), target) for pixels, target in batch])


def measure_images(samples: Sequence[Sample], canvas: Canvas) -> list[Size]:
    """Each image's size, where its width matters; else the canvas's. Every rank must call it."""
    whole = (canvas.height, canvas.width)
    if not canvas.pad_multiple:
        return [whole] * len(samples)
    sizes = []
    for index in progress_bar(share_of(len(samples)), unit="image"):
        try:
            sizes.append(StoredImage(samples[index].image).size[::-1])
        except UnreadableSample:  # the loader names it
            sizes.append(whole)
    return [size for theirs in gather_objects(sizes) for size in theirs]


class TrainingImages:
    """Samples of uint8 pixels (H, W, colours) and their transcript's classes.

    `augment` takes the place of the bare warp. `widened` has the shapes of some cramped lines.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        alphabet: Alphabet,
        canvas: Canvas,
        warp: float,
        augment: Augmentation | None = None,
        widened: Mapping[Path, Size] | None = None,
    ) -> None:
        self.samples, self.alphabet, self.canvas, self.warp = samples, alphabet, canvas, warp
        self._augment, self._widened = augment, widened or {}
        checksum = zlib.crc32("\0".join(sample.text for sample in samples).encode())
        self.fingerprint = f"{len(samples):,} samples with text checksum {checksum:08x}"

    def __len__(self) -> int:
        return len(self.samples)

    def load(self, draw: Draw) -> tuple[np.ndarray, list[int]]:
        image, text = self.samples[draw.sample]
        pixels = self.canvas.load(image, self._widened.get(image))
        augment = self._augment or Augmentation(self.warp)
        return augment(pixels, draw.rng), self.alphabet.target(text)


def order_by_width(widths: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """A random order of batches, each of random samples that have nearly always one width."""
    chosen = rng.permutation(len(widths))
    if len(chosen) < batch_size:
        return chosen
    chosen = chosen[len(chosen) % batch_size :]  # before sorting, or the widest would never train
    batches = chosen[np.argsort(widths[chosen], kind="stable")].reshape(-1, batch_size)
    return rng.permutation(batches).ravel()


def find_too_long(
    samples: Sequence[Sample], sizes: Sequence[Size], canvas: Canvas, layout: AnyLayout
) -> list[int]:
    return [
        index
        for index, (sample, size) in enumerate(zip(samples, sizes, strict=True))
        if positions_needed(sample.text) > _positions(size, canvas, layout)
    ]


def widen_cramped(
    samples: Sequence[Sample], sizes: Sequence[Size], canvas: Canvas, layout: AnyLayout
) -> dict[Path, Size]:
    """For each line that is too narrow for its transcript, a shape with a quarter to spare."""
    shapes = {}
    for index in find_too_long(samples, sizes, canvas, layout) if canvas.pad_multiple else ():
        image, text = samples[index]
        shapes[image] = (canvas.height, math.ceil(1.25 * positions_needed(text) * layout.stride))
    if shapes:
        log.warning(
            f"{len(shapes):,} line(s) are too narrow for their transcripts, and are widened: "
            f"{name_some(list(shapes), 10)}. Check that each shows its whole text."
        )
    return shapes


def keep_those_that_fit(
    samples: Sequence[Sample], sizes: Sequence[Size], canvas: Canvas, layout: AnyLayout, skip: bool
) -> list[int]:
    """The indices of the samples that fit. Any other is an error, or with `skip` a warning."""
    too_long = find_too_long(samples, sizes, canvas, layout)
    if too_long:
        needs = {index: positions_needed(samples[index].text) for index in too_long}
        names = [
            f"{samples[index].image} (needs {need:,} positions, has "
            f"{_positions(sizes[index], canvas, layout):,})"
            for index, need in needs.items()
        ]
        problem = f"{len(names):,} transcript(s) are too long for the network"
        require(
            not skip or len(too_long) < len(samples),
            f"{problem}, which leaves none: {name_some(names)}. Drop --skip-too-long.",
        )
        require(
            skip,
            f"{problem}: {name_some(names)}. If they are right, use "
            f"{_setting_that_fits(max(needs.values()), canvas, layout)}; or pass --skip-too-long.",
        )
        log.warning(f"{problem}, and are left out: {', '.join(names)}.")
    return sorted(set(range(len(samples))) - set(too_long))


def _positions(image: Size, canvas: Canvas, layout: AnyLayout) -> int:
    return layout.positions((canvas.height, canvas.padded_width(image)))


def _setting_that_fits(longest: int, canvas: Canvas, layout: AnyLayout) -> str:
    if isinstance(layout, Layout) and layout.reads_pages:
        resizes = sorted(layout.resizes.items())
        unfolds = [[layer, *resize] for layer, resize in resizes if isinstance(resize, tuple)]
        pools = sum(layer > unfolds[-1][0] and resize == "pool" for layer, resize in resizes)
        unfolds[-1][1] = longest * 2**pools
        return "--unfold " + " ".join(str(number) for triple in unfolds for number in triple)
    return f"--width {max(canvas.width, longest * layout.stride)}"


def warn_of_unknown_characters(name: str, samples: Sequence[Sample], alphabet: Alphabet) -> None:
    if unknown := alphabet.unknown(sample.text for sample in samples):
        log.warning(
            f"{name} has characters that the alphabet lacks. They count as errors: "
            f"{describe_characters(unknown)}."
        )


class TrainingData(NamedTuple):
    images: TrainingImages
    order: Order | None
    validation_sets: dict[str, list[Sample]]


def open_data(cfg: Config, resumed_alphabet: str | None = None) -> TrainingData:
    assert cfg.data is not None
    canvas, layout = Canvas.of(cfg), cfg.layout
    spelling = Spelling(cfg.normalization, cfg.delete_characters)
    reading = (cfg.image_root, cfg.keep_line_breaks, cfg.skip_unreadable, spelling)
    samples = open_samples(cfg.data, *reading)
    sets = {name: open_samples(path, *reading) for name, path in name_sets(cfg.val_data).items()}
    for name, some in sets.items():
        warn_of_shared_files(name, [one.image for one in some], (one.image for one in samples))
    if cfg.val_folders:
        samples, sets["unseen"] = split_by_folder(samples, cfg.val_folders, cfg.data)
    elif cfg.val_fraction:
        samples, sets["unseen"] = split_by_page(samples, cfg.val_fraction)
    if cfg.val_folders or cfg.val_fraction:
        log.info(f"{len(sets['unseen']):,} images are kept back for validation.")

    sizes = measure_images(samples, canvas)
    widened = {} if cfg.skip_too_long else widen_cramped(samples, sizes, canvas, layout)
    sizes = [widened.get(sample.image, size) for sample, size in zip(samples, sizes, strict=True)]
    kept = keep_those_that_fit(samples, sizes, canvas, layout, cfg.skip_too_long)
    samples = [samples[index] for index in kept]
    widths = np.array([canvas.padded_width(sizes[index]) for index in kept])
    alphabet = _alphabet([sample.text for sample in samples], cfg, resumed_alphabet)
    _describe(samples, alphabet, layout, (canvas.height, int(widths.max())))

    for name, some in sets.items():
        warn_of_unknown_characters(name, some, alphabet)
        if too_long := find_too_long(some, measure_images(some, canvas), canvas, layout):
            log.warning(
                f"{name} has transcripts that are too long for the network, so it cannot read "
                f"them in full: {name_some([some[index].image for index in too_long], 20)}."
            )
    order = functools.partial(order_by_width, widths, cfg.batch_size) if cfg.pad_multiple else None
    augment = Augmentation(cfg.warp, cfg.shear, cfg.blur, cfg.erase, cfg.distort)
    images = TrainingImages(samples, alphabet, canvas, cfg.warp, augment, widened)
    return TrainingData(images, order, sets)


def _alphabet(texts: list[str], cfg: Config, resumed: str | None) -> Alphabet:
    require(any(texts), f"Every transcript in {cfg.data} is empty. Write the texts in.")
    right_to_left = runs_right_to_left(texts) if cfg.direction == "auto" else cfg.direction == "rtl"
    if any(map(has_right_to_left, texts)):
        require(
            cfg.keep_line_breaks or not cfg.layout.reads_pages,
            f"{cfg.data} has right-to-left text, which a page model must reorder line by line. "
            "Pass --keep-line-breaks.",
        )
        direction = "rtl" if right_to_left else "ltr"
        log.info(f"Lines that mix directions run as --direction {direction}.")
    inherited = resumed or (starting_characters(cfg) if cfg.init and cfg.keep_alphabet else "")
    return Alphabet.of(texts, right_to_left, inherited)


def _describe(
    samples: Sequence[Sample], alphabet: Alphabet, layout: AnyLayout, largest: Size
) -> None:
    lengths = [len(sample.text) for sample in samples]
    log.info(
        f"Training on {len(samples):,} {'pages' if layout.reads_pages else 'lines'} of "
        f"{min(lengths):,} to {max(lengths):,} characters (median {median(lengths):,.0f})."
    )
    log.info(f"The alphabet has {alphabet.classes - 1} characters: {alphabet.characters!r}")
    maps = " → ".join(f"{height} × {width}" for height, width in layout.map_sizes(largest))
    log.info(f"The map goes {maps}, which gives {layout.positions(largest):,} positions.")
