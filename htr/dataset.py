"""The training set, its batches of unlike widths, and whether the network has room for it."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.data import Draw, Order
from common.errors import UnreadableSample, name_some, require
from common.formats.folders import hiding
from common.formats.images import StoredImage
from common.inference import map_on_ranks
from common.logs import log
from common.metrics import name_sets

from .augmentation import Augmentation
from .ctc import positions_needed
from .formats.samples import Sample, open_samples, split_by_folder, split_by_page, without_validated
from .network.layout import AnyLayout, Layout, Size
from .options import Config
from .pages.canvas import WHITE, Canvas
from .pages.composing import Composer, is_line, line_canvas
from .pages.framing import Frame, PageCanvas, canvas_of
from .text.alphabet import Alphabet, describe_characters, has_right_to_left, runs_right_to_left
from .weights import starting_characters


class Stack(NamedTuple):
    """The samples of a batch that have one size."""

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
    for shape in sorted({pixels.shape for pixels, _ in batch}):
        places = [place for place, (pixels, _) in enumerate(batch) if pixels.shape == shape]
        images, targets = zip(*(batch[place] for place in places), strict=True)
        joined = torch.tensor([number for target in targets for number in target], dtype=torch.long)
        pixels = torch.from_numpy(np.stack(images))
        stacks.append(Stack(places, pixels, joined, [len(target) for target in targets]))
    return stacks


def stack_together(batch: Sequence[tuple[np.ndarray, list[int]]]) -> list[Stack]:
    """One stack, for BN in training. Few widths come about, since each costs a kernel's search."""
    width = -(-max(pixels.shape[1] for pixels, _ in batch) // 32) * 32
    heights = {len(pixels) for pixels, _ in batch}
    height = -(-max(heights) // 16) * 16 if len(heights) > 1 else max(heights)

    def padded(pixels: np.ndarray) -> np.ndarray:
        more = ((0, height - len(pixels)), (0, width - pixels.shape[1]), (0, 0))
        return np.pad(pixels, more, constant_values=WHITE)

    return stack_by_width([(padded(pixels), target) for pixels, target in batch])


def measure_images(samples: Sequence[Sample], canvas: Canvas) -> list[Size]:
    """Each image's size, where its width matters; else the canvas's. Every rank must call it."""
    whole = (canvas.height, canvas.width)
    if not canvas.pad_multiple:
        return [whole] * len(samples)
    return _measure_each(samples, lambda image: StoredImage(image).size[::-1], whole)


def _measure_each(
    samples: Sequence[Sample], measure: Callable[[Path], Any], usual: Any
) -> list[Any]:
    def measured(sample: Sample) -> Any:
        try:
            return measure(sample.image)
        except UnreadableSample:  # the loader names it
            return usual

    return map_on_ranks(measured, samples, "image")


class TrainingImages:
    """Samples of uint8 pixels (H, W, colours) and their transcript's classes.

    `shapes` has those of some cramped lines, or the frames of scans. Each of the `composer`'s lines
    begins a new page.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        alphabet: Alphabet,
        canvas: Canvas,
        augment: Augmentation,
        shapes: Mapping[Path, Any],
        composer: Composer,
    ) -> None:
        self.samples, self.alphabet, self.canvas, self.augment = samples, alphabet, canvas, augment
        self._shapes, self._composer, self._lines = shapes, composer, set(composer.lines)
        checksum = zlib.crc32("\0".join(sample.text for sample in samples).encode())
        self.fingerprint = f"{len(samples):,} samples with text checksum {checksum:08x}"

    def __len__(self) -> int:
        return len(self.samples)

    def load(self, draw: Draw) -> tuple[np.ndarray, list[int]]:
        image, text = sample = self.samples[draw.sample]
        if sample in self._lines:
            of_lines = dataclasses.replace(self.augment, line_height=None)
            pixels, text = self._composer.draw(sample, draw.step, of_lines, draw.rng)
            if not isinstance(self.canvas, PageCanvas):
                pixels = self.canvas.fit(pixels)
        else:
            pixels = self.augment(self.canvas.load(image, self._shapes.get(image)), draw.rng)
        return pixels, self.alphabet.target(text)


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
    if too_long := find_too_long(samples, sizes, canvas, layout):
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
    return layout.positions(canvas.padded(image))


def _setting_that_fits(longest: int, canvas: Canvas, layout: AnyLayout) -> str:
    if isinstance(canvas, PageCanvas):
        return f"--writing-size {2 * (canvas.writing_size or canvas.height):g}"
    if layout.unfolds:
        resizes = sorted(
            (layout.resizes if isinstance(layout, Layout) else layout.stretches).items()
        )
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


def open_data(cfg: Config, resumed_alphabet: str | None) -> TrainingData:
    assert cfg.data is not None
    canvas, layout = canvas_of(cfg), cfg.layout

    def read(path: Path) -> list[Sample]:
        return open_samples(
            path, cfg.image_root, cfg.keep_line_breaks, cfg.skip_unreadable, cfg.spelling
        )

    with hiding(cfg.kept_apart):
        samples = read(cfg.data)
    sets = {name: read(path) for name, path in name_sets(cfg.val_data).items()}
    samples = without_validated(samples, sets) if cfg.kept_apart else samples
    if cfg.val_folders:
        samples, sets["unseen"] = split_by_folder(samples, cfg.val_folders, cfg.data)
    elif cfg.val_fraction:
        samples, sets["unseen"] = split_by_page(samples, cfg.val_fraction)
    if cfg.val_folders or cfg.val_fraction:
        log.info(f"{len(sets['unseen']):,} images are kept back for validation.")

    lines, whole = _lines_and_others(samples, cfg)
    sizes, shapes = _shapes(whole, canvas, cfg)
    kept = keep_those_that_fit(whole, sizes, canvas, layout, cfg.skip_too_long)
    samples, padded = [whole[i] for i in kept] + lines, [canvas.padded(sizes[i]) for i in kept]
    alphabet = _alphabet([sample.text for sample in samples], cfg, resumed_alphabet)
    _describe(samples, len(lines), alphabet, layout, max(padded, default=(cfg.height, cfg.width)))
    if lines and cfg.unfold:
        longest = cfg.page_lines * (1 + max(positions_needed(line.text) for line in lines))
        require(
            longest <= layout.positions((cfg.height, cfg.width)),
            f"A page of {cfg.page_lines} lines may need {longest:,} positions. Lower --page-lines, "
            f"or use {_setting_that_fits(longest, canvas, layout)}.",
        )
    sets = {name: _validation_set(name, some, alphabet, cfg) for name, some in sets.items()}

    by_width = functools.partial(order_by_width, np.array([w for _, w in padded]), cfg.batch_size)
    line_height = cfg.height if cfg.join_rows else None
    augment = Augmentation(cfg.warp, cfg.shear, cfg.blur, cfg.erase, cfg.distort, line_height)
    images = TrainingImages(samples, alphabet, canvas, augment, shapes, Composer(lines, cfg))
    return TrainingData(images, by_width if cfg.pad_multiple and not cfg.join_rows else None, sets)


def _shapes(
    samples: list[Sample], canvas: Canvas, cfg: Config
) -> tuple[list[Size], dict[Path, Any]]:
    """The size that each image counts as, and what the canvas needs to load some at that size."""
    if not isinstance(canvas, PageCanvas):
        sizes = measure_images(samples, canvas)
        wider = {} if cfg.skip_too_long else widen_cramped(samples, sizes, canvas, cfg.layout)
        return [wider.get(one.image, size) for one, size in zip(samples, sizes, strict=True)], wider
    unread = Frame(1.0, np.zeros(2), (canvas.width, canvas.width))
    frames = _measure_each(samples, lambda image: canvas.frame(canvas.read(image), image), unread)
    pairs = list(zip(samples, frames, strict=True))
    if unscaled := [one.image for one, frame in pairs if one.text and frame.sag is None]:
        log.warning(
            f"No lines were found to take the scale from, in {name_some(unscaled)}. Check that "
            f"they are upright, or scale them until a line is {cfg.height} pixels high."
        )
    return [frame.size for frame in frames], {one.image: frame for one, frame in pairs}


def _validation_set(name: str, samples: list[Sample], alphabet: Alphabet, cfg: Config) -> list[Any]:
    """A page model gets its lines as passages, whose `image` is their pixels."""
    warn_of_unknown_characters(name, samples, alphabet)
    (lines, whole), canvas = _lines_and_others(samples, cfg), Canvas.of(cfg)
    sizes = [] if cfg.join_rows else measure_images(whole, canvas)  # joined rows grow with a page
    if too_long := find_too_long(whole if sizes else [], sizes, canvas, cfg.layout):
        log.warning(
            f"{name} has transcripts that are too long for the network, so it cannot read "
            f"them in full: {name_some([whole[index].image for index in too_long], 20)}."
        )
    return whole + list(map(Sample._make, Composer(lines, cfg).passages() if lines else ()))


def _lines_and_others(samples: list[Sample], cfg: Config) -> tuple[list[Sample], list[Sample]]:
    """The lines that pages are composed of, and the images that are taken whole."""
    if not (cfg.page_lines and cfg.layout.reads_pages):
        return [], samples
    sizes = measure_images(samples, line_canvas(cfg))
    kinds: dict[bool, list[Sample]] = {True: [], False: []}
    for sample, size in zip(samples, sizes, strict=True):
        kinds[is_line(size, sample.text, cfg)].append(sample)
    return kinds[True], kinds[False]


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
    if cfg.join_rows or cfg.page_lines:  # what ends a line sorts first, and so is class 1
        inherited = inherited.replace("\n", "") + cfg.line_end
    return Alphabet.of(texts, right_to_left, inherited)


def _describe(
    samples: Sequence[Sample], lines: int, alphabet: Alphabet, layout: AnyLayout, largest: Size
) -> None:
    counts = {"lines": lines, "pages": len(samples) - lines}
    counts = counts if layout.reads_pages else {"lines": len(samples)}
    kinds = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    lengths = [len(sample.text) for sample in samples]
    log.info(
        f"Training on {kinds} of "
        f"{min(lengths):,} to {max(lengths):,} characters (median {median(lengths):,.0f})."
    )
    log.info(f"The alphabet has {alphabet.classes - 1} characters: {alphabet.characters!r}")
    maps = " → ".join(f"{height} × {width}" for height, width in layout.map_sizes(largest))
    log.info(f"The map goes {maps}, which gives {layout.positions(largest):,} positions.")
