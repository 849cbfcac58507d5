"""Opening a run's data, checking it against the network, and describing both in the log."""

import functools
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from common.errors import name_some, require
from common.logs import log
from common.results import name_sets
from common.sampler import Order

from .alphabet import Alphabet
from .canvas import Canvas
from .dataset import TrainingImages, measure_images, order_by_width
from .layout import Layout, Size
from .options import Config
from .reader import warn_of_unknown_characters
from .room import find_too_long, keep_those_that_fit
from .samples import Sample, open_samples, split_by_page
from .transcripts import refuse_right_to_left


class TrainingData(NamedTuple):
    images: TrainingImages
    order: Order | None
    validation_sets: dict[str, list[Sample]]


def open_data(cfg: Config) -> TrainingData:
    assert cfg.data is not None
    canvas, layout = Canvas.of(cfg), cfg.layout
    reading = (cfg.image_root, cfg.keep_line_breaks, cfg.skip_unreadable)
    samples = open_samples(cfg.data, *reading)
    sets = {name: open_samples(path, *reading) for name, path in name_sets(cfg.val_data).items()}
    for some in (samples, *sets.values()):
        for image, text in some:
            refuse_right_to_left(text, f"The transcript of {image}")
    if cfg.val_fraction:
        samples, sets["unseen"] = split_by_page(samples, cfg.val_fraction)
        log.info(f"{len(sets['unseen']):,} images are kept back for validation.")

    sizes = measure_images(samples, canvas)
    kept = keep_those_that_fit(samples, sizes, canvas, layout, cfg.skip_too_long)
    samples = [samples[index] for index in kept]
    widths = np.array([canvas.padded_width(sizes[index]) for index in kept])
    alphabet = Alphabet.of(sample.text for sample in samples)
    require(alphabet.characters, f"Every transcript in {cfg.data} is empty. Write the texts in.")
    _describe(samples, alphabet, layout, (canvas.height, int(widths.max())))

    for name, some in sets.items():
        warn_of_unknown_characters(name, some, alphabet)
        if too_long := find_too_long(some, measure_images(some, canvas), canvas, layout):
            log.warning(
                f"{name} has transcripts that are too long for the network, so it cannot read "
                f"them in full: {name_some([some[index].image for index in too_long], 20)}."
            )
    order = functools.partial(order_by_width, widths, cfg.batch_size) if cfg.pad_multiple else None
    return TrainingData(TrainingImages(samples, alphabet, canvas, cfg.warp), order, sets)


def _describe(samples: Sequence[Sample], alphabet: Alphabet, layout: Layout, largest: Size) -> None:
    lengths = [len(sample.text) for sample in samples]
    log.info(
        f"Training on {len(samples):,} {'pages' if layout.reads_pages else 'lines'} of "
        f"{min(lengths):,} to {max(lengths):,} characters (median {median(lengths):,.0f})."
    )
    log.info(f"The alphabet has {alphabet.classes - 1} characters: {alphabet.characters!r}")
    maps = " → ".join(f"{height} × {width}" for height, width in layout.map_sizes(largest))
    log.info(f"The map goes {maps}, which gives {layout.positions(largest):,} positions.")
